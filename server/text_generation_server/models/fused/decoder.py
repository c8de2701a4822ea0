"""The fused CPU decoder for the Llama family."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import Program, Runtime, head_words
from text_generation_server.kernels.memory import Arena
from text_generation_server.models.decoder import Embedded, Span
from text_generation_server.models.fused.architecture import Architecture
from text_generation_server.models.fused.sharding import Partition, partition_of
from text_generation_server.models.fused.weights import Weights, load_weights
from text_generation_server.models.kv_cache import KVCache, count_host_blocks
from text_generation_server.models.weights.packed import activation_type, padded


class FusedDecoder:
    """A `Decoder`. All ranks share its `needed`."""

    needed: NDArray[np.bool_] | None

    def __init__(
        self,
        folder: Path,
        model: Architecture,
        runtime: Runtime,
        group: RankGroup,
        *,
        step_tokens: int,
        cache_tokens: int | None,
        quantize: str | None = None,
        int8_cache: bool = False,
    ) -> None:
        partition = partition_of(model, group.rank, group.size)
        weights = load_weights(folder, model, partition, runtime, quantize)
        layer_bytes = [len(partition.kv_heads) * head_words(model.head_dim, int8_cache) * 4] * model.layers
        self.blocks = count_host_blocks(layer_bytes, group, cache_tokens)
        self.cache = KVCache(self.blocks, layer_bytes, int8_cache)
        self.max_positions = model.max_positions
        logits = group.shared_zeros((step_tokens, padded(model.vocab_size)), np.float32)
        self._logits = torch.from_numpy(logits)[:, : model.vocab_size]
        self.needed = group.shared_zeros((step_tokens, logits.shape[1] // padded(1)), np.bool_)
        if group.rank == 0:
            self.needed[:] = True
        self.weight_bytes = weights.packed_bytes
        self.weight_blocks = self.weight_bytes // self.cache.block_bytes
        # Added to the embeddings. It is zero, except in the rows of an image during a step.
        self._given = Arena().zeros((step_tokens, padded(model.hidden_size)), np.float32)
        self._program = _record(
            model, partition, weights, self.cache, self._given, logits, self.needed, runtime, group
        )

    def forward(
        self, spans: Sequence[Span], wanted: Sequence[int], embedded: Embedded | None = None
    ) -> torch.Tensor:
        if embedded is None:
            self._program.run(spans, wanted)
        else:
            rows = list(embedded.rows)
            self._given[rows, : embedded.values.shape[1]] = embedded.values.numpy()
            self._program.run(_without_tokens(spans, set(rows)), wanted)
            self._given[rows] = 0
        return self._logits[: len(wanted)]

    def discard_from(self, block: int) -> None:
        self.cache.discard_from(block)

    def timings(self) -> list[tuple[str, float]]:
        """The kernels of the last step in order, with the seconds that each took."""
        return self._program.timings()


def _without_tokens(spans: Sequence[Span], rows: set[int]) -> list[Span]:
    """In these rows is a token that no rank has, so that its embedding is zero."""
    row = count()
    return [
        (start, [-1 if next(row) in rows else token for token in tokens], table)
        for start, tokens, table in spans
    ]


def _record(
    model: Architecture,
    partition: Partition,
    weights: Weights,
    cache: KVCache,
    given: NDArray[np.float32],
    logits: NDArray[np.float32],
    needed: NDArray[np.bool_],
    runtime: Runtime,
    group: RankGroup,
) -> Program:
    """The forward pass. Each call adds a kernel to the program, which every step then replays."""
    arena, rows, epsilon = Arena(), len(logits), model.norm_epsilon

    def buffer(width: int, dtype: DTypeLike) -> NDArray[Any]:
        return arena.zeros((rows, padded(width)), dtype)

    residual = buffer(model.hidden_size, np.float32)
    angles = buffer(model.head_dim, np.float32)
    heads = len(partition.query_heads) + 2 * len(partition.kv_heads)
    qkv = buffer(heads * model.head_dim + padded(1), np.float32)
    normed = buffer(model.hidden_size, activation_type(runtime))
    attended = buffer(len(partition.query_heads) * model.head_dim, activation_type(runtime))
    gated = buffer(len(partition.intermediate), activation_type(runtime))
    # Each rank writes its partial sums where all can read them. The two sets take turns, so a rank
    # that runs ahead never overwrites what a slower one is still adding up.
    from_attention, from_mlp = group.shared_zeros(
        (2, group.size, rows, padded(model.hidden_size)), np.float32
    )
    counters = group.shared_zeros((group.size, 16), np.uint64)  # two cache lines apart
    program = runtime.program()

    def wait_for_all() -> None:
        if group.size > 1:
            program.barrier(counters, group.rank)

    def all_reduce_and_norm(
        parts: NDArray[np.float32], weight: NDArray[np.float32], fresh: bool = False
    ) -> None:
        wait_for_all()
        program.add_norm(
            residual, [*parts, given] if fresh else list(parts), weight, epsilon, normed, fresh=fresh
        )

    words = partition.vocabulary
    program.angles(model.rope_frequencies, model.rope_scale, angles)
    program.embed(weights.embedding, words.start, words.stop, model.hidden_size, from_mlp[group.rank])
    for index, layer in enumerate(weights.layers):
        all_reduce_and_norm(from_mlp, layer.attention_norm, fresh=index == 0)
        for first, part in layer.qkv.items():  # in order, as each pads its outputs into the next one's
            program.linear(normed, *part, qkv[:, first:])
        program.attention(
            qkv,
            angles,
            cache.layer(index),
            attended,
            group_sizes=partition.group_sizes,
            head_dim=model.head_dim,
            window=model.windows[index],
            query_norm=layer.query_norm,
            key_norm=layer.key_norm,
            epsilon=epsilon,
            int8_cache=cache.int8,
        )
        if index == model.layers - 1:  # the other tokens have left all they had to in the cache
            program.keep_wanted([residual, attended])
        program.linear(attended, *layer.attention_out, from_attention[group.rank])
        all_reduce_and_norm(from_attention, layer.mlp_norm)
        program.linear(normed, *layer.gate_up, gated, gated=True)
        program.linear(gated, *layer.down, from_mlp[group.rank])
    all_reduce_and_norm(from_mlp, weights.final_norm)
    program.linear(
        normed, weights.head, None, logits[:, words.start :], needed=needed[:, words.start // padded(1) :]
    )
    wait_for_all()
    return program
