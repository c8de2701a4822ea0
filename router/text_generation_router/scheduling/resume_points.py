"""Where a later prompt is likely to leave this one.

A sequence can start from cached blocks only where its recurrent layers have a snapshot, and its windowed
layers their window. Those are too large to keep everywhere.
"""

from collections.abc import Sequence

# Before a prompt's end. It allows for a next turn that writes the start of the model's turn anew.
_NEAR_THE_END = 8
_DISTANCES = (16384, 4096, 1024, 256, 64)  # before its end too, for another question about the same text
_LEAST_SAVED_BLOCKS = 2
FORK_DELAY = 4  # the tokens after a fork in an answer that it may take to find it


def resume_points(prompt: int, forks: Sequence[int], start: int, matched: int, block_tokens: int) -> set[int]:
    """Block edges of a prompt that is computed from `start`, though the cache has `matched` tokens of it."""
    least = _LEAST_SAVED_BLOCKS * block_tokens
    edges = {min(fork, prompt - 1) // block_tokens * block_tokens for fork in forks}
    points = {edge for edge in edges if edge and not 0 < start < edge < start + least}
    if matched - start >= least:  # two prompts part here, so a third may
        points.add(matched)
    for distance in _DISTANCES:
        point = (prompt - distance) // block_tokens * block_tokens
        if _saved(point, points, start) >= distance:  # so it would save more than it leaves to do
            points.add(point)
    if (last := (prompt - _NEAR_THE_END) // block_tokens * block_tokens) > max([start, *points]):
        points.add(last)
    return points


def add_shared_point(
    points: set[int], tokens: Sequence[int], start: int, other: Sequence[int], block_tokens: int
) -> None:
    """Where the `other` prompt leaves these tokens, which are computed from `start`."""
    point = min(common_length(tokens, other), len(other) - 1) // block_tokens * block_tokens
    if _saved(point, points, start) >= _LEAST_SAVED_BLOCKS * block_tokens:
        points.add(point)


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:  # slices are compared far faster than items
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _saved(point: int, points: set[int], start: int) -> int:
    return point - max([start, *(each for each in points if each <= point)])
