"""Warpers that users install, and two that come with the server. See docs/warpers.md."""
