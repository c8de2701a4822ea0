"""Gives sequences their KV blocks, and lets those that start with the same tokens share them.

A full block is known by its tokens and by the serial number of the block before it, so equal keys mean equal
prefixes: there is no hash to collide. The kernels give a token the same bits whoever computes it.
Before a first block stands the sequence's scope, made negative so as to be no block's number.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from text_generation_router.scheduling.blocks import BlockAllocator
from text_generation_router.scheduling.side_pool import SidePool

_Key = tuple[int, tuple[int, ...]]  # the serial number of the block before, and the tokens


@dataclass(eq=False, slots=True)
class CachedBlock:
    key: _Key
    serial: int
    block: int
    users: int = 1


@dataclass(slots=True)
class BlockTable:
    """The blocks of one sequence."""

    blocks: list[int] = field(default_factory=list)
    # What the cache has for the full ones. That is another block where two sequences computed the same.
    chain: list[CachedBlock] = field(default_factory=list)
    last_serial: int = 0


class PrefixCache:
    def __init__(self, blocks: int, block_tokens: int, most_idle: int) -> None:
        """Up to `most_idle` blocks are kept while nobody uses them. With 0, nothing is shared at all."""
        self.allocator = BlockAllocator(blocks)
        self.block_tokens = block_tokens
        self._most_idle = most_idle
        self._serials = count(1)
        self._by_key: dict[_Key, CachedBlock] = {}
        self._by_block: dict[int, CachedBlock] = {}
        self._idle: OrderedDict[int, CachedBlock] = OrderedDict()  # by block, least recently used first
        self._side_pools: list[SidePool] = []

    @property
    def shares(self) -> bool:
        return self._most_idle > 0

    @property
    def available(self) -> int:
        return self.allocator.free + len(self._idle)

    def add_side_pool(self, pool: SidePool) -> SidePool:
        """What it keeps beside a block goes when the block does."""
        self._side_pools.append(pool)
        return pool

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def find(self, tokens: Sequence[int], scope: int) -> list[CachedBlock]:
        """The cached start of `tokens`. The last token is left out, as its logits are needed."""
        found: list[CachedBlock] = []
        serial = ~scope
        for start in range(0, len(tokens) - self.block_tokens, self.block_tokens):
            if (
                cached := self._by_key.get((serial, tuple(tokens[start : start + self.block_tokens])))
            ) is None:
                break
            found.append(cached)
            serial = cached.serial
        return found

    def share(self, prefix: list[CachedBlock], scope: int) -> BlockTable:
        for cached in prefix:
            cached.users += 1
            self._idle.pop(cached.block, None)
        return BlockTable(
            [cached.block for cached in prefix], list(prefix), prefix[-1].serial if prefix else ~scope
        )

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Extend `table` to hold `tokens`, or leave it is and return False."""
        missing = self.blocks_for(tokens) - len(table.blocks)
        if missing <= 0:
            return True
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self.allocator.free:
                self._evict()
            table.blocks.append(self.allocator.take())
        return True

    def publish(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Offers the full blocks among the first `computed` tokens.

        They may be shared within the very step that computes them, as each layer stores the keys and
        values of all tokens before any token attends.
        """
        while self.shares and (end := (len(table.chain) + 1) * self.block_tokens) <= computed:
            key = table.last_serial, tuple(tokens[end - self.block_tokens : end])
            block = table.blocks[len(table.chain)]
            if (cached := self._by_key.get(key)) is None:
                cached = self._by_key[key] = self._by_block[block] = CachedBlock(
                    key, next(self._serials), block
                )
            elif not cached.users:  # the new block replaces it, or it might go before those that follow
                del self._idle[cached.block], self._by_block[cached.block]
                self.allocator.give_back(cached.block)
                cached.block, cached.users, self._by_block[block] = block, 1, cached
            table.chain.append(cached)
            table.last_serial = cached.serial

    def release(self, table: BlockTable) -> None:
        # From the end, so that a block is evicted before those that it depends on.
        for block in reversed(table.blocks):
            if (cached := self._by_block.get(block)) is None:
                self.allocator.give_back(block)
                continue
            cached.users -= 1
            if not cached.users:
                self._idle[block] = cached
        while len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        block, cached = self._idle.popitem(last=False)
        del self._by_key[cached.key], self._by_block[block]
        self.allocator.give_back(block)
        for pool in self._side_pools:
            pool.forget(cached.serial)
