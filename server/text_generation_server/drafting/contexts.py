"""What the draft model has read of each request, and the KV blocks that hold it.

It owns these blocks, since it writes ahead of those that the router has given a request.
"""

import heapq
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from text_generation_server.models.decoder import BLOCK_TOKENS, Span

Tokens = NDArray[np.int64]


@dataclass(slots=True, eq=False)
class Context:
    scope: bytes
    offset: int = 0  # the request's tokens before this are left out
    tokens: Tokens = field(default_factory=lambda: np.empty(0, np.int64))  # computed, guesses included
    blocks: list[int] = field(default_factory=list)

    def shared(self, text: Tokens) -> int:
        """How many of its tokens hold for this text. The last is left, as its logits are wanted."""
        return common_length(self.tokens, text[self.offset : -1])


class Contexts:
    """Those of `kept` ended requests stay, for a next turn of the same caller's to take over."""

    def __init__(self, blocks: int, max_positions: int, kept: int) -> None:
        self._free = list(range(blocks))  # a heap, so that few blocks are ever touched
        self._longest = min(max_positions, blocks * BLOCK_TOKENS)
        self._kept = kept
        self._open: dict[int, Context] = {}
        self._ended: list[Context] = []  # oldest first

    @property
    def longest_draft(self) -> int:
        return self._longest // 4

    @property
    def unused_from(self) -> int:
        return max((max(c.blocks, default=-1) for c in (*self._open.values(), *self._ended)), default=-1) + 1

    def unread(self, request: int, scope: bytes, text: Tokens, ahead: int) -> int:
        """The rows that it takes to get the logits after `text`, with room for `ahead` more tokens."""
        context = self._open.get(request) or self._take_over(request, scope, text)
        if len(text) + ahead - context.offset > self._longest:
            context.offset, context.tokens = len(text) - self._longest // 2, text[:0]
        return len(text) - context.offset - context.shared(text)

    def reserve(self, request: int, length: int, running: Collection[int]) -> bool:
        """Blocks for a text this long, if need be from requests that have ended or are not `running`."""
        context = self._open[request]
        missing = -(-(length - context.offset) // BLOCK_TOKENS) - len(context.blocks)
        while missing > len(self._free):
            if self._ended:
                self._drop(self._ended.pop(0))
            elif paused := [other for other in self._open if other not in running]:
                self._drop(self._open.pop(paused[0]))
            else:
                return False
        context.blocks += [heapq.heappop(self._free) for _ in range(missing)]
        return True

    def read(self, request: int, text: Tokens, most: int) -> tuple[Span, bool]:
        """The next rows, which count as computed from now on, and whether they reach the end of `text`."""
        context = self._open[request]
        start = context.shared(text)
        context.tokens = text[context.offset :][: start + most]
        done = context.offset + len(context.tokens) == len(text)
        return Span(start, context.tokens[start:].tolist(), context.blocks), done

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


def common_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(first[:length] != second[:length])
    return int(different[0]) if len(different) else length
