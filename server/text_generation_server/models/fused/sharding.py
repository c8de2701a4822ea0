"""Which heads, MLP columns and vocabulary rows each rank holds."""

from typing import NamedTuple

from text_generation_proto.launch import StartupError
from text_generation_server.models.weights.packed import padded


class HeadShare(NamedTuple):
    queries: range
    keys: range  # overlaps a neighbour's where one KV head's queries are split between ranks
    group_sizes: tuple[int, ...]  # for each of those KV heads, how many of its query heads are here


class Shard(NamedTuple):
    rank: int
    ranks: int

    def split(self, total: int) -> range:
        return range(total * self.rank // self.ranks, total * (self.rank + 1) // self.ranks)

    def columns(self, total: int) -> range:
        """Splits between the kernels' groups of columns, so that only the last rank pads its share.

        A very narrow layer leaves the first ranks with nothing.
        """
        unit = padded(1)
        groups = self.split(padded(total) // unit)
        return range(groups.start * unit, min(groups.stop * unit, total))

    def heads(self, queries: int, keys: int) -> HeadShare:
        if self.ranks > queries:
            raise StartupError(
                f"cannot split this model over {self.ranks} shards: it has {queries} attention heads; "
                f"use --num-shard {queries} or fewer"
            )
        own = self.split(queries)
        owners = [head // (queries // keys) for head in own]
        kv_heads = range(owners[0], owners[-1] + 1)
        return HeadShare(own, kv_heads, tuple(map(owners.count, kv_heads)))


def rows_of(heads: range, size: int, first: int = 0) -> range:
    """Of a matrix whose heads begin at the row `first`."""
    return range(first + heads.start * size, first + heads.stop * size)
