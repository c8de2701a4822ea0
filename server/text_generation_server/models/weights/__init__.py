"""Checkpoints, and the formats in which weights are held for multiplying."""
