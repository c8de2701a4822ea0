"""The fused CPU decoder."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import Runtime
from text_generation_server.models.decoder import Embedded, PerPool, Span
from text_generation_server.models.fused.architecture import EMBEDDING, HEAD, Architecture, Sublayer
from text_generation_server.models.fused.graph import Buffer, Graph
from text_generation_server.models.fused.loader import Linear, LoadedNorm, Loader
from text_generation_server.models.fused.lora import EmbeddingLoras
from text_generation_server.models.fused.sharding import Shard
from text_generation_server.models.kv_cache import CacheLayout, HostCache
from text_generation_server.models.lora.adapter import Adapter
from text_generation_server.models.weights.checkpoint import open_checkpoint
from text_generation_server.models.weights.packed import Packed, padded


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
        most_drafted: int = 0,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        checkpoint = open_checkpoint(folder, model.shapes, model.optional)
        layout = CacheLayout(int8_cache, most_drafted)
        loader = Loader(checkpoint, runtime, Shard(group.rank, group.size), layout, quantize, adapters)
        record = _load(model, loader)
        _check_copies(adapters, loader)
        self.cache = HostCache(layout, group, cache_tokens)
        self.capacity = self.cache.capacity
        self.max_positions = model.max_positions
        self.weight_bytes = loader.weight_bytes

        logits = group.shared_zeros((step_tokens, padded(model.vocab_size)), np.float32)
        self._logits = torch.from_numpy(logits)[:, : model.vocab_size]
        self.needed = group.shared_zeros((step_tokens, logits.shape[1] // padded(1)), np.bool_)
        if group.rank == 0:
            self.needed[:] = True
        graph = Graph(runtime, group, self.cache, step_tokens, model.hidden_size)
        # Added to the embeddings. It is zero, except during a step, in the rows of an image or an adapter.
        self._given = graph.floats("given", model.hidden_size)
        record(graph, self._given, logits, self.needed)
        loader.loras.check_applied(graph.adapted | {EMBEDDING})
        self._embedding_loras = EmbeddingLoras(adapters, EMBEDDING, model.embedding_scale)
        self._program = graph.program

    def forward(
        self, spans: Sequence[Span], wanted: Sequence[int], embedded: Embedded | None = None
    ) -> torch.Tensor:
        rows = self._embedding_loras.write(spans, self._given)
        if embedded is not None:
            self._given[list(embedded.rows), : embedded.values.shape[1]] = embedded.values.numpy()
            spans = _without_tokens(spans, set(embedded.rows))
            rows += embedded.rows
        self._program.run(spans, wanted)
        if rows:
            self._given[rows] = 0
        return self._logits[: len(wanted)]

    def discard_from(self, unused: PerPool, free_slots: Sequence[int] = ()) -> None:
        self.cache.discard_from(unused, free_slots)

    def weights_read(self) -> int:
        """The bytes of those that the last step multiplied by."""
        return self.weight_bytes - self._program.unread_bytes()

    def timings(self) -> list[tuple[str, float]]:
        """The kernels of the last step in order, with the seconds that each took."""
        return self._program.timings()


def _without_tokens(spans: Sequence[Span], rows: set[int]) -> list[Span]:
    """In these rows is a token that no rank has, so that its embedding is zero."""
    row = count()
    return [
        span._replace(tokens=[-1 if next(row) in rows else token for token in span.tokens]) for span in spans
    ]


def _load(model: Architecture, loader: Loader) -> Callable[[Graph, Buffer, Buffer, Buffer], None]:
    """Reads the weights, and returns what records the forward pass."""
    words, hidden = loader.shard.columns(model.vocab_size), model.hidden_size
    embedding, head = _load_tables(loader, words)  # before the layers, while there is room for a copy
    sublayers = [
        (loader.norm(each.norm) if each.norm else None, each.block.load(loader), _load_joining(each, loader))
        for each in model.sublayers
    ]
    final_norm = loader.norm(model.final_norm)
    final_norm.weight[:] *= model.logit_scale

    def record(graph: Graph, given: Buffer, logits: Buffer, needed: Buffer) -> None:
        def add_and_norm(addends: list[Buffer], joining: dict[str, Any], norm: LoadedNorm | None) -> Buffer:
            normed = graph.activations("normed", hidden)
            graph.program.add_norm(graph.residual, addends, hidden, norm=norm, output=normed, **joining)
            return normed

        graph.program.embed(
            embedding, words.start, words.stop, hidden, graph.partial_sum, model.embedding_scale
        )
        addends, joining = [*graph.all_reduce(), given], {"fresh": True}
        for norm, block, next_joining in sublayers:
            addends, joining = block(graph, add_and_norm(addends, joining, norm)), next_joining
        graph.linear(
            add_and_norm(addends, joining, final_norm),
            head,
            logits[:, words.start :],
            needed=needed[:, words.start // padded(1) :],
            softcap=model.logit_softcap,
        )
        graph.barrier()

    return record


def _load_joining(sublayer: Sublayer, loader: Loader) -> dict[str, Any]:
    """How `add_norm` adds a sublayer's output to the residual."""
    return {
        "post_norm": loader.norm(sublayer.post_norm) if sublayer.post_norm else None,
        "scale": sublayer.scale,
        "residual_scale": loader.checkpoint.vector(sublayer.scalar).item() if sublayer.scalar else 1.0,
    }


def _load_tables(loader: Loader, words: range) -> tuple[Packed, Linear]:
    if not (stored := [name for name in (EMBEDDING, HEAD) if f"{name}.weight" in loader.checkpoint]):
        raise StartupError(f"the checkpoint lacks {EMBEDDING}.weight")
    embedding = loader.table(stored[0], words)
    # As in transformers, a head that was saved with other values counts, whatever the config says.
    tied = len(stored) == 1 or loader.matrices.are_equal(f"{HEAD}.weight", f"{EMBEDDING}.weight", words)
    head = embedding if tied else loader.table(HEAD, words)
    loader.weight_bytes += head.panels.nbytes
    return embedding, Linear(head, None, loader.loras.pack([(HEAD, words)], np.concatenate), [HEAD])


def _check_copies(adapters: Sequence[Adapter], loader: Loader) -> None:
    for adapter in adapters:
        for (layer, _), saved in adapter.copies.items():
            names = (f"{name}.weight" for name in (layer, EMBEDDING, HEAD))  # the others if they are tied
            name = next(name for name in names if name in loader.checkpoint)
            read = partial(loader.checkpoint.tensor, name, torch.float32)
            adapter.check_copy(layer, saved, read, loader.matrices.stored_type(name) != "BF16")
