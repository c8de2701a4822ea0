"""The kernels for quantized weights, against the gguf package's own decoding and NumPy in float64."""

import gguf
import numpy as np
import pytest
import torch
from decoding import make_runtime

from text_generation_server.kernels import block_formats
from text_generation_server.kernels.memory import Arena
from text_generation_server.models.decoder import Span
from text_generation_server.models.weights.packed import activation_type, pack, pack_blocks, padded

HALVES = {"Q8_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": []}
each_format = pytest.mark.parametrize("name", HALVES)  # test_quantized.py has those that are not GGUF's


def bits(values):
    return torch.tensor(values).bfloat16().view(torch.uint16).numpy()


def in_bfloat16(values):
    return torch.tensor(values).bfloat16().double().numpy()


def random_blocks(rng, name, outputs, width):
    """Any bits at all, but for scales of many sizes that are finite. The first rows have extreme quants."""
    weights, size = block_formats()[name]
    blocks = rng.integers(0, 256, (outputs, width // weights, size), np.uint8)
    blocks[:4] = np.array([0xFF, 0x80, 0x7F, 0x77], np.uint8)[:, None, None]
    for at in HALVES[name]:
        scales = rng.normal(size=(*blocks.shape[:2], 1)) * 10.0 ** rng.integers(-6, 1, (outputs, 1, 1))
        blocks[..., at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = rng.integers(110, 130, blocks.shape[:2])
    blocks = blocks.reshape(outputs, -1)
    return blocks, gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).astype(np.float64)


def multiply(runtime, inputs, packed):
    source = np.full((len(inputs), padded(inputs.shape[1] + 1)), np.nan)
    source[:, : inputs.shape[1]] = inputs
    source = source.astype(np.float32) if activation_type(runtime) is np.float32 else bits(source)
    output = np.zeros((len(inputs), len(packed.panels) * runtime.panel_columns), np.float32)
    runtime.linear(source, packed, None, output)
    return output


def unpack(runtime, packed, outputs):
    table, program = np.zeros((outputs, packed.inputs), np.float32), runtime.program()
    program.embed(packed, 0, outputs, packed.inputs, table)
    program.run([Span(0, range(outputs), [0] * outputs)], [])
    return table


def exact_inputs(rng, rows, width):
    """Rounding to 8 bits leaves these as they are, in any span."""
    inputs = rng.integers(-127, 128, (rows, width))
    inputs[:, ::4] = rng.choice([-127, 127], (rows, len(inputs[0, ::4])))
    inputs[0], inputs[1] = 127, -127
    return inputs * 2.0 ** rng.integers(-20, 20, (rows, 1))


@each_format
@pytest.mark.parametrize("share", [range(768), range(64, 320), range(300, 700), range(256, 256)])
def test_products_are_exact_for_any_share_of_the_inputs(isa, name, share):
    rng, runtime = np.random.default_rng(share.start), make_runtime(isa)
    blocks, weights = random_blocks(rng, name, 70, 768)
    inputs, weights = exact_inputs(rng, 13, len(share)), weights[:, share]
    output = multiply(runtime, inputs, pack_blocks(runtime, Arena(), blocks, name, share))
    assert (np.abs(output[:, :70] - inputs @ weights.T) <= 1e-5 * np.abs(inputs) @ np.abs(weights.T)).all()
    assert not output[:, 70:].any()


@each_format
def test_a_row_errs_by_half_a_step_at_most_and_ignores_its_company(isa, name):
    rng, runtime = np.random.default_rng(0), make_runtime(isa)
    blocks, weights = random_blocks(rng, name, 64, 512)
    packed, inputs = pack_blocks(runtime, Arena(), blocks, name), in_bfloat16(rng.standard_t(2, (14, 512)))
    assert packed.panels.nbytes == blocks.nbytes
    inputs[3], inputs[5, 17], inputs[6, 500] = 0, np.nan, np.inf
    whole, finite = multiply(runtime, inputs, packed), np.isfinite(inputs).all(1)
    assert np.isnan(whole[~finite]).all()
    steps = np.abs(inputs[finite]).reshape(12, -1, 32).max(-1).repeat(32, -1) / 127
    assert (np.abs(whole[finite] - inputs[finite] @ weights.T) <= steps / 2 @ np.abs(weights.T)).all()
    for rows in range(1, 8):
        np.testing.assert_array_equal(multiply(runtime, inputs[-rows:], packed), whole[-rows:])


@each_format
def test_embeddings_are_what_gguf_decodes(isa, name):
    runtime, (blocks, weights) = make_runtime(isa), random_blocks(np.random.default_rng(0), name, 70, 512)
    np.testing.assert_array_equal(unpack(runtime, pack_blocks(runtime, Arena(), blocks, name), 70), weights)


@pytest.mark.parametrize(("name", "most"), [("Q4_0", 1.001), ("Q8_0", 1.01), ("Q6_K", 3.6)])
def test_rounding_at_load_errs_no_more_than_ggufs_own(isa, name, most):
    """gguf can't write Q6_K, so that is held against Q8_0, which has two bits more."""
    runtime, weights = make_runtime(isa), in_bfloat16(np.random.default_rng(0).normal(0, 0.05, (64, 512)))
    weights[0] = 0
    kind = gguf.GGMLQuantizationType[name.replace("Q6_K", "Q8_0")]
    theirs = gguf.dequantize(gguf.quantize(weights.astype(np.float32), kind), kind)
    ours = unpack(runtime, pack(runtime, Arena(), bits(weights), name), 64)
    assert (ours - weights).std() < most * (theirs - weights).std()
    narrow = unpack(runtime, pack(runtime, Arena(), bits(weights[:, :41]), name), 64)
    assert np.abs(narrow[:, :41] - weights[:, :41]).max() < 0.03


def test_rounding_to_4_bits_keeps_the_largest_weight_of_each_block(isa):
    runtime, weights = make_runtime(isa), in_bfloat16(np.random.default_rng(0).standard_t(3, (64, 512)))
    ours = unpack(runtime, pack(runtime, Arena(), bits(weights), "Q4_0"), 64)
    np.testing.assert_array_equal(*(np.abs(each).reshape(-1, 32).max(1) for each in (ours, weights)))


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q6_K"])
@pytest.mark.parametrize("fault", [np.nan, np.inf, 1e30])
def test_a_weight_that_no_block_can_hold_spoils_its_own_column_only(isa, name, fault):
    runtime, weights = make_runtime(isa), np.ones((4, 300))
    weights[2, 5] = fault
    output = multiply(runtime, np.ones((3, 300)), pack(runtime, Arena(), bits(weights), name))
    assert np.isfinite(output[:, :4]).tolist() == [[True, True, False, True]] * 3
