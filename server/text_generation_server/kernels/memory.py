"""Memory for the kernels: aligned, zeroed, and resident only once it is touched."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value; Python names it from 3.13


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def map_private(size: int) -> mmap.mmap:
    """Reserve address space. Huge pages spare the TLB, which a pass over all weights would thrash."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    memory = mmap.mmap(-1, round_up(size, _HUGE_PAGE), flags=flags)
    with contextlib.suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Arena:
    """Hands out arrays end to end from large mappings, so that small ones share huge pages too."""

    _CHUNK = 1 << 30

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > self._free.size:
            self._free = np.frombuffer(map_private(max(size, self._CHUNK)), np.uint8)
        array, self._free = self._free[:size], self._free[round_up(size, _CACHE_LINE) :]
        return array.view(dtype).reshape(shape)
