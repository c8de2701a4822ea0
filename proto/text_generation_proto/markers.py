"""Finds a marker, such as `</think>` or a stop string, or the end of a JSON object, in a text that
arrives in pieces.

The shards' guides search bytes and the router searches characters, and both must find the same place.
"""

import re
from collections.abc import Iterator
from typing import AnyStr

_JSON_MARK = re.compile(r'[{}"\\]')


def find_marker(text: AnyStr, marker: AnyStr) -> tuple[int, bool]:
    """Where the first marker starts, and True. Without one, where more text could start one, and False.

    What stands before that index is no part of any marker, so a stream need keep only the rest.
    """
    if (start := text.find(marker)) >= 0:
        return start, True
    return next(partial_matches(text, marker), len(text)), False


def partial_matches(text: AnyStr, marker: AnyStr) -> Iterator[int]:
    """Each index from which `text` is a beginning of `marker` but not all of it, lowest first."""
    start = max(len(text) - len(marker) + 1, 0)
    while (start := text.find(marker[:1], start)) >= 0:
        if marker.startswith(text[start:]):
            yield start
        start += 1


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
