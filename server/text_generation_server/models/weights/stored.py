"""Where a tensor, or a part of one, lies in a safetensors file."""

import json
import math
import mmap
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}


class Stored(NamedTuple):
    """safetensors would parse the file's header for each read, and one with experts lists thousands."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int  # of the whole tensor, in bytes
    skip: int = 0  # items from there

    def read(self) -> torch.Tensor:
        # The tensor is a mapping of the file, so only what is used is ever read; and as each tensor has
        # its own mapping, the pages leave this process when the tensor does.
        dtype = _TYPES[self.dtype]
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=dtype)
        items = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        start = self.start + self.skip * dtype.itemsize
        lead = start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            size = lead + items * dtype.itemsize
            memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY, offset=start - lead)
        return torch.frombuffer(memory, dtype=dtype, offset=lead).as_strided(self.shape, self.strides)

    def at(self, index: int) -> "Stored":
        skip = self.skip + index * self.strides[0]
        return self._replace(shape=self.shape[1:], strides=self.strides[1:], skip=skip)

    def rows(self, rows: range) -> "Stored":
        shape, strides = (len(rows), *self.shape[1:]), (rows.step * self.strides[0], *self.strides[1:])
        return self._replace(shape=shape, strides=strides, skip=self.skip + rows.start * self.strides[0])

    def transposed(self) -> "Stored":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def flattened(self) -> "Stored":
        """As a matrix. Each row must be contiguous."""
        return self._replace(shape=(self.shape[0], math.prod(self.shape[1:])), strides=(self.strides[0], 1))


def list_file(path: Path) -> list[Stored]:
    with safe_open(path, "pt"), path.open("rb") as file:  # the first checks the header, but tells no offsets
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data = file.tell()
    tensors = []
    for key, entry in header.items():
        shape = tuple(entry["shape"])
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        tensors.append(Stored(path, key, entry["dtype"], shape, strides, data + entry["data_offsets"][0]))
    return tensors
