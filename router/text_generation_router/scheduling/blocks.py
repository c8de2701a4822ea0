"""Hands out the numbers of KV blocks or state slots. The shards hold the memory behind them."""

from bisect import insort


class BlockAllocator:
    """Always the lowest free number, so that the shards touch no more memory than is needed."""

    def __init__(self, blocks: int) -> None:
        self.unused_from = 0  # the number after that of the highest block in use
        self.blocks = blocks
        self.gaps: list[int] = []  # the free ones below it, in order

    @property
    def free(self) -> int:
        return self.blocks - self.unused_from + len(self.gaps)

    def take(self) -> int:
        if self.gaps:
            return self.gaps.pop(0)
        self.unused_from += 1
        return self.unused_from - 1

    def give_back(self, block: int) -> None:
        insort(self.gaps, block)
        while self.gaps and self.gaps[-1] == self.unused_from - 1:
            self.unused_from = self.gaps.pop()
