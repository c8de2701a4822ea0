"""Reads one rank's slices of a checkpoint, packed for the kernels.

A block's first projections are split by output and its last by input, so it ends in a partial sum.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from text_generation_server.kernels import Runtime
from text_generation_server.models.fused.lora import Loras, PackedLora
from text_generation_server.models.fused.sharding import Shard
from text_generation_server.models.kv_cache import CacheLayout
from text_generation_server.models.lora.adapter import Adapter
from text_generation_server.models.weights.checkpoint import Checkpoint
from text_generation_server.models.weights.gguf_checkpoint import GgufCheckpoint
from text_generation_server.models.weights.matrices import Join, Matrices
from text_generation_server.models.weights.packed import Packed, interleave, pad_outputs
from text_generation_server.models.weights.quantized import Index

Shapes = dict[str, tuple[int, ...]]
Vector = NDArray[np.float32]
Part = tuple[str, range]  # a linear layer's name, and some of its outputs


@dataclass(frozen=True)
class Norm:
    """By the root mean square."""

    name: str | None  # None if it has no weights
    width: int
    epsilon: float
    offset: float = 0.0  # added to the stored weights
    centered: bool = False  # whether the mean is taken off first

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.width,)} if self.name else {}


class LoadedNorm(NamedTuple):
    weight: Vector
    epsilon: float
    centered: bool = False


class Linear(NamedTuple):
    weights: Packed
    bias: Vector | None = None
    loras: Sequence[PackedLora | None] = ()  # by adapter
    layers: Sequence[str] = ()  # those that it is made of


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    return shapes | ({f"{name}.bias": (outputs,)} if bias else {})


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint | GgufCheckpoint,
        runtime: Runtime,
        shard: Shard,
        cache: CacheLayout,
        quantize: str | None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.checkpoint, self.runtime, self.shard, self.cache = checkpoint, runtime, shard, cache
        self.matrices = Matrices(checkpoint, runtime, quantize)
        self.loras = Loras(adapters, runtime)
        self.weight_bytes = 0  # of the matrices that steps multiply by

    def norm(self, norm: Norm) -> LoadedNorm:
        weight = self.checkpoint.vector(f"{norm.name}.weight") if norm.name else np.ones(norm.width)
        return LoadedNorm((weight + norm.offset).astype(np.float32), norm.epsilon, norm.centered)

    def table(self, name: str, rows: range) -> Packed:
        """With a row for each of these tokens."""
        return self.matrices.pack([(f"{name}.weight", rows)], is_vocabulary=True)

    def linear(self, parts: Sequence[Part], join: Join = np.concatenate, unquantized: bool = False) -> Linear:
        pack = self.matrices.pack_unquantized if unquantized else self.matrices.pack
        weights = self._counted(pack([(f"{name}.weight", rows) for name, rows in parts], join))
        biases = [
            self.checkpoint.vector(f"{n}.bias", rows) for n, rows in parts if f"{n}.bias" in self.checkpoint
        ]
        loras = self.loras.pack([(name, self._stored(name, 0, rows)) for name, rows in parts], join)
        return Linear(weights, pad_outputs(join(biases)) if biases else None, loras, [n for n, _ in parts])

    def side_by_side(self, parts: Sequence[Part]) -> dict[int, Linear]:
        """By first output. There are several if the parts' formats differ."""
        linears, first = {}, 0
        for _, alike in groupby(parts, lambda part: self.matrices.sort_of(f"{part[0]}.weight")):
            linears[first] = self.linear(group := list(alike))
            first += sum(len(rows) for _, rows in group)
        return linears

    def gate_up(self, gate: Part, up: Part) -> Linear:
        return self.linear([gate, up], lambda halves: interleave(self.runtime, *halves))

    def partial_sum(self, name: str, inputs: range) -> Linear:
        weights = self._counted(self.matrices.pack([(f"{name}.weight", None)], columns=inputs))
        loras = self.loras.pack([(name, None)], np.concatenate, self._stored(name, 1, inputs))
        if self.shard.rank or f"{name}.bias" not in self.checkpoint:  # it is added once, not on each rank
            return Linear(weights, None, loras, [name])
        return Linear(weights, pad_outputs(self.checkpoint.vector(f"{name}.bias")), loras, [name])

    def undo_act_order(self, name: str, sources: Iterable[str]) -> None:
        """Sorts a layer's inputs by group, and likewise the outputs of the layers that make them."""
        if isinstance(self.checkpoint, Checkpoint):
            tensors = [f"{source}.{kind}" for source in sources for kind in ("weight", "bias")]
            self.checkpoint.sort_inputs(f"{name}.weight", tensors)

    def _stored(self, name: str, axis: int, part: range) -> Index:
        """Where these outputs or inputs of a layer were before `undo_act_order`."""
        if isinstance(self.checkpoint, Checkpoint):
            return self.checkpoint.index(f"{name}.weight", axis, part)
        return part

    def _counted(self, weights: Packed) -> Packed:
        self.weight_bytes += weights.panels.nbytes
        return weights
