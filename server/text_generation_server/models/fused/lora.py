"""This rank's slices of the LoRA adapters, packed for the kernels."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from text_generation_server.kernels import Runtime
from text_generation_server.kernels.memory import Arena, round_up
from text_generation_server.models.decoder import Span
from text_generation_server.models.lora.adapter import Adapter, Lora
from text_generation_server.models.lora.matching import refusal
from text_generation_server.models.lora.settings import MERGE
from text_generation_server.models.weights.matrices import Join
from text_generation_server.models.weights.packed import pad_outputs
from text_generation_server.models.weights.quantized import Index, as_index

_STRIP = 16  # of ranks; kernels/csrc has the same number


class PackedLora(NamedTuple):
    """In the layout that `Lora` in csrc/ops.h describes."""

    a: NDArray[np.uint32]
    scales: NDArray[np.float32]
    b: NDArray[np.uint32]
    halves: NDArray[np.int32]


class Loras:
    def __init__(self, adapters: Sequence[Adapter], runtime: Runtime) -> None:
        self._adapters, self._lanes, self._arena = adapters, runtime.lanes, Arena()

    def pack(
        self, parts: Sequence[tuple[str, Index | None]], join: Join, inputs: Index | None = None
    ) -> list[PackedLora | None]:
        """What each adapter has for the matrix that joins these outputs of these layers."""
        return [self._pack(adapter.loras, parts, join, inputs) for adapter in self._adapters]

    def check_applied(self, layers: Iterable[str]) -> None:
        """A block may multiply by a matrix in a kernel of its own, which knows of no adapters."""
        for adapter in self._adapters:
            if left := adapter.loras.keys() - layers:
                why = f"the fused backend can't adapt {min(left)}; try --backend transformers, or {MERGE}"
                raise refusal(adapter.name, why)

    def _pack(
        self,
        loras: dict[str, Lora],
        parts: Sequence[tuple[str, Index | None]],
        join: Join,
        inputs: Index | None,
    ) -> PackedLora | None:
        """The layers' ranks go end to end, and each output has zeros for those of the other layers."""
        own = {name: loras[name] for name, _ in parts if name in loras}
        if not own:
            return None
        owners = np.repeat(list(own), [len(lora.a) for lora in own.values()])
        ranks = round_up(len(owners), _STRIP)
        a = np.concatenate([_bits(lora.a, np.s_[:, _index(inputs)]) for lora in own.values()])
        a = np.pad(a, ((0, ranks - len(a)), (0, a.shape[1] % 2)))
        strips = np.ascontiguousarray(a).view(np.uint32).reshape(ranks // _STRIP, _STRIP, a.shape[1] // 2)
        scales = np.pad([own[name].scale for name in owners], (0, ranks - len(owners))).astype(np.float32)

        blocks = []
        for name, rows in parts:
            blocks.append(block := np.zeros((len(own[name].b if rows is None else rows), ranks), np.uint16))
            if name in own:
                block[:, np.flatnonzero(owners == name)] = _bits(own[name].b, _index(rows))
        b = np.ascontiguousarray(pad_outputs(join(blocks))).view(np.uint32)
        return PackedLora(self._kept(strips.transpose(0, 2, 1)), self._kept(scales), *self._in_halves(b))

    def _in_halves(self, b: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
        """From [outputs, pairs of ranks]. Each half leaves out the zeros before and after its own ranks."""
        pairs, lanes = b.shape[1], self._lanes
        halves = b.reshape(-1, 2, 2, lanes, pairs).transpose(0, 2, 4, 1, 3).reshape(-1, pairs, 2 * lanes)
        used = halves.max(2) != 0
        kept = (used.cumsum(1) > 0) & (used[:, ::-1].cumsum(1)[:, ::-1] > 0)
        counts = kept.sum(1)
        table = np.stack([counts.cumsum() - counts, kept.argmax(1), counts], 1).astype(np.int32)
        return self._kept(halves[kept]), self._kept(table)

    def _kept(self, values: NDArray[Any]) -> NDArray[Any]:
        kept = self._arena.zeros(values.shape, values.dtype)
        kept[:] = values
        return kept


class EmbeddingLoras:
    """A token only looks its ranks up, which is too little work for a kernel."""

    def __init__(self, adapters: Sequence[Adapter], layer: str, scale: float) -> None:
        self._loras = {
            number: (lora.a.T.bfloat16().contiguous(), (lora.b.T.float() * lora.scale * scale).contiguous())
            for number, adapter in enumerate(adapters, 1)
            if (lora := adapter.loras.get(layer))
        }

    def write(self, spans: Sequence[Span], output: NDArray[np.float32]) -> list[int]:
        """What the adapters add to the tokens' embeddings. Returns the rows that it wrote."""
        written, first = [], 0
        for span in spans if self._loras else ():
            if span.adapter in self._loras:
                table, b = self._loras[span.adapter]
                # Row by row, so that a sum's order is the same in any step.
                for row, ranks in enumerate(table[list(span.tokens)].float().numpy(), first):
                    output[row, : b.shape[1]] = (ranks[:, None] * b.numpy()).sum(0)
                    written.append(row)
            first += len(span.tokens)
        return written


def _index(part: Index | None) -> Any:
    return slice(None) if part is None else as_index(part)


def _bits(values: torch.Tensor, index: Any) -> NDArray[np.uint16]:
    return values[index].bfloat16().view(torch.uint16).numpy()
