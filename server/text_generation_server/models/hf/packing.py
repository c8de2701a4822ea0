"""Packs the matrices that `StoredWeights` has left unread, and puts the kernels in their layers' place."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from text_generation_server.kernels import Runtime
from text_generation_server.models.decoder import BLOCK_TOKENS, Span
from text_generation_server.models.hf.native import native_product
from text_generation_server.models.hf.stored import StoredWeight, StoredWeights
from text_generation_server.models.weights.matrices import Matrices
from text_generation_server.models.weights.onednn import Product, pack_experts, stand_in
from text_generation_server.models.weights.packed import Packed, padded


class PackedLayers:
    def __init__(self, model: Any, stored: StoredWeights, runtime: Runtime, quantize: str | None) -> None:
        """The model must hold this rank's slices as plain tensors."""
        self._runtime, self._matrices = runtime, Matrices(stored.checkpoint, runtime, quantize)
        self._packed: dict[tuple[str, range, range], Packed] = {}  # so that tied weights stay one
        sources = {id(model.get_parameter(name)): weight for name, weight in stored.deferred.items()}
        self._sources: dict[nn.Module, dict[str, StoredWeight]] = {}
        for module in model.modules():
            for name, value in module.named_parameters(recurse=False):
                if id(value) in sources:
                    self._sources.setdefault(module, {})[name] = sources[id(value)]
        head = model.get_output_embeddings()
        # The largest first, while there is room for a copy of them.
        for module in sorted(self._sources, key=lambda each: each is not head):
            self._pack(module, is_vocabulary=module is head or isinstance(module, nn.Embedding))

    @property
    def nbytes(self) -> int:
        return sum(packed.panels.nbytes for packed in self._packed.values())

    def restore(self, used: set[nn.Module]) -> None:
        """Reads the weights of these layers after all, as the model uses them in other ways too."""
        for module in used & self._sources.keys():
            module.weight.data = self._sources[module]["weight"].read()

    def _pack(self, module: Any, is_vocabulary: bool) -> None:
        sources = self._sources[module]
        if "weight" not in sources:
            pack_experts(module, lambda name, biases: self._products(sources[name], biases, False))
            return
        module.weight.data = stand_in(module.weight.shape, module.weight.dtype)
        if not isinstance(module, nn.Embedding):
            (module.forward,) = self._products(sources["weight"], [module.bias], is_vocabulary)
            return
        ((piece,),) = sources["weight"].pieces()
        if piece[2].start:  # the kernel looks up only rows that begin with a block
            self.restore({module})
            return
        # Between the model's own class, which may scale what is looked up, and torch's.
        bases = (_Table,) if type(module) is nn.Embedding else (type(module), _Table)
        module.__class__ = type(type(module).__name__, bases, {})
        vars(module).update(runtime=self._runtime, table=self._matrix(piece, is_vocabulary))

    def _products(self, weight: StoredWeight, biases: Any, is_vocabulary: bool) -> list[Product]:
        products: list[Product] = []
        for pieces, bias in zip(weight.pieces(), biases, strict=True):
            heights = [len(rows) for _, rows, _ in pieces]
            offsets = [None] * len(pieces) if bias is None else bias.split(heights)
            parts = [
                native_product(self._runtime, self._matrix(piece, is_vocabulary), height, offset)
                for piece, height, offset in zip(pieces, heights, offsets, strict=True)
            ]
            products.append(parts[0] if len(parts) == 1 else partial(_side_by_side, parts))
        return products

    def _matrix(self, piece: tuple[str, range, range], is_vocabulary: bool) -> Packed:
        if piece not in self._packed:
            name, rows, columns = piece
            self._packed[piece] = self._matrices.pack(
                [(name, rows)], columns=columns, is_vocabulary=is_vocabulary
            )
        return self._packed[piece]


class _Table(nn.Embedding):
    runtime: Runtime
    table: Packed

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        tokens, (height, width) = input.flatten().tolist(), self.weight.shape
        found = np.empty((len(tokens), padded(width)), np.float32)
        program = self.runtime.program()
        program.embed(self.table, 0, height, width, found)
        program.run([Span(0, tokens, [0] * -(-len(tokens) // BLOCK_TOKENS))], [])
        return torch.from_numpy(found[:, :width]).reshape(*input.shape, width).to(self.weight.dtype)


def _side_by_side(parts: list[Product], inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([part(inputs) for part in parts], -1)
