"""Endings of a deeply nested text, of which only the inner part is spelt and checked for each token."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .._tokenizer.token_index import TokenIndex
from .earley_parser import Exit

DEEP = 64  # open rules. With fewer, an ending is simply spelt whole
_STRETCH = 12  # rules whose text is kept together
_NEAR = 12  # rules that are always spelt anew, as the next token may change what the guard allows in them


_NEW_ITEM = re.compile(rb',(?!\s*"[^"\\]*":)')  # a comma that no key follows


class Tail(NamedTuple):
    """The checked tokens for all that is owed from `start` on, whatever is written inside those rules.

    That rests on the text before them, so only one text and its continuations may share a tail.
    """

    start: Exit | None = None
    tokens: tuple[int, ...] = ()  # of its first stretch
    outer: "Tail | None" = None
    length: int = 0

    def spelling(self) -> list[int]:
        tail, tokens = self, list[int]()
        while tail.outer:
            tokens += tail.tokens
            tail = tail.outer
        return tokens


class Head:
    """An ending up to where it meets a known tail, or else all of it."""

    def __init__(self, rules: Iterator[tuple[bytes, Exit]], tail: Tail) -> None:
        self._texts: list[bytes] = []
        self._exits: list[Exit] = []
        for text, owed in rules:
            self._texts.append(text)
            self._exits.append(owed)
            if tail.start is owed and len(self._texts) > _NEAR:
                break
            while tail.start and tail.outer and tail.start.depth >= owed.depth:
                tail = tail.outer
        self.text, self.tail = b"".join(self._texts), tail
        self.has_stretch = len(self._texts) > _NEAR + 2 * _STRETCH

    def longer_tail(self, tokens: TokenIndex, unique: bool) -> Tail:
        """With all but its inner rules, once it is checked. A `unique` array's next item can't be known."""
        texts, tail, end = self._texts, self.tail, len(self._texts)
        while end > _NEAR + 2 * _STRETCH:
            start = end - _STRETCH
            if (stretch := tokens.fewest(b"".join(texts[start:end]))) is None:
                break
            # A stretch takes in what its first token has room for, so that the cut costs no token.
            while start > end - 2 * _STRETCH:
                if (more := tokens.fewest(b"".join(texts[start - 1 : end]))) is None or len(more) > len(
                    stretch
                ):
                    break
                start, stretch = start - 1, more
            if unique and _NEW_ITEM.search(b"".join(texts[start:end])):
                break
            tail, end = Tail(self._exits[start - 1], tuple(stretch), tail, len(stretch) + tail.length), start
        return tail
