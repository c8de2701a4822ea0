"""Conversations in, and a reply's parts out: templates, tools and thinking."""
