"""One rank's slice of a Llama-family checkpoint, packed for the kernels.

Query, key, value, gate and up projections are split by output and the two that follow them by
input, so each block ends in a partial sum that the ranks add up.
"""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from text_generation_proto.launch import StartupError
from text_generation_server.kernels import Runtime
from text_generation_server.models.fused.architecture import Architecture
from text_generation_server.models.fused.sharding import Partition
from text_generation_server.models.weights.checkpoint import Checkpoint, open_checkpoint
from text_generation_server.models.weights.matrices import Join, Matrices
from text_generation_server.models.weights.packed import Packed, interleave, pad_outputs

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

Vector = NDArray[np.float32]
Linear = tuple[Packed, Vector | None]  # weights and bias


@dataclass(frozen=True)
class Layer:
    attention_norm: Vector
    qkv: dict[int, Linear]  # by first output. There are several if their formats differ
    query_norm: Vector | None
    key_norm: Vector | None
    attention_out: Linear
    mlp_norm: Vector
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    embedding: Packed
    layers: list[Layer]
    final_norm: Vector
    head: Packed

    @property
    def packed_bytes(self) -> int:
        """Of the matrices that a step multiplies by."""
        linears = [
            part for x in self.layers for part in (*x.qkv.values(), x.attention_out, x.gate_up, x.down)
        ]
        return self.head.panels.nbytes + sum(matrix.panels.nbytes for matrix, _ in linears)


def load_weights(
    folder: Path, model: Architecture, partition: Partition, runtime: Runtime, quantize: str | None
) -> Weights:
    # Of tied tensors, a writer may have kept either.
    checkpoint = open_checkpoint(
        folder, model.shapes, {_EMBEDDING, _HEAD} if model.tied_embeddings else set()
    )
    if not (tables := [name for name in (_EMBEDDING, _HEAD) if name in checkpoint]):
        raise StartupError(f"the checkpoint lacks {_EMBEDDING}")
    matrices = Matrices(checkpoint, runtime, quantize)
    queries = range(partition.query_heads.start * model.head_dim, partition.query_heads.stop * model.head_dim)
    keys = range(partition.kv_heads.start * model.head_dim, partition.kv_heads.stop * model.head_dim)

    def optional(name: str) -> Vector | None:
        return checkpoint.vector(name) if name in checkpoint else None

    def linear(parts: dict[str, range], join: Join = np.concatenate) -> Linear:
        weights = matrices.pack({f"{name}.weight": rows for name, rows in parts.items()}, join)
        biases = [
            checkpoint.vector(f"{n}.bias", rows) for n, rows in parts.items() if f"{n}.bias" in checkpoint
        ]
        return weights, pad_outputs(join(biases)) if biases else None

    def qkv(prefix: str) -> dict[int, Linear]:
        parts = {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys}
        linears, first = {}, 0
        for _, names in groupby(parts, lambda name: matrices.sort_of(f"{name}.weight")):
            alike = {name: parts[name] for name in names}
            linears[first] = linear(alike)
            first += sum(map(len, alike.values()))
        return linears

    def gate_up(prefix: str) -> Linear:
        parts = dict.fromkeys((f"{prefix}.gate_proj", f"{prefix}.up_proj"), partition.intermediate)
        return linear(parts, lambda halves: interleave(runtime, *halves))

    def partial_sum(name: str, columns: range) -> Linear:
        # It is added once, not on each rank.
        bias = optional(f"{name}.bias") if partition.query_heads.start == 0 else None
        weights = matrices.pack({f"{name}.weight": None}, columns=columns)
        return weights, None if bias is None else pad_outputs(bias)

    def layer(prefix: str) -> Layer:
        if isinstance(checkpoint, Checkpoint):
            sources = (f"{prefix}.mlp.{a}_proj.{b}" for a in ("gate", "up") for b in ("weight", "bias"))
            checkpoint.sort_inputs(f"{prefix}.mlp.down_proj.weight", sources)
        return Layer(
            attention_norm=checkpoint.vector(f"{prefix}.input_layernorm.weight"),
            qkv=qkv(f"{prefix}.self_attn"),
            query_norm=optional(f"{prefix}.self_attn.q_norm.weight"),
            key_norm=optional(f"{prefix}.self_attn.k_norm.weight"),
            attention_out=partial_sum(f"{prefix}.self_attn.o_proj", queries),
            mlp_norm=checkpoint.vector(f"{prefix}.post_attention_layernorm.weight"),
            gate_up=gate_up(f"{prefix}.mlp"),
            down=partial_sum(f"{prefix}.mlp.down_proj", partition.intermediate),
        )

    def table(name: str) -> Packed:
        return matrices.pack({name: partition.vocabulary}, is_vocabulary=True)

    embedding = table(tables[0])
    # As in transformers, a head that was saved with other values counts, whatever the config says.
    tied = len(tables) == 1 or matrices.are_equal(_HEAD, _EMBEDDING, partition.vocabulary)
    head = embedding if tied else table(_HEAD)  # before the layers, while there is room for a copy of it
    return Weights(
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(model.layers)],
        final_norm=checkpoint.vector("model.norm.weight"),
        head=head,
    )
