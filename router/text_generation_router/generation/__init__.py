"""One request, from its parsed form to its finished output. Nothing here runs it."""
