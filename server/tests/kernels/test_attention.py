"""The attention kernels over each kind of cache, against numpy in float64."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
from decoding import make_runtime

from text_generation_server.kernels import head_words
from text_generation_server.models.decoder import Span

GROUPS = [3, 1]  # the query heads of each KV head
QUERIES, BLOCKS, ROWS = sum(GROUPS), 40, 64


@dataclass
class Layer:
    size: int
    window: int = 0
    softcap: float = 0
    sinks: np.ndarray | None = None

    def inputs(self, tokens, seed=0):
        """[tokens, heads, size]: queries, keys and values."""
        shape = (tokens, QUERIES + 2 * len(GROUPS), self.size)
        return np.random.default_rng(seed).standard_normal(shape, np.float32)

    def angles(self, positions):
        angles = np.outer(positions, 1e6 ** -np.linspace(0, 1, self.size // 2, endpoint=False))
        return np.concatenate([np.cos(angles), np.sin(angles)], 1)

    def exact(self, inputs):
        positions = np.arange(len(inputs))
        cos, sin = np.split(self.angles(positions), 2, 1)
        first, second = np.split(inputs.swapaxes(0, 1), 2, 2)
        turned = np.concatenate([first * cos - second * sin, second * cos + first * sin], 2)
        keys = turned[QUERIES : -len(GROUPS)].repeat(GROUPS, 0)
        values = inputs.swapaxes(0, 1)[-len(GROUPS) :].repeat(GROUPS, 0)
        scores = turned[:QUERIES] @ keys.swapaxes(1, 2) / self.size**0.5
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        ago = positions[:, None] - positions
        scores[:, (ago < 0) | (ago >= (self.window or len(inputs)))] = -np.inf
        top = scores.max(2, keepdims=True)
        weights = np.exp(scores - top)
        sinks = 0 if self.sinks is None else np.exp(self.sinks[:, None, None] - top)
        return (weights / (weights.sum(2, keepdims=True) + sinks) @ values).swapaxes(0, 1)

    def run(self, isa, int8, inputs, seed=0, longest_chunk=ROWS, drafts=0):
        """In random chunks and dirty blocks. Up to `drafts` rejected tokens follow each chunk."""
        runtime, rng = make_runtime(isa, 1 + seed % 2), random.Random(seed)
        cache = np.full((BLOCKS, len(GROUPS) * head_words(self.size, int8)), 0xFFFFFFFF, np.uint32)  # NaN
        qkv, angles = np.zeros((ROWS, inputs[0].size), np.float32), np.zeros((ROWS, self.size), np.float32)
        output = np.zeros((ROWS, QUERIES * self.size), f"u{runtime.activation_size}")
        options = {"window": self.window, "softcap": self.softcap, "sinks": self.sinks, "int8_cache": int8}
        options |= {"scale": self.size**-0.5}
        program = runtime.program()
        program.attention(qkv, angles, cache, output, group_sizes=GROUPS, head_dim=self.size, **options)
        table, rows = rng.sample(range(BLOCKS), BLOCKS), []
        while (start := len(rows)) < len(inputs):
            chunk = inputs[start : start + rng.randint(1, longest_chunk)]
            step = np.concatenate([chunk, 50 * self.inputs(rng.randint(0, drafts), start)])
            qkv[: len(step)] = step.reshape(len(step), -1)
            angles[: len(step)] = self.angles(range(start, start + len(step)))
            program.run([Span(start, [0] * len(step), table)], [])
            rows += list(output[: len(chunk)].astype(np.uint32) << 32 - 8 * output.itemsize)
        return np.stack(rows).view(np.float32).reshape(len(inputs), QUERIES, self.size)

    def error(self, isa, int8, inputs):
        """That of the worst token, relative to the length of its outputs."""
        exact = self.exact(inputs)
        lengths = np.linalg.norm([self.run(isa, int8, inputs) - exact, exact], axis=(2, 3))
        return (lengths[0] / lengths[1]).max()


SINKS = np.array([2, -1, 4, 0], np.float32)
LAYERS = [
    Layer(6, window=5),
    Layer(20, softcap=2),
    Layer(34, window=21, sinks=SINKS),
    Layer(64),
    Layer(80, window=270, softcap=5, sinks=SINKS),
    Layer(256, window=40),
]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: str(layer.size))
each_cache = pytest.mark.parametrize("int8", [False, True], ids=["16", "8"])


@each_layer
@each_cache
def test_outputs_agree_with_numpy(isa, int8, layer):
    # A byte's step is about 2% of a typical number, so a key and a value are each off by 0.6%.
    assert layer.error(isa, int8, layer.inputs(300)) < (0.02 if int8 else 0.01)


@each_layer
@each_cache
def test_bits_ignore_chunks_blocks_threads_and_rejected_drafts(isa, int8, layer):
    inputs = layer.inputs(280)
    expected = layer.run(isa, int8, inputs).view(np.uint32)
    found = layer.run(isa, int8, inputs, seed=1, longest_chunk=9, drafts=5).view(np.uint32)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("size", [64, 80])
def test_8_bit_keys_bear_a_channel_that_is_large_in_every_token(isa, size):
    """As under the key bias of Qwen2. With plain rounding, the other channels would have 2 bits."""
    layer = Layer(size)
    inputs = layer.inputs(100)
    inputs[:, QUERIES : -len(GROUPS), [size // 2 - 1, size - 2]] += [200, -150]
    assert layer.error(isa, True, inputs) < 0.025


@pytest.mark.parametrize("size", [64, 80])
def test_8_bit_keys_bear_a_channel_that_varies_widely(isa, size):
    layer = Layer(size)
    inputs, channel = layer.inputs(100), [size // 2 - 1, size - 1]
    inputs[:, QUERIES : -len(GROUPS), channel] *= 20
    inputs[:, :QUERIES, channel] /= 20
    assert layer.error(isa, True, inputs) < 0.06


@each_cache
def test_zeros_and_equal_values_neither_overflow_nor_divide_by_zero(isa, int8):
    layer = Layer(64)
    inputs = np.zeros_like(layer.inputs(530))
    inputs[:, -1] = 3
    found = layer.run(isa, int8, inputs)
    assert not found[:, :-1].any()
    np.testing.assert_allclose(found[:, -1], 3, rtol=0.004)
