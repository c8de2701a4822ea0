"""The memory behind the KV blocks. The router decides which sequence has which block."""

import mmap
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels.memory import map_private, round_up
from text_generation_server.models.decoder import BLOCK_TOKENS

_PAGE = 4096
# Free blocks below this offset stay resident, which saves the next requests their page faults.
_RETAINED_BYTES = 256 << 20
# Of the host's memory that is free once the weights are loaded, the part that KV blocks may grow into
# when no limit is given. The rest is for whatever else runs on the machine.
_DEFAULT_CACHE_SHARE = 0.5


class KVCache:
    """In the host's memory. A block is contiguous over all layers, so only used blocks take memory."""

    def __init__(self, blocks: int, layer_bytes: Sequence[int], int8: bool = False) -> None:
        self.int8 = int8  # whether the kernels keep keys and values in 8 bits
        self.block_bytes = _block_bytes(layer_bytes)
        self._starts = list(accumulate(layer_bytes, initial=0))
        self._memory = map_private(blocks * self.block_bytes)
        self._bytes = np.frombuffer(self._memory, np.uint8, blocks * self.block_bytes).reshape(blocks, -1)

    def layer(self, index: int) -> NDArray[np.uint32]:
        """[blocks, this layer's words]"""
        return self._bytes[:, self._starts[index] : self._starts[index + 1]].view(np.uint32)

    def discard_from(self, block: int) -> None:
        """Give the system back the memory of this block and all later ones."""
        start = round_up(max(block * self.block_bytes, _RETAINED_BYTES), mmap.PAGESIZE)
        if start < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, start)


def count_host_blocks(layer_bytes: Sequence[int], group: RankGroup, tokens: int | None) -> int:
    """The size of a `KVCache` for this many tokens or, without a number, for the memory that is free."""
    group.minimum(0)  # free memory means something only once every rank has its weights
    fitting = group.minimum(_available_memory() // group.local_size // _block_bytes(layer_bytes))
    return count_blocks(tokens, int(fitting * _DEFAULT_CACHE_SHARE), fitting)


def count_blocks(tokens: int | None, default: int, fitting: int) -> int:
    blocks = default if tokens is None else round_up(tokens, BLOCK_TOKENS) // BLOCK_TOKENS
    if blocks < 1:
        raise StartupError("no memory is left for the KV cache once the weights are loaded")
    if blocks > fitting:
        raise StartupError(
            f"--max-batch-total-tokens {tokens} needs more memory than is free; "
            f"{fitting * BLOCK_TOKENS} tokens would fit"
        )
    return blocks


def _block_bytes(layer_bytes: Sequence[int]) -> int:
    # An odd number of pages: at a power of two, one head's blocks would all share a few cache sets.
    return (round_up(sum(layer_bytes), _PAGE) // _PAGE | 1) * _PAGE


def _available_memory() -> int:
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
