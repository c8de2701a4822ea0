"""Turns the router's steps into forward passes."""

from collections import defaultdict

import torch

from text_generation_proto import generate_pb2 as pb
from text_generation_server.models.decoder import Decoder, Embedded, Span


class ModelRunner:
    """What every rank does with a step."""

    def __init__(self, decoder: Decoder) -> None:
        self.needed = decoder.needed
        self._decoder = decoder
        self._block_tables: defaultdict[int, list[int]] = defaultdict(list)

    def run(self, step: pb.Step) -> torch.Tensor:
        """Logits, slice by slice: a row for each token that it scores, then those that it chooses from."""
        for request in step.released:
            self._block_tables.pop(request, None)
        if step.HasField("unused_from"):
            self._decoder.discard_from(step.unused_from)

        spans: list[Span] = []
        wanted: list[int] = []
        rows = 0
        for piece in step.slices:
            table = self._block_tables[piece.id]
            table[piece.kept_blocks :] = piece.new_blocks
            spans.append(Span(piece.start, list(piece.tokens), table, adapter=piece.adapter))
            wanted += range(rows, rows + len(piece.scored))
            rows += len(piece.tokens)
            if piece.choose:
                wanted += range(rows - 1 - piece.drafted, rows)
        return self._decoder.forward(spans, wanted, _embedded(step))


def _embedded(step: pb.Step) -> Embedded | None:
    if not step.image_tokens:
        return None
    values = torch.frombuffer(bytearray(step.image_rows), dtype=torch.float32)
    return Embedded(list(step.image_tokens), values.view(len(step.image_tokens), -1))
