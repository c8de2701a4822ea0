"""The page at /playground, and the private routes that it calls."""
