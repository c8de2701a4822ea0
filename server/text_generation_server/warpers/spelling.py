"""Looks tokens up by the bytes that they add to a text."""

import functools
import threading
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_generation_server.grammar import Vocabulary

_NEVER_IN_UTF8 = b"\xff"
_BUILDING = threading.Lock()


class Spelling:
    def __init__(self, vocabulary: Vocabulary) -> None:
        special = vocabulary.special_token_ids
        self._pieces = [
            b"" if token in special else piece for token, piece in enumerate(vocabulary.token_bytes)
        ]
        self._order = np.array(sorted(range(len(self._pieces)), key=self._pieces.__getitem__))
        self._sorted = sorted(self._pieces)
        self._joined = _NEVER_IN_UTF8.join(self._pieces)
        self._ends = list(accumulate(len(piece) + 1 for piece in self._pieces))

    def of(self, token: int) -> bytes:
        """Empty for a special token, and for an id that only the model has."""
        return self._pieces[token] if token < len(self._pieces) else b""

    def starting_with(self, data: bytes) -> NDArray[np.int64]:
        return self._order[
            bisect_left(self._sorted, data) : bisect_right(self._sorted, data + _NEVER_IN_UTF8)
        ]

    def containing(self, data: bytes) -> list[int]:
        tokens: list[int] = []
        at = self._joined.find(data)
        while at >= 0:
            tokens.append(bisect_right(self._ends, at))
            at = self._joined.find(data, self._ends[tokens[-1]])
        return tokens


def spelling_of(tokenizer: Any) -> Spelling:
    """Takes about half a second, so all requests share the result, even those that come together."""
    with _BUILDING:
        return _build(tokenizer)


@functools.lru_cache(1)
def _build(tokenizer: Any) -> Spelling:
    # Which tokens end a text doesn't matter here, but a vocabulary must have one.
    eos = tokenizer.eos_token_id if tokenizer.eos_token_id is not None else tokenizer.all_special_ids
    return Spelling(Vocabulary.from_tokenizer(tokenizer, eos_token_ids=eos))
