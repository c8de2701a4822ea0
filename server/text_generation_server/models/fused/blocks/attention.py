"""Causal attention over the paged cache. Ranks share out its query heads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from text_generation_server.kernels import head_words
from text_generation_server.models.fused.architecture import Record
from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Loader, Norm, Part, Shapes, linear_shapes
from text_generation_server.models.fused.sharding import HeadShare, rows_of


class Rope(NamedTuple):
    """It turns a head's first dimensions, two for each frequency."""

    frequencies: tuple[float, ...] = ()
    scale: float = 1.0


@dataclass(frozen=True)
class Attention:
    name: str
    hidden_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope
    window: int = 0  # the tokens that a query sees; 0 for all
    # Of queries, keys and values. One matrix may hold all three, and the keys' may give the values too.
    projections: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    out: str = "o_proj"
    bias: bool = False
    out_bias: bool = False
    norms: tuple[Norm, Norm] | None = None  # of queries and keys, for each head
    norms_span_heads: bool = False  # or for all heads together
    value_norm: bool = False  # it has no weights
    clip: float = 0.0  # of queries, keys and values
    softcap: float = 0.0
    sinks: bool = False
    gated: bool = False  # each query head is followed by a gate for its output
    # Queries grow by 1 + beta * log(1 + position // period).
    growth: tuple[float, int] = (0.0, 1)
    keys_from: str | None = None  # an earlier block whose keys and values it uses

    def shapes(self) -> Shapes:
        shapes = linear_shapes(
            f"{self.name}.{self.out}", self.hidden_size, self.query_heads * self.head_dim, self.out_bias
        )
        whole = self._parts(HeadShare(range(self.query_heads), range(self.kv_heads), ()))
        for name, _ in whole:
            outputs = max(rows.stop for other, rows in whole if other == name)
            shapes |= linear_shapes(name, outputs, self.hidden_size, self.bias)
        for norm in self._norms:
            shapes |= norm.shapes()
        return shapes | ({f"{self.name}.sinks": (self.query_heads,)} if self.sinks else {})

    def load(self, loader: Loader) -> Record:
        heads = loader.shard.heads(self.query_heads, self.kv_heads)
        parts, queries = self._parts(heads), rows_of(heads.queries, self.head_dim)
        width = sum(len(rows) for _, rows in parts)
        projections = loader.side_by_side(parts)
        out = loader.partial_sum(f"{self.name}.{self.out}", queries)
        options = self._options(loader, heads)
        normalize = self._load_spanning_norms(loader, heads) if self.norms_span_heads else None
        if not self.keys_from:
            words = len(heads.keys) * head_words(self.head_dim, loader.cache.int8)
            loader.cache.add_keys(self.name, 4 * words, self.window)

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            qkv = graph.side_by_side(inputs, projections, width)
            if normalize:
                normalize(graph, qkv)
            turned = 2 * len(self.rope.frequencies)
            angles = graph.lasting(self.rope, turned or 1, lambda out: graph.program.angles(*self.rope, out))
            attended = graph.activations("attended", len(queries))
            graph.program.attention(
                qkv,
                angles[:, :turned],
                graph.cache.layer(self.keys_from or self.name),
                attended,
                gate=qkv[:, width - len(queries) :] if self.gated else None,
                **options,
            )
            if not self.keys_from:
                graph.wrote_cache(attended)
            return graph.project_out(attended, out)

        return record

    @property
    def _norms(self) -> tuple[Norm, ...]:
        return self.norms[: 1 if self.keys_from else 2] if self.norms else ()

    def _parts(self, heads: HeadShare) -> list[Part]:
        """In the order that the kernel wants: queries, keys, values and gates."""
        (query, key, value), size = (f"{self.name}.{each}" for each in self.projections), self.head_dim
        queries, gates = [(query, rows_of(heads.queries, size))], []
        if self.gated:
            queries, gates = (
                [(query, rows_of(range(1), size, (2 * head + half) * size)) for head in heads.queries]
                for half in (0, 1)
            )
        if self.keys_from:
            return queries + gates
        first_key = self.query_heads * size if key == query else 0
        first_value = first_key + self.kv_heads * size if value == query else 0
        keys, values = rows_of(heads.keys, size, first_key), rows_of(heads.keys, size, first_value)
        return [*queries, (key, keys), (value, values), *gates]

    def _options(self, loader: Loader, heads: HeadShare) -> dict[str, Any]:
        options: dict[str, Any] = {
            name: getattr(self, name)
            for name in ("head_dim", "scale", "window", "value_norm", "clip", "softcap", "growth")
        }
        options |= {"group_sizes": heads.group_sizes, "int8_cache": loader.cache.int8}
        if not self.norms_span_heads:
            for name, norm in zip(("query_norm", "key_norm"), self._norms, strict=False):
                options |= {name: loader.norm(norm).weight, "epsilon": norm.epsilon}
        if self.sinks:
            options["sinks"] = loader.checkpoint.vector(f"{self.name}.sinks", heads.queries)
        return options | {"stores": not self.keys_from}

    def _load_spanning_norms(self, loader: Loader, heads: HeadShare) -> Callable[[Graph, Buffer], None]:
        """The ranks add up their squares. A KV head that two of them hold counts on the first."""
        shares = rows_of(heads.queries, self.head_dim), rows_of(heads.keys, self.head_dim)
        weights = [
            loader.norm(norm).weight[rows.start : rows.stop].copy()
            for norm, rows in zip(self._norms, shares, strict=True)
        ]
        borrowed = self.head_dim if heads.queries.start % (self.query_heads // self.kv_heads) else 0

        def record(graph: Graph, qkv: Buffer) -> None:
            queries, keys = qkv[:, : len(shares[0])], qkv[:, len(shares[0]) :][:, : len(shares[1])]
            squares = graph.shared("squares", 2)
            for index, counted in enumerate((queries, keys[:, borrowed:])):
                graph.program.sum_squares(counted, squares[graph.group.rank, :, index:])
            graph.barrier()
            for index, (values, norm) in enumerate(zip((queries, keys), self._norms, strict=True)):
                sums = list(squares[:, :, index:])
                graph.program.norm_share(values, sums, weights[index], norm.width, norm.epsilon)

        return record
