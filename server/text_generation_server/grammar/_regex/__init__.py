"""Regexes and lists of choices, read into expressions."""
