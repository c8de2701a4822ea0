"""Reads a JSON text as it grows, and notices repeated keys and repeated items of unique arrays.

It trusts the grammar that the text is the beginning of valid JSON. Values are immutable, so trying a
token or taking one back costs nothing.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# Says whether the last "[" of the given bytes, which follow a mark, opens a unique array; and gives
# the mark of that place.
ArrayOracle = Callable[[Any, bytes], tuple[bool, Any]]

_IN_STRING = re.compile(rb'(?:[^"\\]+|\\.)*', re.DOTALL)
_OUTSIDE = re.compile(rb"([-+.0-9][-+.0-9eE]*)|[^ \t\r\n]")
_NUMBER_REST = re.compile(rb"[-+.0-9eE]*")
_MANTISSA = re.compile(rb"[-.0-9]*")
# Between the members and brackets of a recorded item. It can't stand in JSON itself.
_CUT = b"\0"
_BRACKET = 3  # the bytes that a bracket or comma takes there, with a cut on each side


class Frame(NamedTuple):
    """An open object or array."""

    parent: "Frame | None"
    is_object: bool
    seen: frozenset[bytes] = frozenset()  # keys as written, or items in canonical form
    start: int = -1  # in a unique array, where the current item starts in `Scan.record`
    parts: tuple[frozenset[bytes], ...] = ()  # of each of its items


class Scan(NamedTuple):
    frame: Frame | None = None
    in_string: bool = False
    escaped: bool = False
    wants_key: bool = False
    key: bytes | None = None  # the key being read
    record: bytes | None = (
        None  # inside unique arrays, the text without spaces and with one form of each number
    )
    number: bytes = b""  # being read there
    mark: Any = None
    unmarked: bytes = b""  # the text since then, if there is a mark


def feed(scan: Scan, data: bytes, is_unique: ArrayOracle) -> Scan | None:
    """None if `data` completes a repeat."""
    frame, in_string, escaped, wants_key, key, record, number, mark, unmarked = scan
    at = marked = 0
    while at < len(data):
        if in_string:
            end = _IN_STRING.match(data, at + escaped).end()  # type: ignore[union-attr]
            in_string = not data.startswith(b'"', end)
            escaped = in_string and end < len(data)
            if record is not None:
                record += data[at : end + 1]
            if key is not None:
                key += data[at : end + escaped]
                if not in_string and frame:
                    if key in frame.seen:
                        return None
                    frame, key = Frame(frame.parent, True, frame.seen | {key}), None
            at = end + 1
            continue

        if number and record is not None:
            rest = _NUMBER_REST.match(data, at)[0]  # type: ignore[index]
            number, at = number + rest, at + len(rest)
            if at < len(data):
                record, number = record + _canonical_number(number), b""
            continue
        if not (found := _OUTSIDE.search(data, at)):
            break
        piece, at = found[0], found.end()
        if piece == b'"':
            in_string, key, wants_key = True, b"" if wants_key else None, False
        elif piece == b"{":
            frame, wants_key = Frame(frame, True), True
        elif piece == b"[":
            unique = False
            if mark is not None:
                unique, mark = is_unique(mark, unmarked + data[marked:at])
                unmarked, marked = b"", at
            if unique and record is None:
                record = b""
            frame = Frame(frame, False, start=len(record or b"") + _BRACKET if unique else -1)
        elif piece in b",]}" and frame:
            wants_key = piece == b"," and frame.is_object
            if frame.start >= 0 and record is not None and (item := record[frame.start :]):
                if (value := _canonical(item)) in frame.seen:
                    return None
                parts = (*frame.parts, frozenset(item.split(_CUT)))
                frame = Frame(frame.parent, False, frame.seen | {value}, len(record) + _BRACKET, parts)
            if piece != b",":
                frame = frame.parent
                if record is not None and not any(_unique_frames(frame)):
                    record = None
        if record is not None:
            if found[1]:
                number = piece
            else:
                record += _CUT + piece + _CUT if piece in b",[]{}" else piece
    if mark is not None:
        unmarked += data[marked:]
    return Scan(frame, in_string, escaped, wants_key, key, record, number, mark, unmarked)


def key_risks(scan: Scan) -> list[bytes]:
    """The rest of each earlier key that the current or next key could still turn out to be."""
    if scan.frame is None or (scan.key is None and not scan.wants_key):
        return []
    begun = scan.key or b""
    return [key[len(begun) :] for key in scan.frame.seen if key.startswith(begun)]


def item_risks(scan: Scan) -> Iterator[bytes]:
    """For each earlier item that an open one could still equal, how its current member would go on.

    Members may come in any order, so an item is at risk while all of its own occur in the earlier one.
    """
    if scan.record is None:
        return
    digits = _significant(scan.number)
    for frame in _unique_frames(scan.frame):
        *whole, begun = scan.record[frame.start :].split(_CUT)
        for parts in frame.parts:
            if parts.issuperset(whole):
                rests = (part[len(begun) :] for part in parts if part.startswith(begun))
                yield from (rest for rest in rests if not digits or _significant(rest).startswith(digits))


def at_risk(scan: Scan) -> bool:
    return bool(key_risks(scan)) or next(item_risks(scan), None) is not None


def _unique_frames(frame: Frame | None) -> Iterator[Frame]:
    while frame:
        if frame.start >= 0:
            yield frame
        frame = frame.parent


def _canonical_number(written: bytes) -> bytes:
    """Equal for the numbers that Python's `json` reads as equal: 1 and 1.0, but not two long integers."""
    if written.lstrip(b"-").isdigit():
        return written if written != b"-0" else b"0"
    value = float(written)
    return (str(int(value)) if value.is_integer() else repr(value).replace("inf", "1e999")).encode()


def _significant(number: bytes) -> bytes:
    return _MANTISSA.match(number)[0].translate(None, b"-.").strip(b"0")[:14]  # type: ignore[index]


def _canonical(item: bytes) -> bytes:
    if b"{" not in item:
        return item
    return json.dumps(json.loads(item.replace(_CUT, b"")), sort_keys=True).encode()
