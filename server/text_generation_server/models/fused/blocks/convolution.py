"""The short causal convolution: as a part of other blocks, and as LFM2's block of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from text_generation_server.kernels import convolution_words
from text_generation_server.models.fused.architecture import Record
from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Loader, Shapes, linear_shapes


@dataclass(frozen=True)
class Convolution:
    name: str
    channels: int
    taps: int
    bias: bool = False

    def shapes(self) -> Shapes:
        shapes: Shapes = {f"{self.name}.weight": (self.channels, 1, self.taps)}
        return shapes | ({f"{self.name}.bias": (self.channels,)} if self.bias else {})

    def load(
        self, loader: Loader, shares: Sequence[range], gated: bool = False
    ) -> Callable[[Graph, Buffer, Buffer], None]:
        """For these channels. See `Convolution` in csrc/ops.h; any gates follow the two factors."""
        own = np.array([channel for share in shares for channel in share], np.intp)
        weights = loader.checkpoint.vector(f"{self.name}.weight").reshape(-1, self.taps)[own].T.copy()
        bias = loader.checkpoint.vector(f"{self.name}.bias")[own] if self.bias else None
        most_drafted = loader.cache.most_drafted
        loader.cache.add_state(self.name, 4 * convolution_words(len(own), self.taps, gated, most_drafted))

        def record(graph: Graph, inputs: Buffer, output: Buffer) -> None:
            slots, gates = graph.cache.layer(self.name), inputs[:, 2 * len(own) :] if gated else None
            graph.program.convolution(
                inputs, slots, output, most_drafted=most_drafted, weights=weights, bias=bias, gates=gates
            )
            graph.wrote_cache(output)

        return record


@dataclass(frozen=True)
class GatedConvolution:
    """C * convolution(B * x), of three projections. Ranks share out its channels."""

    name: str
    hidden_size: int
    taps: int
    bias: bool

    def shapes(self) -> Shapes:
        size = self.hidden_size
        return (
            linear_shapes(f"{self.name}.in_proj", 3 * size, size, self.bias)
            | self._convolution.shapes()
            | linear_shapes(f"{self.name}.out_proj", size, size, self.bias)
        )

    def load(self, loader: Loader) -> Record:
        size, own = self.hidden_size, loader.shard.columns(self.hidden_size)
        b, c, x = (
            (f"{self.name}.in_proj", range(i * size, (i + 1) * size)[own.start : own.stop]) for i in range(3)
        )
        projections = loader.side_by_side([b, x, c])
        convolve = self._convolution.load(loader, [own], gated=True)
        out = loader.partial_sum(f"{self.name}.out_proj", own)

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            convolved = graph.activations("convolved", len(own) or 1)
            convolve(graph, graph.side_by_side(inputs, projections, 3 * len(own)), convolved)
            return graph.project_out(convolved, out)

        return record

    @property
    def _convolution(self) -> Convolution:
        return Convolution(f"{self.name}.conv", self.hidden_size, self.taps, self.bias)
