"""The memory behind the KV blocks and the state slots. The router decides which sequence has which."""

import mmap
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels.memory import map_private, round_up
from text_generation_server.models.capacity import plan_capacity
from text_generation_server.models.decoder import Capacity, PerPool
from text_generation_server.models.host_memory import available_memory

_PAGE = 4096
_CACHE_LINE = 64
# Free blocks below this offset stay resident, which saves the next requests their page faults.
_RETAINED_BYTES = 256 << 20
# Of the host's memory that is free once the weights are loaded, the part that the cache may grow into
# when no limit is given. The rest is for whatever else runs on the machine.
_DEFAULT_CACHE_SHARE = 0.5
_MAPPED_SLOTS = 32  # at least, for the checks at start-up


@dataclass
class CacheLayout:
    """The bytes that each layer, under a name of its own, keeps in a block or in a slot."""

    int8: bool = False  # whether the kernels keep keys and values in 8 bits
    most_drafted: int = 0  # the drafts whose inputs a slot must have room for; see `Span`
    full: dict[Hashable, int] = field(default_factory=dict)
    windowed: dict[Hashable, int] = field(default_factory=dict)
    states: dict[Hashable, int] = field(default_factory=dict)
    window: int = 0  # the longest

    @property
    def names(self) -> list[Hashable]:
        return [*self.full, *self.windowed, *self.states]

    def add_keys(self, name: Hashable, size: int, window: int = 0) -> None:
        """With a `window`, the layer's blocks are those of `Span.window_blocks`."""
        (self.windowed if window else self.full)[name] = size
        self.window = max(self.window, window)

    def add_state(self, name: Hashable, size: int) -> None:
        self.states[name] = round_up(size, _CACHE_LINE)

    def plan(
        self,
        group: RankGroup,
        free: int,
        tokens: int | None,
        share: float = 1,
        entry_bytes: Callable[[Iterable[int]], int] = sum,
    ) -> Capacity:
        """The same on all ranks. Without a number of `tokens`, it takes this `share` of the `free` bytes."""
        pools = self.full, self.windowed, self.states
        sizes = PerPool(*(-group.minimum(-entry_bytes(pool.values())) for pool in pools))
        return plan_capacity(sizes, self.window, self.most_drafted, group.minimum(free), share, tokens)


class Pool:
    """Blocks or slots. Each is contiguous over all layers, so only the used ones take memory."""

    def __init__(self, count: int, layer_bytes: Mapping[Hashable, int]) -> None:
        self.entry_bytes = _entry_bytes(layer_bytes.values())
        self._memory = map_private(max(count * self.entry_bytes, 1))
        entries = np.frombuffer(self._memory, np.uint8, count * self.entry_bytes)
        entries = entries.reshape(count, self.entry_bytes)
        starts = accumulate(layer_bytes.values(), initial=0)
        self.layers = {
            name: entries[:, start : start + size].view(np.uint32)
            for (name, size), start in zip(layer_bytes.items(), starts, strict=False)
        }

    def discard(self, first: int, end: int | None = None) -> None:
        """Give the system back the memory of these entries."""
        start = round_up(max(first * self.entry_bytes, _RETAINED_BYTES), mmap.PAGESIZE)
        stop = len(self._memory) if end is None else end * self.entry_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if start < stop:
            self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


class HostCache:
    """For this many tokens or, without a number, for the memory that is free."""

    def __init__(
        self, layout: CacheLayout, group: RankGroup, tokens: int | None, least_blocks: int = 0
    ) -> None:
        self.layout = layout
        group.minimum(0)  # free memory means something only once every rank has its weights
        free = available_memory() // group.local_size
        self.capacity = layout.plan(group, free, tokens, _DEFAULT_CACHE_SHARE, _entry_bytes)
        # Only what is touched takes memory. A span without window blocks has its blocks in both pools.
        blocks = max(self.capacity.counts.blocks, least_blocks)
        slots = max(self.capacity.counts.slots, _MAPPED_SLOTS)
        self._pools = Pool(blocks, layout.full), Pool(blocks, layout.windowed), Pool(slots, layout.states)

    def layer(self, name: Hashable) -> NDArray[np.uint32]:
        """[blocks or slots, this layer's words]"""
        return next(pool.layers[name] for pool in self._pools if name in pool.layers)

    def discard_from(self, unused: PerPool, free_slots: Iterable[int]) -> None:
        for pool, entry in zip(self._pools, unused, strict=True):
            pool.discard(entry)
        for slot in free_slots:
            self._pools[-1].discard(slot, slot + 1)


def _entry_bytes(layer_bytes: Iterable[int]) -> int:
    # An odd number of pages: at a power of two, one head's blocks would all share a few cache sets.
    pages = round_up(sum(layer_bytes), _PAGE) // _PAGE
    return (pages | 1) * _PAGE if pages else 0
