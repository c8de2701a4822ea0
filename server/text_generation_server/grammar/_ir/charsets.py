"""Sets of characters, as sorted ranges of code points that neither touch nor hold a surrogate."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cache, lru_cache
from operator import itemgetter

import numpy as np
import regex

Ranges = tuple[tuple[int, int], ...]

ANY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def union(*sets: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(pair for ranges in sets for pair in ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(
        (max(low, start), min(high, end))
        for low, high in merged
        for start, end in ANY
        if low <= end and high >= start
    )


@lru_cache(maxsize=64)  # a Unicode class takes a millisecond
def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), 0x10FFFF]
    return union((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def difference(ranges: Ranges, without: Ranges) -> Ranges:
    return complement(union(complement(ranges), without))


@lru_cache(maxsize=64)
def intersection(first: Ranges, second: Ranges) -> Ranges:
    if len(first) > len(second):
        first, second = second, first
    found = []
    for low, high in first:
        start, end = (
            bisect_left(second, low, key=itemgetter(1)),
            bisect_right(second, high, key=itemgetter(0)),
        )
        found += [(max(low, a), min(high, b)) for a, b in second[start:end]]
    return tuple(found)


def holds(ranges: Ranges, code: int) -> bool:
    at = bisect_right(ranges, code, key=itemgetter(0))
    return at > 0 and code <= ranges[at - 1][1]


def of(text: Iterable[str]) -> Ranges:
    return union((ord(char), ord(char)) for char in text)


@cache
def python_class(letter: str, ascii_only: bool) -> Ranges:
    r"""What \d, \s or \w matches in this Python's `re`, whose Unicode version may not be the engines'."""
    runs = re.compile(rf"\{letter}+", re.ASCII if ascii_only else re.UNICODE)
    found: list[tuple[int, int]] = []
    # One short scan at a time, since a scan holds the GIL. Later planes hold no letter, digit or space.
    for start in range(0, 0x4000 if ascii_only else 0x40000, 0x4000):
        found += ((start + run.start(), start + run.end() - 1) for run in runs.finditer(_block(start)))
    return union(found)


@lru_cache(maxsize=256)
def unicode_property(name: str) -> Ranges | None:
    """A script, a binary property or a category's long name, as in `Script=Greek`; None if unknown."""
    try:
        runs = regex.compile(rf"\p{{{name}}}+")
    except (regex.error, ValueError, OverflowError):  # it tries names as numbers first
        return None
    blocks = ((start, runs.finditer(_block(start))) for start in range(0, 0x110000, 0x4000))
    return union((start + run.start(), start + run.end() - 1) for start, found in blocks for run in found)


def _block(start: int) -> str:
    return np.arange(start, start + 0x4000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def category(name: str) -> Ranges:
    """A Unicode general category of visible characters or spaces, such as L or Lu."""
    codes = (*range(0x40000), *range(0xE0000, 0xE1000))
    return of(char for char in map(chr, codes) if unicodedata.category(char).startswith(name))


def with_other_case(ranges: Ranges, *, ascii_only: bool = False, loosely: bool = False) -> Ranges:
    """Add the other case of each letter; `loosely`, also look-alikes such as the Kelvin sign for k."""
    codes, partners, relatives = _cases(ascii_only)
    table = relatives if loosely else partners
    added = (
        table[code]
        for low, high in ranges
        for code in codes[bisect_left(codes, low) : bisect_right(codes, high)]
    )
    return union(ranges, of("".join(added)))


@cache
def _cases(ascii_only: bool) -> tuple[list[int], dict[int, str], dict[int, str]]:
    chars = map(chr, range(0x80 if ascii_only else 0x1F000))
    families: dict[str, str] = {}
    partners: dict[int, str] = {}
    for char in chars:
        if char.lower() != char or char.upper() != char:
            key = char.lower()[0].upper().casefold()
            families[key] = families.get(key, "") + char
            other = char.swapcase()
            partners[ord(char)] = other if len(other) == 1 and other.swapcase() == char else ""
    relatives = {ord(char): family for family in families.values() for char in family}
    return sorted(partners), partners, relatives
