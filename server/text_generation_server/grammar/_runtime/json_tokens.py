"""The tokens of a vocabulary that matter to the guard against repeats in JSON."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from .._ir.shortest_text import rank
from .._tokenizer.token_index import Bitmask


class JsonTokens:
    def __init__(self, text: Sequence[bytes]) -> None:
        self._text = text
        quoted = {token: data for token, data in enumerate(text) if b'"' in data}
        self.quoted = np.array(list(quoted), np.int32)
        # By the text that they add to a string up to a quote that may end it.
        self.ending_string: dict[bytes, list[int]] = {}
        # By a text that they hold after one quote and up to another, and so could write as a whole key.
        self.holding_string: dict[bytes, list[int]] = {}
        for token, data in quoted.items():
            quotes = [at for at, byte in enumerate(data) if byte == ord('"')]
            for i, end in enumerate(quotes):
                self.ending_string.setdefault(data[: end + 1], []).append(token)
                for start in quotes[:i]:
                    self.holding_string.setdefault(data[start + 1 : end + 1], []).append(token)
        self.string_endings = sorted(self.ending_string)
        self.holding_two_keys = [
            t for t, data in quoted.items() if data.count(b'"') > 2 and b":" in data and b"," in data
        ]

    @cached_property
    def opening_string(self) -> dict[bytes, list[int]]:
        """By the text after a quote, with which they could begin a key."""
        found: dict[bytes, list[int]] = {}
        for token in self.quoted.tolist():
            data = self._text[token]
            for at in range(len(data) - 1):
                if data[at] == ord('"'):
                    found.setdefault(data[at + 1 :], []).append(token)
        return found

    @cached_property
    def ending_member(self) -> Bitmask:
        return np.array(
            [t for t, data in enumerate(self._text) if data.translate(None, b",]}") != data], np.int32
        )

    @cached_property
    def ending_string_and_member(self) -> Bitmask:
        return np.intersect1d(self.quoted, self.ending_member)

    @cached_property
    def opening_array_and_ending_member(self) -> Bitmask:
        return np.array([t for t in self.ending_member.tolist() if b"[" in self._text[t]], np.int32)

    @cached_property
    def letters(self) -> Bitmask:
        """Tokens that spell every text one byte or character at a time, those that end things first."""
        found = {data: t for t, data in enumerate(self._text) if len(data) == 1}
        for token, data in enumerate(self._text):
            if len(data) > 1 and data[:1] not in found and len(data.decode(errors="ignore")) == 1:
                found.setdefault(data, token)
        order = sorted(found, key=lambda data: (data not in b']}",', not data.isalnum(), rank(chr(data[0]))))
        return np.array([found[data] for data in order], np.int32)

    @cached_property
    def letters_backwards(self) -> Bitmask:
        """The same, but with the letters and digits from the last to the first."""
        tokens = self.letters.copy()
        places = [at for at, token in enumerate(tokens) if self._text[token].isalnum()]
        tokens[places] = sorted(tokens[places], key=self._text.__getitem__, reverse=True)
        return tokens
