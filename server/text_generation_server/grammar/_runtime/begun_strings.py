"""Which tokens inside a string can lead to nothing but a repeat, without trying each earlier one again."""

from collections.abc import Callable, Hashable
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._engines.trail import NO_TRAIL, Trail, route
from .._tokenizer.token_index import Bitmask, TokenIndex
from .json_scanner import JsonScanner, Rivals

_FEW = 8  # earlier strings that begin as this one, whose tokens are simply tried
_MOST_BEGINNINGS = 512  # that are remembered, each with a mask at most


class _Verdicts(NamedTuple):
    """On the tokens that go on as an earlier string does. All the others have a way past those."""

    log: Trail = NO_TRAIL  # of the strings that were considered
    doubtful: frozenset[int] = frozenset()  # to be tried each time
    barred: Bitmask | None = None


class BegunStrings:
    """A verdict on a token rests on the string's terminal, and on the earlier strings that begin with it.

    So where many begin alike, only the tokens of those that have come or gone since are judged anew.
    Copies of a guard may share this.
    """

    def __init__(self, tokens: TokenIndex) -> None:
        self._tokens = tokens
        self._verdicts: dict[Hashable, _Verdicts] = {}

    def suspects(
        self, scan: JsonScanner, rivals: Rivals, row: Bitmask, way_past: Callable[[int], bytes | None]
    ) -> set[int] | frozenset[int]:
        """The tokens that remain to be tried, bar those with a quote. It takes known dead ends out of `row`.

        `way_past` gives a text after the token that repeats nothing, or None if there is none.
        """
        index, begun, among, alone = rivals
        terminals = scan.mark.terminals
        few = list(islice(index.starting(begun, among), _FEW + 1))
        if len(few) <= _FEW:
            return self._going_on(begun, few)
        if scan.unmarked or not terminals or any(state.nullable for state, _, _ in terminals):
            return self._going_on(begun, list(index.starting(begun, among)))

        key = begun, alone, scan.key is None, frozenset(state for state, _, _ in terminals)
        if known := self._verdicts.get(key):
            gone, come = route(known.log, index.log)
            changed = [text for text in (*gone, *come) if text.startswith(begun)]
        else:
            known, changed = _Verdicts(), list(index.starting(begun))
        doubtful, barred = set(), None if known.barred is None else known.barred.copy()
        for token in self._going_on(begun, changed) - known.doubtful:
            word, bit = token >> 5, np.uint32(1 << (token & 31))
            if not row.view(np.uint32)[word] & bit:
                continue
            if barred is not None:
                barred.view(np.uint32)[word] &= ~bit
            if (way := way_past(token)) is None and alone:
                barred = np.zeros_like(row) if barred is None else barred
                barred.view(np.uint32)[word] |= bit
            elif way is None or index.has_start(begun + self._tokens.text[token] + _within_string(way)):
                doubtful.add(token)
        if len(self._verdicts) >= _MOST_BEGINNINGS:
            self._verdicts.clear()
        known = self._verdicts[key] = _Verdicts(index.log, known.doubtful | doubtful, barred)
        if barred is not None:
            row &= ~barred
        return known.doubtful

    def _going_on(self, begun: bytes, texts: list[bytes]) -> set[int]:
        rests = {text[len(begun) :].partition(b'"')[0] for text in texts}
        return {token for rest in rests for token in self._tokens.beginning(rest)}


def _within_string(way: bytes) -> bytes:
    return b"".join(way.partition(b'"')[:2])
