"""Puts quantized matrices into the kernels' blocks, code for code, with each group's inputs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from text_generation_server.kernels import block_formats
from text_generation_server.models.weights.quantized import Quantized

_SPAN = 32


@dataclass(frozen=True)
class Regrouping:
    format: str
    slots: NDArray[np.int32]  # for each weight of a row of blocks, its column of the slice, or -1 for none

    @property
    def row_bytes(self) -> int:
        weights, size = block_formats()[self.format]
        return len(self.slots) // weights * size

    def run(self) -> range | None:
        """The slots of the columns, if they are in order and without gaps."""
        used = np.flatnonzero(self.slots >= 0)
        run = range(used[0], used[-1] + 1)
        return run if np.array_equal(self.slots[run.start : run.stop], np.arange(len(used))) else None

    def blocks(self, matrix: Quantized) -> NDArray[np.uint8]:
        """[rows, bytes]. Empty slots may hold any code, as their inputs are zero."""
        (weights, size), run = block_formats()[self.format], self.run()
        count, sources = len(self.slots) // weights, np.asarray(matrix.columns)[self.slots]
        groups = matrix.groups[self.slots.reshape(-1, _unit(self.format)).max(1)]
        result = np.empty((len(matrix.stream), count, size), np.uint8)
        for rows in matrix.chunks():
            if run and isinstance(matrix.columns, range):
                codes = matrix.codes(rows, matrix.columns)
                if len(run) < len(self.slots):
                    codes = np.pad(codes, ((0, 0), (run.start, len(self.slots) - run.stop)))
            else:
                codes = matrix.codes(rows, sources)
            scales, zeros = (each[rows].take(groups, 1) for each in (matrix.scales, matrix.zeros))
            if self.format != "Q8_0":
                quants = _nibbles(codes)
            elif matrix.bits == 8:  # then all zero points are alike
                quants = codes - np.uint8(zeros[0, 0])
            else:
                quants = codes.reshape(-1, count, _SPAN) - zeros.astype(np.uint8)[..., None]
            if self.format.startswith("INT4"):
                _interleave(result[rows], quants, _factors(scales, zeros, count))
            elif self.format == "MXFP4":
                _interleave(result[rows], (scales.view(np.uint32) >> 23).astype(np.uint8), quants)
            else:
                _interleave(result[rows], _halves(scales).numpy(), quants)
        return result.reshape(len(result), -1)


def regroup(parts: Sequence[Quantized]) -> Regrouping | None:
    """The smallest blocks that hold the rows of all these matrices, which have the same inputs, if any do."""
    formats = set.intersection(*map(_formats, parts))
    groups = np.ravel_multi_index([part.groups for part in parts], [part.scales.shape[1] for part in parts])
    choices = (Regrouping(format, _slots(groups, format)) for format in sorted(formats))
    best = min(choices, key=lambda choice: choice.row_bytes, default=None)
    # Tiny groups, or parts in different orders, would be mostly padding.
    return best if best and best.row_bytes <= 2 * max(len(groups), _SPAN) else None


def _formats(matrix: Quantized) -> set[str]:
    if matrix.kind not in ("UINT", "INT8"):
        return {"MXFP4"} if matrix.kind == "MXFP4" else set()
    zero = int(matrix.zeros.max())
    uniform = matrix.zeros.min() == zero
    formats = {"INT4_G128", "INT4_G32"} if matrix.bits <= 4 else set()
    if (
        matrix.bits <= 4
        and uniform
        and zero == 8
        and np.array_equal(_halves(matrix.scales).float(), matrix.scales)
    ):
        formats.add("Q4_0")
    fits_a_byte = matrix.bits < 8 or (uniform and zero == (128 if matrix.kind == "UINT" else 0))
    if fits_a_byte and has_float16_scales(matrix):
        formats.add("Q8_0")
    return formats


def has_float16_scales(matrix: Quantized) -> bool:
    """Whether float16 keeps 11 bits of them, or of the average one for those that are smaller."""
    scales = torch.from_numpy(matrix.scales)
    errors, sizes = (_halves(matrix.scales).float() - scales).abs(), scales.abs()
    return bool((errors <= sizes.clamp(min=sizes.mean()) * 2**-11).all())


def _unit(format: str) -> int:
    """The weights that share a scale."""
    return 4 * _SPAN if format == "INT4_G128" else _SPAN


def _slots(groups: NDArray[np.intp], format: str) -> NDArray[np.int32]:
    """Each group is padded to whole units: the first in front, as a shard's share may begin inside it."""
    counts = np.unique(groups, return_counts=True)[1]
    padding = -counts % _unit(format)
    shifts = np.cumsum(padding) - padding
    shifts[0] = padding[0] if len(counts) > 1 else 0
    places = np.arange(len(groups)) + shifts.repeat(counts)
    weights = block_formats()[format][0]
    slots = np.full((places[-1] // weights + 1) * weights, -1, np.int32)
    slots[places] = np.argsort(groups, kind="stable")
    return slots


def _nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Of each 32 codes, the first half goes in the low nibbles."""
    words = np.ascontiguousarray(codes).view(np.uint64).reshape(-1, 4)
    result = np.empty((len(words), 2), np.uint64)
    for half in range(2):
        np.bitwise_or(words[:, half], words[:, half + 2] << 4, out=result[:, half])
    return result.view(np.uint8)


def _interleave(blocks: NDArray[np.uint8], first: NDArray[Any], second: NDArray[Any]) -> None:
    """Fills each block with its share of both. Copying a share as one item is faster than by bytes."""
    types = [f"V{each.nbytes * blocks.shape[2] // blocks.size}" for each in (first, second)]
    fields = blocks.reshape(-1).view(",".join(types))
    fields["f0"], fields["f1"] = first.reshape(-1).view(types[0]), second.reshape(-1).view(types[1])


def _halves(scales: NDArray[np.float32]) -> torch.Tensor:
    return torch.from_numpy(scales).half()


def _factors(scales: NDArray[np.float32], zeros: NDArray[np.int16], count: int) -> NDArray[np.uint8]:
    """As `WithZeroPoints` in ops/block_formats.h reads them."""
    words = (scales.view(np.uint32) + 0x800 & 0xFFFFF000 | zeros.astype(np.uint32) << 8).reshape(
        len(scales), count, -1
    )
    if words.shape[2] == 4:
        words = words[..., :3] | words[..., 3:] >> np.array([8, 16, 24], np.uint32) & 0xFF
    return words.view(np.uint8)
