"""The scan by itself. test_fused_hybrids.py compares whole models with transformers."""

import numpy as np
from decoding import make_runtime

from text_generation_server.kernels import scan_words
from text_generation_server.models.decoder import Span


def test_a_state_that_nothing_renews_never_becomes_denormal(isa):
    """Its heads decay by e^-0.7, e^-28 and e^-700 a token."""
    rows, heads, dim = 1, 3, 8
    program, slots = (
        make_runtime(isa, 1).program(),
        np.zeros((1, scan_words([heads], dim, dim, 0)), np.float32),
    )
    mixed, output = np.zeros((rows, 64), np.float32), np.zeros((rows, heads * dim), np.float32)
    zeros, rates = np.zeros((rows, heads), np.float32), np.array([-1, -40, -1000], np.float32)
    options = {"steps": zeros, "betas": zeros, "step_bias": zeros[0], "rates": rates, "most_drafted": 0}
    program.scan(mixed, slots, output, group_sizes=[heads], key_dim=dim, value_dim=dim, **options)
    mixed[0] = 1
    program.run([Span(0, [0], [0])], [])
    assert slots.max() > 0.1
    mixed[0] = 0
    for position in range(1, 200):
        program.run([Span(position, [0], [0] * 13)], [])
        assert (np.abs(slots[slots != 0]) >= np.finfo(np.float32).smallest_normal).all()
    assert slots.max() < 1e-15
