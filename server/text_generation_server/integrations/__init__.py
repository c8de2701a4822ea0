"""The same grammars inside other programs. Each module imports its own host; see docs/integrations.md."""
