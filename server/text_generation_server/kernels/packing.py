"""Rearranges weights, once, into the order in which the linear kernel reads them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_generation_server.kernels import Runtime
from text_generation_server.kernels.memory import Arena, round_up

# The kernels write whole groups of columns. No instruction set has groups wider than this.
_COLUMNS = 64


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


def pack(runtime: Runtime, arena: Arena, weights: NDArray[np.uint16]) -> NDArray[np.uint32]:
    """bfloat16 [outputs, inputs] -> [panel, pair of inputs, column], with a pair in each word."""
    weights = pad_outputs(weights)
    if weights.shape[1] % 2:
        weights = np.pad(weights, ((0, 0), (0, 1)))
    shape = (len(weights) // runtime.panel_columns, runtime.panel_columns, weights.shape[1] // 2)
    panels = np.ascontiguousarray(weights).reshape(-1).view(np.uint32).reshape(shape).transpose(0, 2, 1)
    packed = arena.zeros(panels.shape, np.uint32)
    packed[:] = panels
    return packed


def activation_type(runtime: Runtime) -> type[np.generic]:
    return np.float32 if runtime.activation_size == 4 else np.uint16
