"""Hands out the numbers of KV blocks. The shards hold the memory behind them."""

import heapq


class BlockAllocator:
    """Always the lowest free numbers, so that the shards touch no more memory than is needed."""

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self._blocks = blocks
        self._block_tokens = block_tokens
        self._fresh = 0  # no block from this one on has ever been handed out
        self._returned: list[int] = []  # a heap

    @property
    def free(self) -> int:
        return self._blocks - self._fresh + len(self._returned)

    def missing(self, table: list[int], tokens: int) -> int:
        """How many more blocks `table` needs in order to hold `tokens`."""
        return -(-tokens // self._block_tokens) - len(table)

    def grow(self, table: list[int], tokens: int) -> bool:
        """Extend `table` to hold `tokens`, or leave it as it is and return False."""
        missing = self.missing(table, tokens)
        if missing > self.free:
            return False
        for _ in range(missing):
            if self._returned:
                table.append(heapq.heappop(self._returned))
            else:
                table.append(self._fresh)
                self._fresh += 1
        return True

    def release(self, table: list[int]) -> None:
        while table:
            heapq.heappush(self._returned, table.pop())
