"""The transformers backend: a stock model, with paged attention over a step's sequences end to end."""
