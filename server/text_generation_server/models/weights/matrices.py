"""Chooses each matrix's format, and packs a checkpoint's slices in it."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from text_generation_proto.launch import StartupError
from text_generation_server.kernels import Runtime, block_formats
from text_generation_server.kernels.memory import Arena
from text_generation_server.models.weights.checkpoint import Checkpoint
from text_generation_server.models.weights.gguf_checkpoint import GgufCheckpoint
from text_generation_server.models.weights.packed import Packed, format_for, is_finite, pack, pack_blocks

logger = logging.getLogger(__name__)

Join = Callable[[Sequence[NDArray[Any]]], NDArray[Any]]
_FLOATS = frozenset(("BF16", "F16", "F32", "F64"))


class Matrices:
    def __init__(
        self, checkpoint: Checkpoint | GgufCheckpoint, runtime: Runtime, quantize: str | None
    ) -> None:
        self._checkpoint, self._runtime, self._quantize = checkpoint, runtime, quantize
        self._arena = Arena()
        self._logged: set[tuple[str, str]] = set()

    def stored_type(self, name: str) -> str:
        """A GGUF type. All kinds of floats count as "BF16", to which they are rounded."""
        if not isinstance(self._checkpoint, GgufCheckpoint):
            return "BF16"
        kind, _ = self._checkpoint.blocks(name, range(0))
        return "BF16" if kind in _FLOATS else kind

    def are_equal(self, first: str, second: str, rows: range) -> bool:
        if isinstance(checkpoint := self._checkpoint, GgufCheckpoint):
            (kind, blocks), (other_kind, others) = (checkpoint.blocks(name, rows) for name in (first, second))
            return kind == other_kind and np.array_equal(blocks, others)
        return np.array_equal(checkpoint.matrix(first, rows), checkpoint.matrix(second, rows))

    def pack(
        self,
        parts: Mapping[str, range | None],
        join: Join = np.concatenate,
        columns: range | None = None,
        is_vocabulary: bool = False,
    ) -> Packed:
        """One matrix, of these rows of each tensor. Quantized blocks stay as they are where they can."""
        checkpoint, kinds = self._checkpoint, set(map(self.stored_type, parts))
        quantized = kinds - {"BF16"}
        if quantized and self._quantize:
            raise StartupError(
                f"the file's weights are {min(quantized)} already, and would lose more; leave --quantize out"
            )
        if isinstance(checkpoint, GgufCheckpoint) and len(kinds) == 1 and kinds <= block_formats().keys():
            blocks = _joined([checkpoint.blocks(name, rows)[1] for name, rows in parts.items()], join)
            packed = pack_blocks(self._runtime, self._arena, blocks, min(kinds), columns)
            if not is_finite(self._runtime, packed):
                raise StartupError(f"the file is corrupt: {' or '.join(parts)} holds NaN or an infinity")
            return packed

        weights = _joined([checkpoint.matrix(name, rows, columns) for name, rows in parts.items()], join)
        format = format_for(self._quantize, weights.shape[1], is_vocabulary)
        if quantized == kinds:
            format = "Q6_K" if max(map(_bits, kinds)) < 5 and weights.shape[1] % 256 == 0 else "Q8_0"
        for kind in sorted(quantized - {format}):
            if (kind, format) not in self._logged:
                self._logged.add((kind, format))
                why = "share a matrix with another type" if kind in block_formats() else "have no kernel"
                logger.info("%s weights that %s are widened to %s", kind, why, format)
        return pack(self._runtime, self._arena, weights, format)


def _joined(parts: list[NDArray[Any]], join: Join) -> NDArray[Any]:
    """Without a copy if there is one part, as the vocabulary's matrix is large."""
    return parts[0] if len(parts) == 1 else join(parts)


def _bits(kind: str) -> float:
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    return float(8 * size / weights)
