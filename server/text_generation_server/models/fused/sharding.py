"""Which heads, MLP columns and vocabulary rows each rank holds."""

from dataclasses import dataclass

from text_generation_proto.launch import StartupError
from text_generation_server.models.fused.architecture import Architecture
from text_generation_server.models.weights.packed import padded


@dataclass(frozen=True)
class Partition:
    query_heads: range
    kv_heads: range  # overlaps a neighbour's where one KV head's queries are split between ranks
    group_sizes: tuple[int, ...]  # for each of those KV heads, how many of its query heads are here
    intermediate: range
    vocabulary: range


def partition_of(model: Architecture, rank: int, ranks: int) -> Partition:
    if ranks > model.query_heads:
        raise StartupError(
            f"cannot split this model over {ranks} shards: it has {model.query_heads} attention heads; "
            f"use --num-shard {model.query_heads} or fewer"
        )
    queries = _split(model.query_heads, rank, ranks)
    owners = [head // (model.query_heads // model.kv_heads) for head in queries]
    kv_heads = range(owners[0], owners[-1] + 1)
    return Partition(
        query_heads=queries,
        kv_heads=kv_heads,
        group_sizes=tuple(owners.count(head) for head in kv_heads),
        intermediate=_split_columns(model.intermediate_size, rank, ranks),
        vocabulary=_split_columns(model.vocab_size, rank, ranks),
    )


def _split(total: int, rank: int, ranks: int) -> range:
    return range(total * rank // ranks, total * (rank + 1) // ranks)


def _split_columns(total: int, rank: int, ranks: int) -> range:
    """Splits between the kernels' groups of columns, so that only the last rank pads its share.

    A very narrow layer leaves the first ranks with nothing.
    """
    unit = padded(1)
    groups = _split(padded(total) // unit, rank, ranks)
    return range(groups.start * unit, min(groups.stop * unit, total))
