"""What the protocols that are rewritten as a chat have in common."""
