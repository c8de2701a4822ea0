"""Reads a JSON text as it grows, and notices repeated keys and repeated items of unique arrays.

It trusts the grammar that the text is the beginning of valid JSON. Values are immutable, so trying a
token or taking one back costs nothing.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol


class Arrays(Protocol):
    """Knows which arrays are unique. A mark is a place in its own reading of the text."""

    def open(self, mark: Any, data: bytes) -> tuple[Any, bool, Any]:
        """For `data` that ends in "[": the mark after it, and whether some reading makes the array unique.

        Last, if others don't, a mark for the readings that do.
        """

    def follow(self, mark: Any, data: bytes) -> Any:
        """The mark after `data`; None if its readings all end there."""


_IN_STRING = re.compile(rb'(?:[^"\\]+|\\.)*', re.DOTALL)
_OUTSIDE = re.compile(rb"([-+.0-9][-+.0-9eE]*)|[^ \t\r\n]")
_BRACKET_ALONE = re.compile(rb"()\[")  # with the group that `_OUTSIDE` has for numbers
_NUMBER_REST = re.compile(rb"[-+.0-9eE]*")
_MANTISSA = re.compile(rb"[-.0-9]*")
_SURE_DIGITS = 14  # later ones may be lost when a number is parsed
# Between the members and brackets of a recorded item. It can't stand in JSON itself.
_CUT = b"\0"
_BRACKET = 3  # the bytes that a bracket or comma takes there, with a cut on each side


class Frame(NamedTuple):
    """An open object or array."""

    parent: "Frame | None"
    is_object: bool
    seen: frozenset[bytes] = frozenset()  # keys as written, or items in canonical form
    start: int = -1  # in a unique array, where the current item starts in `JsonScanner.record`
    parts: tuple[frozenset[bytes], ...] = ()  # of each of its items
    only_while: Any = None  # in a union, the mark of the options that make it unique


class JsonScanner(NamedTuple):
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
    embedded: bool = False  # whether the text outside unique arrays is no JSON


def feed(scan: JsonScanner, data: bytes, arrays: Arrays) -> JsonScanner | None:
    """None if `data` completes a repeat."""
    frame, in_string, escaped, wants_key, key, record, number, mark, unmarked, embedded = scan
    at = marked = followed = 0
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
        outside = embedded and frame is None
        if not (found := (_BRACKET_ALONE if outside else _OUTSIDE).search(data, at)):
            break
        piece, at = found[0], found.end()
        if record is not None and piece in b",[]":
            frame, followed = _follow(frame, data[followed:at], arrays), at
        if piece == b'"':
            in_string, key, wants_key = True, b"" if wants_key else None, False
        elif piece == b"{":
            frame, wants_key = Frame(frame, True), True
        elif piece == b"[":
            unique, only_while, followed = False, None, at
            if mark is not None:
                mark, unique, only_while = arrays.open(mark, unmarked + data[marked:at])
                unmarked, marked = b"", at
            if outside and not unique:
                continue
            if unique and record is None:
                record = b""
            frame = Frame(
                frame, False, start=len(record or b"") + _BRACKET if unique else -1, only_while=only_while
            )
        elif piece in b",]}" and frame:
            wants_key = piece == b"," and frame.is_object
            if frame.start >= 0 and record is not None and (item := record[frame.start :]):
                if (value := _canonical(item)) in frame.seen:
                    return None
                parts = (*frame.parts, frozenset(item.split(_CUT)))
                frame = Frame(
                    frame.parent, False, frame.seen | {value}, len(record) + _BRACKET, parts, frame.only_while
                )
            if piece != b",":
                frame = frame.parent
                if record is not None and not any(_unique_frames(frame)):
                    record = None
        if record is not None:
            if found[1]:
                number = piece
            else:
                record += _CUT + piece + _CUT if piece in b",[]{}" else piece
    if record is not None:
        frame = _follow(frame, data[followed:], arrays)
    if mark is not None:
        unmarked += data[marked:]
    return JsonScanner(frame, in_string, escaped, wants_key, key, record, number, mark, unmarked, embedded)


def _follow(frame: Frame | None, data: bytes, arrays: Arrays) -> Frame | None:
    """An array stops being unique once the text has left every option that makes it so."""
    if not any(each.only_while for each in _unique_frames(frame)):
        return frame
    chain = []
    while frame:
        chain.append(frame)
        frame = frame.parent
    for each in reversed(chain):
        mark = each.only_while and arrays.follow(each.only_while, data)
        frame = (
            Frame(frame, False)
            if each.only_while and not mark
            else each._replace(parent=frame, only_while=mark)
        )
    return frame


def risk_cost(scan: JsonScanner) -> int:
    """About the microseconds that `feed` and `at_risk` take for a token."""
    return 10 + sum(len(frame.parts) for frame in _unique_frames(scan.frame))


def key_risks(scan: JsonScanner) -> list[bytes]:
    """The rest of each earlier key that the current or next key could still turn out to be."""
    if scan.frame is None or (scan.key is None and not scan.wants_key):
        return []
    begun = scan.key or b""
    return [key[len(begun) :] for key in scan.frame.seen if key.startswith(begun)]


def item_risks(scan: JsonScanner) -> Iterator[bytes]:
    """For each earlier item that an open one could still equal, how its current member would go on.

    Members may come in any order, so an item is at risk while all of its own occur in the earlier one.
    """
    if scan.record is None:
        return
    digits = _significant(scan.number)
    # More digits may round a long number up: 1.99999999999999999 is 2.
    starts = (digits, _significant(b"%d" % (int(digits) + 1))) if len(digits) == _SURE_DIGITS else digits
    for frame in _unique_frames(scan.frame):
        *whole, begun = scan.record[frame.start :].split(_CUT)
        for parts in frame.parts:
            if parts.issuperset(whole):
                rests = (part[len(begun) :] for part in parts if part.startswith(begun))
                yield from (rest for rest in rests if not digits or _significant(rest).startswith(starts))


def at_risk(scan: JsonScanner) -> bool:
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
    return _MANTISSA.match(number)[0].translate(None, b"-.").lstrip(b"0")[:_SURE_DIGITS].rstrip(b"0")  # type: ignore[index]


def _canonical(item: bytes) -> bytes:
    if b"{" not in item:
        return item
    return json.dumps(json.loads(item.replace(_CUT, b"")), sort_keys=True).encode()
