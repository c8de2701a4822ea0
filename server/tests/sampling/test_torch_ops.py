"""Sampling in torch against the C++ kernels."""

import random

import numpy as np
import pytest
import torch
from choosing import ops_for

from text_generation_server.sampling.ops import GREEDY

NATIVE, TORCH = ops_for("portable"), ops_for("torch")
SIZES = [7, 300, 20_011]
VALUES = {
    "temperature": [1e-300, 1e-38, 0.7, 1, 3, 1e300],
    "top_k": [1, 5, 299, 300, 20_000, 2**32 - 1],
    "top_p": [1e-300, 0.013, 0.503, 0.9003, 0.9991],
    "min_p": [1e-300, 0.001, 0.1, 1],
    "typical_p": [1e-300, 0.013, 0.503, 0.9507],
}


def awkward_scores(size):
    """Rows that are peaked, flat, full of ties, and mostly removed."""
    generator = torch.Generator().manual_seed(size)
    scores = torch.randn(18, size, generator=generator) * torch.tensor([0.01, 1, 6]).repeat(6)[:, None]
    scores[3:9] = scores[3:9].round()  # which makes both kinds of zero
    scores[6:12, 1:].masked_fill_(torch.rand(6, size - 1, generator=generator) < 0.9, -torch.inf)
    scores[12:15] = scores[12:15].bfloat16()
    return scores


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", VALUES)
def test_a_warp_equals_the_kernel(kind, size):
    rng = random.Random(size)
    for rows in (range(18), [0, 2, 3, 7, 8, 13, 17], range(3, 15)):
        values = rng.choices(VALUES[kind], k=len(rows))
        ours, theirs = awkward_scores(size), awkward_scores(size)
        TORCH.warp(kind, ours, rows, values)
        NATIVE.warp(kind, theirs, rows, values)
        # The kernels' float32 sums may put a cut one token to either side in a long, flat row.
        disputed = ours != theirs
        assert disputed.sum(1).max() <= (kind in ("top_p", "typical_p") and size > 1000)
        assert (ours.isinf() | theirs.isinf())[disputed].all()


@pytest.mark.parametrize("size", SIZES)
def test_masks_picks_and_logprobs_equal_the_kernels(size):
    rng, rows = random.Random(size), [0, 1, 2, 3, 4, 5, 7, 8, 10, 12, 13, 14, 17]
    bitmasks = np.random.default_rng(size).integers(-(2**31), 2**31, (len(rows), -(-size // 32)), np.int32)
    ours, theirs = awkward_scores(size), awkward_scores(size)
    TORCH.mask(ours, rows, bitmasks | 1)
    NATIVE.mask(theirs, rows, bitmasks | 1)
    assert ours.equal(theirs)

    ours[1, 3], ours[2, 3], ours[17] = torch.nan, torch.inf, -torch.inf
    for _ in range(4):
        uniforms = [rng.choice([GREEDY, rng.random()]) for _ in rows]
        top_n = rng.choices([0, 0, 1, 5, 64], k=len(rows))
        picks = (ops.pick(ours, rows, uniforms, top_n) for ops in (TORCH, NATIVE))
        for pick, expected in zip(*picks, strict=True):
            assert pick[::2] == expected[::2]
            assert [pick[1], *pick[3]] == pytest.approx([expected[1], *expected[3]], abs=1e-5)
    tokens = rng.choices(range(size), k=len(rows))
    expected = NATIVE.logprobs(theirs, rows, tokens)
    assert TORCH.logprobs(theirs, rows, tokens) == pytest.approx(expected, abs=1e-5)


def test_the_extreme_quantiles_pick_tokens_that_are_allowed():
    scores = torch.full((2, 1000), -torch.inf)
    scores[:, 300:700] = 0.1
    assert [token for token, *_ in TORCH.pick(scores, [0, 1], [0, 1 - 2**-53], [0, 0])] == [300, 699]


def test_a_peaked_row_is_not_sorted_on_the_cpu():
    scores = torch.randn(4, 50_000, generator=torch.Generator().manual_seed(0)) * 5
    with torch.profiler.profile() as profile:
        for kind, value in {"top_k": 40_000, "top_p": 0.95, "typical_p": 0.95}.items():
            TORCH.warp(kind, scores.clone(), range(4), [value] * 4)
        TORCH.pick(scores, range(4), [0.5] * 4, [5] * 4)
    names = {event.name for event in profile.events()}
    assert "aten::searchsorted" in names and "aten::sort" not in names
