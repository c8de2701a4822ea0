"""Finds the model's files, and the chat template that replaces its own."""
