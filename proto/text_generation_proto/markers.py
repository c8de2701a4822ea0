"""Finds a marker, such as `</think>` or a stop string, in a text that arrives in pieces.

The shards' guides search bytes and the router searches characters, and both must find the same place.
"""

from collections.abc import Iterator
from typing import AnyStr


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
