"""A list that grows and shrinks at its end. It never changes, so a copy costs nothing however long it is."""

from typing import Any

# The last value, the trail before it, and the length. The garbage collector soon skips plain tuples of ints.
Trail = tuple[Any, Any, int]

NO_TRAIL: Trail = (None, None, 0)


def extended(trail: Trail, values: list[Any]) -> Trail:
    for value in values:
        trail = value, trail, trail[2] + 1
    return trail


def shortened(trail: Trail, count: int) -> Trail:
    for _ in range(count):
        trail = trail[1]
    return trail


def route(source: Trail, target: Trail) -> tuple[list[Any], list[Any]]:
    """The values to take off `source`, and those to add then, for it to equal `target`."""
    dropped, added = [], []
    while source is not target:
        if source[2] > target[2]:
            dropped.append(source[0])
            source = source[1]
        else:
            added.append(target[0])
            target = target[1]
    while dropped and added and dropped[-1] == added[-1]:
        del dropped[-1], added[-1]
    return dropped, added[::-1]
