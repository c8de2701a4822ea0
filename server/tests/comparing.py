"""Compares a decoder's logits with transformers' and with its own."""

import functools
import random

import numpy as np
import torch
from decoding import logits_of
from transformers import AutoModelForCausalLM

_rng = random.Random(1)
SEQUENCES = tuple(tuple(_rng.choices(range(100), k=length)) for length in (1, 16, 17, 75, 130))


@functools.cache
def reference(folder, sequences, dtype):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return torch.cat([model(torch.tensor([tokens])).logits[0] for tokens in sequences]).float().numpy()


def assert_within_bfloat16_rounding(logits, folder, sequences):
    """No further from transformers in float32 than transformers in bfloat16 is."""
    exact = reference(folder, sequences, torch.float32)
    rounding = np.abs(reference(folder, sequences, torch.bfloat16) - exact)
    error = np.abs(np.concatenate(logits) - exact)
    assert error.mean() <= rounding.mean()
    assert error.max() <= 1.5 * rounding.max()


def divergence_of(decoder, folder, sequences):
    exact = torch.tensor(reference(folder, sequences, torch.float32)).log_softmax(-1)
    logits = torch.tensor(np.concatenate(logits_of(decoder, sequences, seed=0)))
    return (exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean()


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))
