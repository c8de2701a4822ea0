"""Finds a marker, such as `</think>`, or the end of a JSON object, in a text that arrives in pieces.

The shards' guides search bytes and the router searches characters, and both must find the same place.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import AnyStr, Generic

_JSON_MARK = re.compile(r'[{}"\\]')


class Markers(Generic[AnyStr]):
    """Several of which the first to come counts. One may hold another only as its end."""

    def __init__(self, texts: tuple[AnyStr, ...]) -> None:
        self.texts: tuple[AnyStr, ...] = texts
        self._longest = max(map(len, texts), default=0)
        self._starts: set[AnyStr] = {text[:end] for text in texts for end in range(1, len(text))}

    def find(self, text: AnyStr) -> tuple[int, int | None]:
        """Where the first starts and ends. Without one, where more text could start one, and None.

        What stands before that index is no part of any marker, so a stream need keep only the rest.
        """
        if found := [(at, at + len(each)) for each in self.texts if (at := text.find(each)) >= 0]:
            return min(found)
        return next(self._partial(text), len(text)), None

    def rests(self, text: AnyStr) -> list[AnyStr]:
        """What would complete each of those that `text` ends with a beginning of."""
        begun = [text[at:] for at in self._partial(text)]
        return [each[len(start) :] for start in begun for each in self.texts if each.startswith(start)]

    def _partial(self, text: AnyStr) -> Iterator[int]:
        starts = range(max(len(text) - self._longest + 1, 0), len(text))
        return (at for at in starts if text[at:] in self._starts)


@lru_cache(64)
def markers_of(texts: tuple[AnyStr, ...]) -> Markers[AnyStr]:
    return Markers(texts)


class ObjectScanner:
    """Reads valid JSON objects, one after another."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._escaped = 0, False, False

    def find_end(self, text: str) -> int | None:
        """The index just past the object, if it ends in this next piece. What follows is not read."""
        at = 0
        if self._escaped and text:
            at, self._escaped = 1, False
        while mark := _JSON_MARK.search(text, at):
            at = mark.end()
            if mark[0] == "\\":
                self._escaped = at == len(text)
                at += 1
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    return at
        return None
