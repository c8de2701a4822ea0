"""A mixture of experts. Every rank has a share of each expert, so that one token keeps all ranks busy.

Both of an expert's matrices are split by output. An expert is only a few quantized blocks wide, and a split
by input would cut through those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from text_generation_server.models.fused.architecture import Record
from text_generation_server.models.fused.blocks.mlp import Mlp
from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Loader, Norm, Shapes, linear_shapes
from text_generation_server.models.weights.packed import activation_type, padded


@dataclass(frozen=True)
class Router:
    """It chooses the experts of the best scores, which are the softmax of its logits or their sigmoids."""

    name: str
    experts: int
    chosen: int
    normalized: bool = True  # whether the scores of the chosen are made to add up to 1
    sigmoid: bool = False
    bias: bool = False  # of the logits
    choice_bias: str | None = None  # a tensor that is added to the scores, but only to choose
    scale: float = 1.0  # of the experts' outputs
    scales: str | None = None  # a tensor of one more for each


@dataclass(frozen=True)
class Experts:
    name: str  # each has the matrices `gate_proj`, `up_proj` and `down_proj` under this and its number
    router: Router
    hidden_size: int
    size: int
    activation: str
    bias: bool = False
    clamp: tuple[float, float] | None = None  # gpt-oss's slope and limit; see `Clamp` in ops.h
    shared: Mlp | None = None  # an expert that every token goes through
    shared_gate: str | None = None  # a linear layer, by whose sigmoid its output is multiplied

    def shapes(self) -> Shapes:
        router = self.router
        shapes = linear_shapes(router.name, router.experts, self.hidden_size, router.bias)
        shapes |= {name: (router.experts,) for name in (router.choice_bias, router.scales) if name}
        shapes |= linear_shapes(self.shared_gate, 1, self.hidden_size) if self.shared_gate else {}
        for expert in (*self.each, *([self.shared] if self.shared else [])):
            shapes |= expert.shapes()
        return shapes

    @property
    def each(self) -> list[Mlp]:
        sizes = self.hidden_size, self.size
        return [
            Mlp(
                f"{name}.gate_proj",
                f"{name}.up_proj",
                f"{name}.down_proj",
                *sizes,
                self.activation,
                self.bias,
            )
            for name in (f"{self.name}.{index}" for index in range(self.router.experts))
        ]

    def load(self, loader: Loader) -> Callable[..., list[Buffer]]:
        """A `Record` that may also be given other inputs for the router."""
        router, hidden = self.router, self.hidden_size
        inner, outer = loader.shard.columns(self.size), loader.shard.columns(hidden)
        one_more = [(self.shared_gate, range(1))] if self.shared_gate else []
        # Rounding to 8 bits would change its choices.
        routing = loader.linear([(router.name, range(router.experts)), *one_more], unquantized=True)
        options = self._load_options(loader)
        # Their weights and biases. They take no adapters.
        gate_ups = [loader.gate_up((each.gate, inner), (each.up, inner))[:2] for each in self.each]
        downs = [loader.linear([(each.down, outer)])[:2] for each in self.each]
        shared = self.shared.load(loader) if self.shared else None

        def record(graph: Graph, inputs: Buffer, router_inputs: Buffer | None = None) -> list[Buffer]:
            program, logits = graph.program, graph.floats("routing", router.experts + len(one_more))
            graph.linear(inputs if router_inputs is None else router_inputs, routing, logits)
            program.route(logits, router.chosen, **options)

            gated = self._slots(
                graph.shared("gated", self._room(self.size))[0], activation_type(graph.runtime)
            )
            own = gated[:, inner.start :]
            program.linear_by_expert(inputs, gate_ups, own, gate=self.activation, clamp=self.clamp)
            shared_parts = [part[:, outer.start :] for part in shared(graph, inputs)] if shared else []
            if not shared:  # or it has waited for the other ranks already
                graph.barrier()

            products = self._slots(graph.floats("products", self._room(len(outer))), np.float32)
            program.linear_by_expert(gated, downs, products)
            output = graph.shared("mixed", padded(hidden))[0]
            shared_gate = logits[:, router.experts :] if self.shared_gate else None
            program.mix(products, len(outer), output[:, outer.start :], shared_parts, shared_gate)
            graph.barrier()
            return [output]

        return record

    def _load_options(self, loader: Loader) -> dict[str, Any]:
        router, vector = self.router, loader.checkpoint.vector
        scales = vector(router.scales) if router.scales else np.ones(router.experts, np.float32)
        return {
            "scales": scales * np.float32(router.scale),
            "normalized": router.normalized,
            "sigmoid": router.sigmoid,
            "bias": vector(router.choice_bias) if router.choice_bias else None,
        }

    def _room(self, width: int) -> int:
        """For a token's choices. Rows that lie a power of two apart would evict each other from the cache."""
        return self.router.chosen * (padded(width) | padded(1))

    def _slots(self, room: Buffer, dtype: type[np.generic]) -> Buffer:
        """With a row for each choice."""
        return room.reshape(len(room) * self.router.chosen, -1).view(dtype)


@dataclass(frozen=True)
class MlpAndExperts:
    """Gemma 4's pair, each with a norm after it. The experts and their router have norms before them too."""

    mlp: Mlp
    experts: Experts
    post_norms: tuple[Norm, Norm]
    experts_norm: Norm
    router_scale: (
        str  # the weights of the router's norm, which are yet to be divided by the root of its width
    )

    def shapes(self) -> Shapes:
        shapes = self.mlp.shapes() | self.experts.shapes() | {self.router_scale: (self.mlp.hidden_size,)}
        for norm in (*self.post_norms, self.experts_norm):
            shapes |= norm.shapes()
        return shapes

    def load(self, loader: Loader) -> Record:
        hidden, mlp, experts = self.mlp.hidden_size, self.mlp.load(loader), self.experts.load(loader)
        after_mlp, after_experts, experts_norm = map(loader.norm, (*self.post_norms, self.experts_norm))
        router_norm = experts_norm._replace(weight=loader.checkpoint.vector(self.router_scale) * hidden**-0.5)

        def record(graph: Graph, inputs: Buffer) -> list[Buffer]:
            add_norm, output = graph.program.add_norm, graph.floats("whole", hidden)
            add_norm(output, mlp(graph, inputs), hidden, fresh=True, post_norm=after_mlp)
            router_inputs = graph.activations("routed", hidden)
            add_norm(graph.residual, [], hidden, norm=experts_norm, output=inputs)
            add_norm(graph.residual, [], hidden, norm=router_norm, output=router_inputs)
            add_norm(output, experts(graph, inputs, router_inputs), hidden, post_norm=after_experts)
            return [output]

        return record
