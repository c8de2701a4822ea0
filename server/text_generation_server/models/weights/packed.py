"""Rearranges weights, once, into the order in which the linear kernel reads them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_generation_server.kernels import Runtime, block_formats
from text_generation_server.kernels.memory import Arena, round_up

# The kernels write whole groups of columns. No instruction set has groups wider than this.
_COLUMNS = 64


class Packed(NamedTuple):
    """A matrix in the layout that `Matrix` in csrc/ops.h describes."""

    panels: NDArray[np.uint8]
    format: (
        str  # of `block_formats`, or "BF16", which is kept in the 16 bits that the instruction set prefers
    )
    inputs: int
    skip: int = 0  # weights of the first block that belong to another rank's inputs
    order: NDArray[np.int32] | None = None  # for each weight of a row, its input, or -1 for none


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


def format_for(quantize: str | None, inputs: int, is_vocabulary: bool) -> str:
    """What `--quantize` makes of a matrix. Errors in the vocabulary's cost most, so it keeps more bits."""
    if quantize == "int4" and not is_vocabulary:
        return "Q4_0"
    if quantize == "int4" and inputs % block_formats()["Q6_K"][0] == 0:
        return "Q6_K"
    return "Q8_0" if quantize else "BF16"


def pack(runtime: Runtime, arena: Arena, weights: NDArray[np.uint16], format: str = "BF16") -> Packed:
    """From bfloat16 [outputs, inputs]."""
    if weights.shape[1] % 2:
        weights = np.pad(weights, ((0, 0), (0, 1)))
    runtime.pack(weights, packed := _empty(runtime, arena, len(weights), format, weights.shape[1], 0))
    return packed


def pack_blocks(
    runtime: Runtime, arena: Arena, blocks: NDArray[np.uint8], format: str, inputs: range | None = None
) -> Packed:
    """From [outputs, bytes]. A block that holds any of the wanted `inputs` is kept whole."""
    weights, size = block_formats()[format]
    inputs = range(blocks.shape[1] // size * weights) if inputs is None else inputs
    first, skip = divmod(inputs.start, weights)
    packed = _empty(runtime, arena, len(blocks), format, len(inputs), skip)
    runtime.pack_blocks(blocks[:, first * size : -(-inputs.stop // weights) * size], packed)
    return packed


def pack_in_order(
    runtime: Runtime, arena: Arena, blocks: NDArray[np.uint8], format: str, order: NDArray[np.int32]
) -> Packed:
    """From blocks that have their weights in another order than the inputs come in."""
    return pack_blocks(runtime, arena, blocks, format)._replace(inputs=int(order.max()) + 1, order=order)


def pack_scattered(
    runtime: Runtime, arena: Arena, blocks: NDArray[np.uint8], format: str, places: NDArray[np.intp]
) -> Packed:
    """From rows that have each input at its place. Blocks that hold no input are left out."""
    weights, size = block_formats()[format]
    kept, numbers = np.unique(places // weights, return_inverse=True)
    order = np.full(len(kept) * weights, -1, np.int32)
    order[numbers * weights + places % weights] = np.arange(len(places))
    blocks = blocks.reshape(len(blocks), -1, size).take(kept, 1).reshape(len(blocks), -1)
    return pack_in_order(runtime, arena, blocks, format, order)


def is_finite(runtime: Runtime, packed: Packed) -> bool:
    """A scale that is not makes even its product with zeros NaN."""
    products = np.empty((1, len(packed.panels) * runtime.panel_columns), np.float32)
    runtime.linear(np.zeros((1, packed.inputs), activation_type(runtime)), packed, None, products)
    return bool(np.isfinite(products).all())


def _empty(runtime: Runtime, arena: Arena, outputs: int, format: str, inputs: int, skip: int) -> Packed:
    columns = runtime.panel_columns
    shape = padded(outputs) // columns, runtime.column_bytes(format, skip + inputs) * columns
    return Packed(arena.zeros(shape, np.uint8), format, inputs, skip)


def activation_type(runtime: Runtime) -> type[np.generic]:
    return np.float32 if runtime.activation_size == 4 else np.uint16
