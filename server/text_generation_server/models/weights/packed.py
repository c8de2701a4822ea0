"""Rearranges weights, once, into the order in which the linear kernel reads them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_generation_server.kernels import Runtime
from text_generation_server.kernels.memory import Arena, round_up

# The kernels write whole groups of columns. No instruction set has groups wider than this.
_COLUMNS = 64


class Packed(NamedTuple):
    """A matrix in the layout that `Matrix` in csrc/ops.h describes."""

    panels: NDArray[np.uint8]
    pairs: int  # of inputs
    quantized: bool  # to 8 bits; otherwise it has 16, as the instruction set prefers them


def padded(columns: int) -> int:
    """The width of a buffer that a linear layer with this many outputs writes to."""
    return round_up(columns, _COLUMNS)


def pad_outputs(values: NDArray[Any]) -> NDArray[Any]:
    """Extend a bias or a weight matrix with outputs that are always zero."""
    missing = padded(len(values)) - len(values)
    return (
        np.concatenate([values, np.zeros((missing, *values.shape[1:]), values.dtype)]) if missing else values
    )


def interleave(runtime: Runtime, gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Alternate a vector of gate outputs with one of up outputs, so that both meet in registers."""
    rest = gate.shape[1:]
    vectors = padded(len(gate)) // runtime.lanes
    halves = [pad_outputs(half).reshape(vectors, runtime.lanes, *rest) for half in (gate, up)]
    return np.stack(halves, axis=1).reshape(2 * vectors * runtime.lanes, *rest)


def pack(runtime: Runtime, arena: Arena, weights: NDArray[np.uint16], quantized: bool) -> Packed:
    """From bfloat16 [outputs, inputs]."""
    if weights.shape[1] % 2:
        weights = np.pad(weights, ((0, 0), (0, 1)))
    pairs, columns = weights.shape[1] // 2, runtime.panel_columns
    shape = padded(len(weights)) // columns, runtime.column_bytes(pairs, quantized) * columns
    runtime.pack(weights, packed := Packed(arena.zeros(shape, np.uint8), pairs, quantized))
    return packed


def activation_type(runtime: Runtime) -> type[np.generic]:
    return np.float32 if runtime.activation_size == 4 else np.uint16
