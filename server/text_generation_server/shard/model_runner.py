"""Turns the router's steps into forward passes."""

from collections import defaultdict

import torch

from text_generation_proto import generate_pb2 as pb
from text_generation_server.models.decoder import Decoder, Embedded, PerPool, Span


class ModelRunner:
    """What every rank does with a step."""

    def __init__(self, decoder: Decoder) -> None:
        self.needed = decoder.needed
        self._decoder = decoder
        self._windowed, self._recurrent = decoder.capacity.window > 0, decoder.capacity.counts.slots > 0
        self._block_tables: defaultdict[int, list[int]] = defaultdict(list)
        self._window_tables: defaultdict[int, list[int]] = defaultdict(list)

    def run(self, step: pb.Step) -> torch.Tensor:
        """Logits, slice by slice: a row for each token that it scores, then those that it chooses from."""
        for request in step.released:
            self._block_tables.pop(request, None)
            self._window_tables.pop(request, None)
        if step.HasField("unused_from"):
            unused = step.unused_from
            self._decoder.discard_from(
                PerPool(unused.blocks, unused.window_blocks, unused.slots), unused.free_slots
            )

        spans: list[Span] = []
        wanted: list[int] = []
        rows = 0
        for piece in step.slices:
            spans.append(self._span(piece))
            wanted += range(rows, rows + len(piece.scored))
            rows += len(piece.tokens)
            if piece.choose:
                wanted += range(rows - 1 - piece.drafted, rows)
        return self._decoder.forward(spans, wanted, _embedded(step))

    def _span(self, piece: pb.Slice) -> Span:
        table, window_table = self._block_tables[piece.id], None
        table[piece.kept_blocks :] = piece.new_blocks
        if self._windowed:
            window_table = self._window_tables[piece.id]
            window_table[piece.window.kept_blocks :] = piece.window.new_blocks
        span = Span(piece.start, list(piece.tokens), table, window_table, adapter=piece.adapter)
        if not self._recurrent:
            return span
        state = piece.state
        return span._replace(
            slot=state.slot,
            restore=state.restore if state.HasField("restore") else None,
            snapshots=list(zip(state.snapshots[::2], state.snapshots[1::2], strict=True)),
            accepted=state.accepted,
            drafted=state.drafted,
        )


def _embedded(step: pb.Step) -> Embedded | None:
    if not step.image_tokens:
        return None
    values = torch.frombuffer(bytearray(step.image_rows), dtype=torch.float32)
    return Embedded(list(step.image_tokens), values.view(len(step.image_tokens), -1))
