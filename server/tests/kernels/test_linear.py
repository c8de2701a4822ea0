"""The linear kernel against NumPy in float64, on the values that strain integer sums."""

import numpy as np
import pytest
import torch
from decoding import make_runtime

from text_generation_server.kernels.memory import Arena
from text_generation_server.models.decoder import Span
from text_generation_server.models.weights.packed import activation_type, pack, padded


def to_bfloat16(values):
    rounded = torch.tensor(values).to(torch.bfloat16)
    return rounded.view(torch.uint16).numpy(), rounded.double().numpy()


def multiply(isa, inputs, weights):
    """Both must be exact in bfloat16."""
    runtime, (rows, width) = make_runtime(isa), inputs.shape
    source = np.zeros((rows, padded(width)), activation_type(runtime))
    source[:, :width] = inputs if source.dtype == np.float32 else to_bfloat16(inputs)[0]
    output = np.zeros((rows, padded(len(weights))), np.float32)
    program = runtime.program()
    program.linear(source, pack(runtime, Arena(), to_bfloat16(weights)[0]), None, output)
    program.run([Span(0, [0] * rows, [0, 0])], [])
    return output[:, : len(weights)]


def awkward_rows(rng, width):
    spike = np.eye(width)[width // 2]
    shapes = [np.ones(width), -np.ones(width), spike, np.zeros(width), rng.normal(size=width) + 1e4 * spike]
    rows = [shape * size for shape in shapes for size in (1, 1.99, 3e-8, 7e7)]
    return to_bfloat16(np.array([*rows, *rng.normal(size=(3, width))]))[1]


@pytest.mark.parametrize("width", [1, 7, 256, 257, 1000])
def test_no_sum_overflows_and_errors_stay_small(isa, width):
    rng = np.random.default_rng(width)
    inputs, weights = awkward_rows(rng, width), awkward_rows(rng, width)
    error = np.abs(multiply(isa, inputs, weights) - inputs @ weights.T)
    lengths = np.outer(np.linalg.norm(inputs, axis=1), np.linalg.norm(weights, axis=1))
    assert (error <= lengths * 5e-4).all()


def test_sixteen_bits_err_far_less_than_rounding_the_result_to_bfloat16(isa):
    rng = np.random.default_rng(0)
    inputs, weights = (to_bfloat16(rng.normal(size=(rows, 1536)))[1] for rows in (13, 200))
    exact = inputs @ weights.T
    error = multiply(isa, inputs, weights) - exact
    assert error.std() < (to_bfloat16(exact)[1] - exact).std() / 8


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_column_only(isa, fault):
    inputs, weights = np.ones((3, 300)), np.ones((4, 300))
    inputs[1, 280] = weights[2, 5] = fault
    finite = np.isfinite(multiply(isa, inputs, weights))
    np.testing.assert_array_equal(finite, np.isfinite(inputs @ weights.T))
