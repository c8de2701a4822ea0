"""What the draft model has read of each request, and the KV blocks and the state slot that hold it.

It owns these, since it writes ahead of those that the router has given a request.
"""

import heapq
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from text_generation_server.models.decoder import BLOCK_TOKENS, PerPool, Span

Tokens = NDArray[np.int64]


@dataclass(slots=True, eq=False)
class Context:
    scope: bytes
    offset: int = 0  # the request's tokens before this are left out
    tokens: Tokens = field(default_factory=lambda: np.empty(0, np.int64))  # computed, guesses included
    blocks: list[int] = field(default_factory=list)
    slot: int | None = None  # only if the model has recurrent layers
    certain: int = 0  # the tokens that its state has taken in. The later ones are the slot's drafts

    def shared(self, text: Tokens) -> int:
        """How many of its tokens hold for this text. The last is left, as its logits are wanted."""
        length = common_length(self.tokens, text[self.offset : -1])
        return length if length >= self.certain else 0  # a state can't be taken back


class Contexts:
    """Those of `kept` ended requests stay, for a next turn of the same caller's to take over."""

    def __init__(self, blocks: int, max_positions: int, kept: int, slots: int = 0) -> None:
        self._free = list(range(blocks))  # a heap, so that few blocks are ever touched
        self._free_slots = list(range(slots))  # another
        self._recurrent = slots > 0
        self._longest = min(max_positions, blocks * BLOCK_TOKENS)
        self._kept = kept
        self._open: dict[int, Context] = {}
        self._ended: list[Context] = []  # oldest first

    @property
    def longest_draft(self) -> int:
        return self._longest // 4

    @property
    def unused_from(self) -> PerPool:
        contexts = *self._open.values(), *self._ended
        block = max((max(c.blocks, default=-1) for c in contexts), default=-1) + 1
        return PerPool(block, block, max((c.slot + 1 for c in contexts if c.slot is not None), default=0))

    def unread(self, request: int, scope: bytes, text: Tokens, ahead: int) -> int:
        """The rows that it takes to get the logits after `text`, with room for `ahead` more tokens."""
        context = self._open.get(request) or self._take_over(request, scope, text)
        if len(text) + ahead - context.offset > self._longest:
            context.offset, context.tokens = len(text) - self._longest // 2, text[:0]
        return len(text) - context.offset - context.shared(text)

    def reserve(self, request: int, length: int, running: Collection[int]) -> bool:
        """Room for a text this long, if need be from requests that have ended or are not `running`."""
        context = self._open[request]
        missing = -(-(length - context.offset) // BLOCK_TOKENS) - len(context.blocks)
        lacks_slot = self._recurrent and context.slot is None
        while missing > len(self._free) or (lacks_slot and not self._free_slots):
            if self._ended:
                self._drop(self._ended.pop(0))
            elif paused := [other for other in self._open if other not in running]:
                self._drop(self._open.pop(paused[0]))
            else:
                return False
        context.blocks += [heapq.heappop(self._free) for _ in range(missing)]
        if lacks_slot:
            context.slot = heapq.heappop(self._free_slots)
        return True

    def read(self, request: int, text: Tokens, known: int, most: int) -> tuple[Span, bool]:
        """The next rows, which count as computed from now on, and whether they reach the end of `text`.

        Its tokens after the first `known` are guesses.
        """
        context = self._open[request]
        start = context.shared(text)
        context.tokens = text[context.offset :][: start + most]
        done = context.offset + len(context.tokens) == len(text)
        span = Span(start, context.tokens[start:].tolist(), context.blocks)
        if context.slot is None:
            return span, done
        accepted = start - context.certain if start else 0
        context.certain = min(known - context.offset, len(context.tokens))
        drafted = len(context.tokens) - context.certain
        return span._replace(slot=context.slot, accepted=accepted, drafted=drafted), done

    def release(self, request: int) -> None:
        if (context := self._open.pop(request, None)) and context.blocks:
            self._ended.append(context)
            if len(self._ended) > self._kept:
                self._drop(self._ended.pop(0))

    def _take_over(self, request: int, scope: bytes, text: Tokens) -> Context:
        """A common system prompt is no reason to spoil another chat's history, so half of it must hold."""
        fitting = [c for c in self._ended if c.scope == scope and 2 * c.shared(text) >= max(len(c.tokens), 1)]
        context = self._open[request] = max(fitting, key=lambda c: c.shared(text), default=Context(scope))
        if fitting:
            self._ended.remove(context)
        return context

    def _drop(self, context: Context) -> None:
        for block in context.blocks:
            heapq.heappush(self._free, block)
        if context.slot is not None:
            heapq.heappush(self._free_slots, context.slot)


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
