"""Leads a request's output through its parts: thinking, free text, an answer, calls of tools."""
