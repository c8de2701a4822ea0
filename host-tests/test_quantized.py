"""Checkpoints that the formats' own libraries wrote, against those libraries' dequantization."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from decoding import load, logits_of, run_sharded
from safetensors.torch import load_file
from tiny_quantized import stock_logits
from write_quantized import WRITERS

from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.fused.families import read_architecture
from text_generation_server.models.weights.checkpoint import open_checkpoint

MODELS = Path(os.environ.get("HOSTS", ".hosts")) / "quantizers" / "models"
TOKENS = random.Random(0).choices(range(512), k=60)
ISA = available_isas()[0]


def oracle_of(name):
    return {
        f"{layer}.weight": value.float() for layer, value in torch.load(MODELS / name / "oracle.pt").items()
    }


def assert_close_to_the_oracle(logits, name):
    plain = load_file(MODELS / "plain" / "model.safetensors")
    expected = stock_logits(MODELS / "plain", plain | oracle_of(name), TOKENS)
    assert (logits - expected).std() < 0.035 * expected.std()


@pytest.mark.parametrize("name", WRITERS)
def test_weights_are_the_writers_own_but_for_its_rounding_to_16_bits(name):
    folder, oracle = MODELS / name, oracle_of(name)
    checkpoint = open_checkpoint(folder, shapes := read_architecture(read_config(folder)).shapes, set())
    assert {each for each in shapes if checkpoint.layout(each)} == oracle.keys() != set()
    for key, expected in oracle.items():
        torch.testing.assert_close(checkpoint.tensor(key, torch.float32), expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("name", WRITERS)
def test_logits_are_those_of_the_writers_weights(name):
    assert_close_to_the_oracle(logits_of(load(MODELS / name, ISA, threads=1), [TOKENS], seed=0)[0], name)


@pytest.mark.parametrize("ranks", [2, 3])
def test_so_they_are_on_shards_however_the_tokens_are_chunked(ranks):
    results = run_sharded(ranks, [(MODELS / name, ISA, [TOKENS], (0, 1)) for name in WRITERS])
    for name, ((logits,), (again,)) in zip(WRITERS, results, strict=True):
        np.testing.assert_array_equal(logits, again)
        assert_close_to_the_oracle(logits, name)
