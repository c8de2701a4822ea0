"""Looks tokens up by the bytes that they add to a text."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

_NEVER_IN_UTF8 = b"\xff"  # so it can stand for the start of a token
_KEY_BYTES = 8

# By tokenizer. The shard has read its tokens already, and doing so again would hold the GIL for long.
SPELLINGS: WeakKeyDictionary[Any, "Spelling"] = WeakKeyDictionary()


class Spelling:
    def __init__(self, token_bytes: Sequence[bytes], special_ids: Iterable[int]) -> None:
        self._pieces = list(token_bytes)
        for token in special_ids:
            self._pieces[token] = b""
        self._indexing = threading.Lock()

    def of(self, token: int) -> bytes:
        """Empty for a special token, and for an id that only the model has."""
        return self._pieces[token]

    def starting_with(self, texts: Iterable[bytes]) -> NDArray[np.bool_]:
        return self.containing(_NEVER_IN_UTF8 + text for text in texts)

    def containing(self, texts: Iterable[bytes]) -> NDArray[np.bool_]:
        """For each token, whether it holds any of the texts."""
        by_head: defaultdict[bytes, list[bytes]] = defaultdict(list)
        for text in texts:
            by_head[text[:_KEY_BYTES]].append(text)
        with self._indexing:
            keys, owners = self._index
        firsts = keys.searchsorted(_keys(by_head, b"\x00")).tolist()
        ends = keys.searchsorted(_keys(by_head, b"\xff"), "right").tolist()

        found = np.zeros(len(self._pieces), bool)
        for (head, alike), first, end in zip(by_head.items(), firsts, ends, strict=True):
            if first == end:
                continue
            if head in alike:
                found[owners[first:end]] = True
                continue
            for token in set(owners[first:end].tolist()):
                piece = _NEVER_IN_UTF8 + self._pieces[token]
                found[token] |= any(map(piece.__contains__, alike))
        return found

    @cached_property
    def _index(self) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
        """The bytes from each place in each token on, as sorted numbers, and the tokens of those places.

        numpy does the work, without the GIL.
        """
        sizes = np.array([len(piece) + 1 for piece in self._pieces])
        text = _NEVER_IN_UTF8.join([b"", *self._pieces, _NEVER_IN_UTF8 * _KEY_BYTES])
        keys = np.ndarray(sizes.sum(), ">u8", text, strides=(1,)).astype(np.uint64)
        order = keys.argsort()
        return keys[order], np.arange(len(sizes), dtype=np.int32).repeat(sizes)[order]


def _keys(heads: Iterable[bytes], padding: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(head.ljust(_KEY_BYTES, padding) for head in heads), ">u8").astype(np.uint64)
