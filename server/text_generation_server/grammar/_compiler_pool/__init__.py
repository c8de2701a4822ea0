"""Compiles grammars in worker processes, under a deadline and a memory cap."""
