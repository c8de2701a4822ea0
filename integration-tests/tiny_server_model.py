"""A model for tests that start the launcher, and care little for what it writes."""

from serving import SMOLLM
from tiny_models import save_tiny_model
from transformers import AutoTokenizer


def save_server_model(folder, positions=200_000):
    """Random weights, with logits wider than the tokenizer and a context that takes minutes to fill."""
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return save_tiny_model(
        folder, "llama2", vocab_size=49200, max_position_embeddings=positions, eos_token_id=2
    )
