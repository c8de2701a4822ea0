"""A compiled grammar in use: matching, keeping JSON free of repeats, and ending within a budget."""
