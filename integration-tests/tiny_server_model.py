"""A model for tests that start the launcher, and care little for what it writes."""

from serving import SMOLLM
from tiny_models import save_tiny_model
from transformers import AutoTokenizer


def save_server_model(folder, positions=200_000, family="llama2"):
    """Random weights, with logits wider than the tokenizer and a context that takes minutes to fill."""
    AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    # torch's SiLU rounds differently on values left over from its vectors. This MLP leaves none, so a row's
    # bits don't depend on its batch on either backend, and tests can compare streams exactly.
    sizes = {"vocab_size": 49200, "intermediate_size": 256, "max_position_embeddings": positions}
    return save_tiny_model(folder, family, eos_token_id=2, **sizes)
