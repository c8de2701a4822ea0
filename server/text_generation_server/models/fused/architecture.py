"""The description of a model that the fused decoder runs: an embedding, residual sublayers and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Loader, Norm, Shapes
from text_generation_server.models.lora.matching import Layers, LayerShape

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

# Adds a block's kernels to the graph. It takes activations, and returns float32 that add up to the output.
Record = Callable[[Graph, Buffer], list[Buffer]]


class Block(Protocol):
    def shapes(self) -> Shapes:
        """Of its tensors, by their names in a checkpoint."""

    def load(self, loader: Loader) -> Record:
        """Reads this rank's share of them, and says what it keeps in the cache."""


@dataclass(frozen=True)
class Sublayer:
    """x = (x + scale * post_norm(block(norm(x)))) * scalar"""

    norm: Norm | None
    block: Block
    post_norm: Norm | None = None
    scale: float = 1.0
    scalar: str | None = None  # a tensor of one number

    def shapes(self) -> Shapes:
        shapes = self.block.shapes() | ({self.scalar: (1,)} if self.scalar else {})
        for norm in (self.norm, self.post_norm):
            shapes |= norm.shapes() if norm else {}
        return shapes


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    max_positions: int
    tied_embeddings: bool
    sublayers: tuple[Sublayer, ...]
    final_norm: Norm
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0

    @property
    def shapes(self) -> Shapes:
        """Of every tensor."""
        shapes: Shapes = {f"{name}.weight": (self.vocab_size, self.hidden_size) for name in (EMBEDDING, HEAD)}
        for sublayer in self.sublayers:
            shapes |= sublayer.shapes()
        return shapes | self.final_norm.shapes()

    @property
    def optional(self) -> set[str]:
        """Of tied tensors, a writer may have kept either."""
        return {f"{EMBEDDING}.weight", f"{HEAD}.weight"} if self.tied_embeddings else set()

    @property
    def layers(self) -> Layers:
        """Those that an adapter may target."""
        layers = {}
        for key, shape in self.shapes.items():
            if len(shape) == 2 and (name := key.removesuffix(".weight")) != key:
                is_table = name.startswith(EMBEDDING)
                inputs, outputs = shape if is_table else shape[::-1]
                layers[name] = LayerShape(inputs, outputs, is_table, name == HEAD)
        return layers
