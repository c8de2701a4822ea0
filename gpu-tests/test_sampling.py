"""Sampling on the device against sampling on the CPU, for any mix of settings."""

import random
import warnings

import fake_device
import pytest
import torch
from choosing import chooser_for, random_state
from harness import DEVICE, scaled

VOCABULARY, ROWS = 128256, scaled(96, 12)  # more rows than the device works on at once


def on_the_gpu(chooser, scores, states):
    """The picks, and how often they waited for the device."""
    scores = scores.to(DEVICE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            picks = chooser(scores, states)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return picks, sum("called a synchronizing" in str(each.message) for each in caught)


def on_a_fake_device(chooser, scores, states):
    with fake_device.FakeDevice() as device:
        return chooser(fake_device.Remote(scores.clone()), states), device.waits


@pytest.fixture(scope="module")
def step():
    scores = 5 * torch.randn(ROWS, VOCABULARY, generator=torch.manual_seed(0))
    chooser = chooser_for("torch", VOCABULARY)
    here, there = ([random_state(random.Random(seed), VOCABULARY) for seed in range(ROWS)] for _ in range(2))
    picks, waits = scaled(on_the_gpu, on_a_fake_device)(chooser, scores, there)
    return picks, waits, chooser(scores, here)


def test_the_tokens_are_the_cpus(step):
    picks, _, expected = step
    assert [(pick.token, pick.top_ids) for pick in picks] == [(pick.token, pick.top_ids) for pick in expected]
    assert [pick.logprob for pick in picks] == pytest.approx([pick.logprob for pick in expected], abs=1e-3)


def test_a_step_waits_for_the_device_once(step):
    _, waits, _ = step
    assert waits == 1
