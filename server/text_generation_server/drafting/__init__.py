"""Guesses the next tokens of a batch, as far as checking them is expected to pay. Rank 0 only."""
