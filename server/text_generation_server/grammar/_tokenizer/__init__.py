"""A vocabulary's tokens as bytes."""
