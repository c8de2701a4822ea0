"""The `text-generation-launcher` command. Every module here is private."""
