"""Text to token ids, and tokens' bytes back to text."""
