"""Attention whose past is a matrix for each value head. Ranks share out those heads."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from text_generation_server.kernels import scan_words
from text_generation_server.models.fused.architecture import Record
from text_generation_server.models.fused.blocks.convolution import Convolution
from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Loader, Norm, Part, Shapes, linear_shapes
from text_generation_server.models.fused.sharding import HeadShare, rows_of


@dataclass(frozen=True)
class _LinearAttention:
    name: str
    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: Convolution  # of queries, keys and values
    norm: Norm

    def _shapes(self, bias: bool = False) -> Shapes:
        shapes: Shapes = {f"{self.name}.{each}": (self.value_heads,) for each in ("A_log", "dt_bias")}
        out = linear_shapes(
            f"{self.name}.out_proj", self.hidden_size, self.value_heads * self.value_dim, bias
        )
        return shapes | out | self.convolution.shapes() | self.norm.shapes()

    def _load_scan(self, loader: Loader, heads: HeadShare, channels: list[range]) -> Callable[..., Buffer]:
        """What it returns takes projections that begin with those channels: queries, keys and values."""
        convolve = self.convolution.load(loader, channels)
        sizes: dict[str, Any] = {
            "group_sizes": heads.group_sizes,
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "most_drafted": loader.cache.most_drafted,
        }
        loader.cache.add_state(self.name, 4 * scan_words(*sizes.values()))
        rates = -np.exp(loader.checkpoint.vector(f"{self.name}.A_log", heads.queries))
        step_bias = loader.checkpoint.vector(f"{self.name}.dt_bias", heads.queries)

        def record(graph: Graph, projected: Buffer, **options: Any) -> Buffer:
            mixed = graph.floats("mixed", sum(map(len, channels)) + 3 * len(heads.queries))
            convolve(graph, projected, mixed)
            slots, output = graph.cache.layer(self.name), graph.floats("scanned", len(channels[2]))
            graph.program.scan(mixed, slots, output, rates=rates, step_bias=step_bias, **sizes, **options)
            return output

        return record


@dataclass(frozen=True)
class DeltaNet(_LinearAttention):
    """The gated delta-net."""

    interleaved: bool = False  # whether the projections' outputs lie by key head, as in Qwen3-Next

    def shapes(self) -> Shapes:
        shapes, parts = self._shapes(), self._parts(range(self.key_heads), range(self.value_heads))
        for name, rows in sorted((part for kind in parts for part in kind), key=lambda part: part[1].stop):
            shapes |= linear_shapes(name, rows.stop, self.hidden_size)  # the last counts
        return shapes

    def load(self, loader: Loader) -> Record:
        heads = loader.shard.heads(self.value_heads, self.key_heads)
        parts, values = self._parts(heads.keys, heads.queries), rows_of(heads.queries, self.value_dim)
        # They are tiny, and an error in a decay grows with each token that it spans.
        loader.matrices.leave_unquantized(f"{name}.weight" for kind in parts[4:] for name, _ in kind)
        projections = loader.side_by_side([part for kind in parts for part in kind])
        *_, gates, betas, steps, width = accumulate(sum(len(rows) for _, rows in kind) for kind in parts)
        scan = self._load_scan(loader, heads, self._channels(heads.keys, heads.queries))
        norm, out = loader.norm(self.norm), loader.partial_sum(f"{self.name}.out_proj", values)

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            projected = graph.side_by_side(inputs, projections, width)
            scanned = scan(graph, projected, steps=projected[:, steps:], betas=projected[:, betas:])
            gated = graph.activations("attended", len(values))
            graph.program.gated_norm(
                scanned, projected[:, gates:], len(heads.queries), norm.weight, norm.epsilon, gated
            )
            graph.wrote_cache(gated)
            return graph.project_out(gated, out)

        return record

    def _channels(self, keys: range, values: range) -> list[range]:
        size = self.key_heads * self.key_dim
        return [
            *(rows_of(keys, self.key_dim, first) for first in (0, size)),
            rows_of(values, self.value_dim, 2 * size),
        ]

    def _parts(self, keys: range, values: range) -> list[list[Part]]:
        """Of these heads' queries, keys, values, gates, betas and steps."""
        prefix = f"{self.name}.in_proj_"
        if not self.interleaved:
            rows = [*self._channels(keys, values), rows_of(values, self.value_dim), values, values]
            return [
                [(prefix + name, own)] for name, own in zip(["qkv"] * 3 + ["z", "b", "a"], rows, strict=True)
            ]
        group = self.value_heads // self.key_heads
        key, value, number = (keys, 1, self.key_dim), (values, group, self.value_dim), (values, group, 1)
        wide = _by_key_head(prefix + "qkvz", [key, key, value, value])
        return wide + _by_key_head(prefix + "ba", [number, number])


@dataclass(frozen=True)
class Mamba2(_LinearAttention):
    """Its C, B and x are queries, keys and values. Its norm spans all heads, and so all ranks."""

    bias: bool = False

    def shapes(self) -> Shapes:
        outputs = self.norm.width + self.convolution.channels + self.value_heads
        projection = linear_shapes(f"{self.name}.in_proj", outputs, self.hidden_size, self.bias)
        return self._shapes(self.bias) | projection | {f"{self.name}.D": (self.value_heads,)}

    def load(self, loader: Loader) -> Record:
        heads, size = loader.shard.heads(self.value_heads, self.key_heads), self.norm.width
        values = rows_of(heads.queries, self.value_dim)
        keys, queries = (
            rows_of(heads.keys, self.key_dim, size + i * self.key_heads * self.key_dim) for i in (0, 1)
        )
        # The outputs are the gates, the convolution's channels, and the steps.
        rows = [rows_of(channels, 1, size) for channels in (queries, keys, values)]
        rows += [values, rows_of(heads.queries, 1, size + self.convolution.channels)]
        projections = loader.side_by_side([(f"{self.name}.in_proj", each) for each in rows])
        *_, gates, steps, width = accumulate(map(len, rows))
        scan = self._load_scan(loader, heads, [queries, keys, values])
        skips = loader.checkpoint.vector(f"{self.name}.D", heads.queries)
        weight = loader.norm(self.norm).weight[values.start : values.stop].copy()
        out = loader.partial_sum(f"{self.name}.out_proj", values)

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            projected = graph.side_by_side(inputs, projections, width)
            scanned = scan(
                graph, projected, steps=projected[:, steps:], skips=skips, gates=projected[:, gates:]
            )
            graph.wrote_cache(scanned)
            squares, normed = graph.shared("squares", 1), graph.activations("attended", len(values))
            graph.program.sum_squares(scanned[:, : len(values)], squares[graph.group.rank])
            graph.barrier()
            graph.program.norm_share(scanned, list(squares), weight, size, self.norm.epsilon)
            graph.program.add_norm(
                scanned, [], len(values), output=normed
            )  # which only makes activations of it
            return graph.project_out(normed, out)

        return record


def _by_key_head(name: str, kinds: list[tuple[range, int, int]]) -> list[list[Part]]:
    """Each kind of output comes with the heads that are wanted, how many a key head has, and their size."""
    *firsts, period = accumulate((count * size for _, count, size in kinds), initial=0)
    return [
        [
            (name, rows_of(range(1), size, head // count * period + first + head % count * size))
            for head in heads
        ]
        for (heads, count, size), first in zip(kinds, firsts, strict=True)
    ]
