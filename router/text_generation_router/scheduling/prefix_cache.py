"""Gives sequences their KV blocks, and lets those that start with the same tokens share them.

A full block is known by its tokens and by the entry of the block before it, so equal keys mean equal
prefixes: there is no hash to collide. The kernels give a token the same bits whoever computes it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from text_generation_router.scheduling.blocks import BlockAllocator

_Key = tuple[int, tuple[int, ...]]  # the serial number of the entry before, or 0, and the tokens


@dataclass(eq=False, slots=True)
class Entry:
    key: _Key
    serial: int
    block: int
    users: int = 1


@dataclass(slots=True)
class Table:
    """The blocks of one sequence."""

    blocks: list[int] = field(default_factory=list)
    published: int = 0  # how many of them the cache has seen
    last_serial: int = 0


class PrefixCache:
    def __init__(self, blocks: int, block_tokens: int, most_idle: int) -> None:
        """Up to `most_idle` blocks are kept while nobody uses them. With 0, nothing is shared at all."""
        self.allocator = BlockAllocator(blocks)
        self.block_tokens = block_tokens
        self._most_idle = most_idle
        self._serials = count(1)
        self._by_key: dict[_Key, Entry] = {}
        self._by_block: dict[int, Entry] = {}
        self._idle: OrderedDict[int, Entry] = OrderedDict()  # by block, least recently used first

    @property
    def available(self) -> int:
        return self.allocator.free + len(self._idle)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def find(self, tokens: Sequence[int]) -> list[Entry]:
        """The cached start of `tokens`. The last token is left out, as its logits are needed."""
        found: list[Entry] = []
        serial = 0
        for start in range(0, len(tokens) - self.block_tokens, self.block_tokens):
            if (
                entry := self._by_key.get((serial, tuple(tokens[start : start + self.block_tokens])))
            ) is None:
                break
            found.append(entry)
            serial = entry.serial
        return found

    def share(self, entries: list[Entry]) -> Table:
        for entry in entries:
            entry.users += 1
            self._idle.pop(entry.block, None)
        return Table([entry.block for entry in entries], len(entries), entries[-1].serial if entries else 0)

    def grow(self, table: Table, tokens: int) -> bool:
        """Extend `table` to hold `tokens`, or leave it as it is and return False."""
        missing = self.blocks_for(tokens) - len(table.blocks)
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self.allocator.free:
                self._evict()
            table.blocks.append(self.allocator.take())
        return True

    def publish(self, table: Table, tokens: Sequence[int], computed: int) -> None:
        """Offers the full blocks among the first `computed` tokens.

        They may be shared within the very step that computes them, as each layer stores the keys and
        values of all tokens before any token attends.
        """
        while self._most_idle and (end := (table.published + 1) * self.block_tokens) <= computed:
            key = table.last_serial, tuple(tokens[end - self.block_tokens : end])
            if (entry := self._by_key.get(key)) is None:
                entry = Entry(key, next(self._serials), table.blocks[table.published])
                self._by_key[key] = self._by_block[entry.block] = entry
            table.published, table.last_serial = table.published + 1, entry.serial

    def release(self, table: Table) -> None:
        # From the end, so that a block is evicted before those that it depends on.
        for block in reversed(table.blocks):
            if (entry := self._by_block.get(block)) is None:
                self.allocator.give_back(block)
                continue
            entry.users -= 1
            if not entry.users:
                self._idle[block] = entry
        while len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        block, entry = self._idle.popitem(last=False)
        del self._by_key[entry.key], self._by_block[block]
        self.allocator.give_back(block)
