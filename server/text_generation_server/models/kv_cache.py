"""The memory behind the KV blocks. The router decides which sequence has which block."""

import mmap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from text_generation_server.kernels import head_words
from text_generation_server.kernels.memory import map_private, round_up

_PAGE = 4096
# Free blocks below this offset stay resident, which saves the next requests their page faults.
_RETAINED_BYTES = 256 << 20


class KVCache:
    """A block is contiguous over all layers, so only blocks that have been used take memory."""

    def __init__(self, blocks: int, layers: int, kv_heads: int, head_dim: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes(layers, kv_heads, head_dim)
        self._layer_words = kv_heads * head_words(head_dim)
        self._memory = map_private(blocks * self.block_bytes)
        self._words = np.frombuffer(self._memory, np.uint32, blocks * self.block_bytes // 4).reshape(
            blocks, -1
        )

    def layer(self, index: int) -> NDArray[np.uint32]:
        return self._words[:, index * self._layer_words : (index + 1) * self._layer_words]

    def discard_from(self, block: int) -> None:
        """Give the system back the memory of this block and all later ones."""
        start = round_up(max(block * self.block_bytes, _RETAINED_BYTES), mmap.PAGESIZE)
        if start < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, start)


def block_bytes(layers: int, kv_heads: int, head_dim: int) -> int:
    # An odd number of pages: at a power of two, one head's blocks would all share a few cache sets.
    pages = round_up(layers * kv_heads * head_words(head_dim) * 4, _PAGE) // _PAGE
    return (pages | 1) * _PAGE


def available_memory() -> int:
    """The bytes that this process could still take, within its container's limit if it has one."""
    meminfo = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(meminfo["MemAvailable"].split()[0]) * 1024
    for folder, limit_file, used_key in (
        (Path("/sys/fs/cgroup"), "memory.max", "anon"),
        (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "total_rss"),
    ):
        try:
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())[used_key]
            available = min(available, int((folder / limit_file).read_text()) - int(used))
        except (OSError, KeyError, ValueError):
            continue  # the other version of cgroups, or the limit is "max"
    return available
