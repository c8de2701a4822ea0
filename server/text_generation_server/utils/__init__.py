"""Choosing each request's next token from a batch of logits."""
