"""Records a forward pass. Each call adds kernels to the program, which every step then replays."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import Runtime
from text_generation_server.kernels.memory import Arena
from text_generation_server.models.fused.loader import Linear
from text_generation_server.models.kv_cache import HostCache
from text_generation_server.models.weights.packed import activation_type, padded

Buffer = NDArray[Any]  # with a row for each token of a step


class Graph:
    def __init__(self, runtime: Runtime, group: RankGroup, cache: HostCache, rows: int, hidden: int) -> None:
        self.runtime, self.group, self.cache, self.rows = runtime, group, cache, rows
        self.program = runtime.program()
        self.adapted: set[str] = set()  # the layers to which adapters are applied
        self._arena = Arena()
        self._buffers: dict[tuple[Hashable, int, object], Buffer] = {}
        self._lasting: dict[Hashable, Buffer] = {}
        self._unwritten = len(cache.layout.names)
        self.residual = self.floats("residual", hidden)
        # Each rank writes its partial sums where all can read them. The two sets take turns, so a rank
        # that runs ahead never overwrites what a slower one is still adding up.
        self._sums = list(group.shared_zeros((2, group.size, rows, padded(hidden)), np.float32))
        self._counters = group.shared_zeros((group.size, 16), np.uint64)  # two cache lines apart

    def floats(self, name: Hashable, width: int) -> Buffer:
        """Blocks that ask for the same name and width share the buffer."""
        return self._buffer(name, width, np.float32)

    def activations(self, name: Hashable, width: int) -> Buffer:
        """For the input of a linear layer."""
        return self._buffer(name, width, activation_type(self.runtime))

    def lasting(self, name: Hashable, width: int, fill: Callable[[Buffer], None]) -> Buffer:
        """Floats that the first block to ask records the kernels for, and that later ones read too."""
        if name not in self._lasting:
            self._lasting[name] = self.floats(name, width)
            fill(self._lasting[name])
        return self._lasting[name]

    def linear(self, inputs: Buffer, linear: Linear, output: Buffer, **options: Any) -> None:
        self.program.linear(inputs, linear.weights, linear.bias, output, loras=linear.loras, **options)
        self.adapted.update(linear.layers)

    def side_by_side(self, inputs: Buffer, linears: Mapping[int, Linear], width: int) -> Buffer:
        output = self.floats("projected", width + padded(1))
        for first, linear in linears.items():  # in order, as each pads its outputs into the next one's
            self.linear(inputs, linear, output[:, first:])
        return output

    def wrote_cache(self, output: Buffer) -> None:
        """A block has stored all that later steps need. After the last, only the wanted tokens go on."""
        self._unwritten -= 1
        if not self._unwritten:
            self.program.keep_wanted([self.residual, output, *self._lasting.values()])

    @property
    def partial_sum(self) -> Buffer:
        """Where this rank writes its part of the next `all_reduce`."""
        own: Buffer = self._sums[0][self.group.rank]
        return own

    def all_reduce(self) -> list[Buffer]:
        """Every rank's part, which must be added up before the next call but one."""
        self.barrier()
        self._sums.reverse()
        return list(self._sums[1])

    def project_out(self, inputs: Buffer, linear: Linear) -> list[Buffer]:
        self.linear(inputs, linear, self.partial_sum)
        return self.all_reduce()

    def barrier(self) -> None:
        if self.group.size > 1:
            self.program.barrier(self._counters, self.group.rank)

    def shared(self, name: Hashable, width: int) -> Buffer:
        """[ranks, rows, width] of floats that all ranks see."""
        if (key := (name, width, "shared")) not in self._buffers:
            self._buffers[key] = self.group.shared_zeros((self.group.size, self.rows, width), np.float32)
        return self._buffers[key]

    def _buffer(self, name: Hashable, width: int, dtype: type[np.generic]) -> Buffer:
        if (key := (name, width, dtype)) not in self._buffers:
            self._buffers[key] = self._arena.zeros((self.rows, padded(width)), dtype)
        return self._buffers[key]
