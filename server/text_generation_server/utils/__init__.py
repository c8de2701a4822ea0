"""The chooser and its logits processors, where TGI has them."""
