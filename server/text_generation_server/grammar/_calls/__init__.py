"""Calls of tools, in the syntax of a model's own template."""
