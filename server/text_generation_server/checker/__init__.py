"""`text-generation-server grammar`: tries a grammar without a model, as if each byte were a token."""
