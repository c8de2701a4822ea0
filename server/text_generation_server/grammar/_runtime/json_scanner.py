"""Reads a JSON text as it grows, and notices repeated keys and repeated items of unique arrays.

It trusts the grammar that the text is the beginning of valid JSON. Values are immutable, so trying a
token or taking one back costs nothing.
"""

import re
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

from .text_index import TextIndex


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
_DIGITS_FOLLOW = b"\1"  # in the index of parts, where a number is also listed by its digits. No JSON holds it
_MOST_UNHASHED = 256  # bytes of a part

_NO_TEXTS = TextIndex()
_NO_HASH = blake2b(digest_size=16)


class Frame(NamedTuple):
    """An open object or array."""

    parent: "Frame | None"
    is_object: bool
    seen: TextIndex = _NO_TEXTS  # keys as written, with the closing quote; or the digests of items
    recorded: bool = False  # whether it is a unique array, or inside one
    digest: int = 0  # if so, of its members so far
    item: int = 0  # in a unique array, the bit of the current item
    earlier: int = 0  # and those of the others
    only_while: Any = None  # in a union, the mark of the options that make it unique
    tentative: bool = False  # whether it has such a mark, or is inside one that has


class Record(NamedTuple):
    """The items of all open unique arrays, each known by a bit.

    Their text is cut into parts: brackets, commas, and what stands between those. Members may come in any
    order, so an item can equal an earlier one while all of its parts occur in that.
    """

    parts: TextIndex = _NO_TEXTS  # without spaces, and with one form of each number
    items: int = 0  # how many have a bit
    open: int = 0
    rivals: int = 0  # the earlier items that an open one could still equal
    member: bytes = b""  # the digest of an array or object that has just closed
    head: bytes = b""  # of the current part, if that is long. Scans share it, so a token doesn't copy it
    hashed: Any = _NO_HASH  # of the head


class JsonScanner(NamedTuple):
    frame: Frame | None = None
    in_string: bool = False
    escaped: bool = False
    wants_key: bool = False
    key: bytes | None = None  # the key being read
    record: Record | None = None  # inside unique arrays
    part: bytes = b""  # being read there, after the record's head
    number: bytes = b""  # that goes on from it
    mark: Any = None
    unmarked: bytes = b""  # the text since then, if there is a mark
    embedded: bool = False  # whether the text outside unique arrays is no JSON


class Rivals(NamedTuple):
    """The earlier keys or parts that the current one could turn out to be."""

    texts: TextIndex
    begun: bytes
    among: int  # their owners
    alone: bool  # whether it is a whole key or item, and in no other that could be a repeat


def feed(scan: JsonScanner, data: bytes, arrays: Arrays) -> JsonScanner | None:
    """None if `data` completes a repeat."""
    frame, in_string, escaped, wants_key, key, record, part, number, mark, unmarked, embedded = scan
    at = marked = followed = 0
    while at < len(data):
        if in_string:
            end = _IN_STRING.match(data, at + escaped).end()  # type: ignore[union-attr]
            in_string = not data.startswith(b'"', end)
            escaped = in_string and end < len(data)
            if record:
                part += data[at : end + 1]
            if key is not None:
                key += data[at : end + 1]
                if not in_string and frame:
                    if (seen := frame.seen.adding(key)) is frame.seen:
                        return None
                    frame, key = Frame(frame.parent, True, seen, *frame[3:]), None
            at = end + 1
            continue

        if number and record:
            rest = _NUMBER_REST.match(data, at)[0]  # type: ignore[index]
            number, at = number + rest, at + len(rest)
            if at < len(data):
                number = _canonical_number(number)
                listed = record.parts.adding(
                    _by_digits(record.head + part, _significant(number)), record.open
                )
                record, part, number = Record(listed, *record[1:]), part + number, b""
            continue
        outside = embedded and frame is None
        if not (found := (_BRACKET_ALONE if outside else _OUTSIDE).search(data, at)):
            break
        piece, at = found[0], found.end()
        if record and piece in b",[]":
            if frame and frame.tentative:
                frame, record = _follow(frame, record, data[followed:at], arrays)
            followed = at
        if piece == b'"':
            in_string, key, wants_key = True, b"" if wants_key else None, False
        if piece in b"[{":
            unique, only_while, wants_key = False, None, piece == b"{"
            if piece == b"[":
                followed = at
                if mark is not None:
                    mark, unique, only_while = arrays.open(mark, unmarked + data[marked:at])
                    unmarked, marked = b"", at
                if outside and not unique:
                    continue
            if record or unique:
                frame, record = _opened(frame, record, part, piece, unique, only_while)
                part = b""
            else:
                frame = Frame(frame, wants_key)
        elif piece in b",]}" and frame:
            wants_key = piece == b"," and frame.is_object
            if record:
                if not (ended := _ended(frame, record, part, piece)):
                    return None
                (frame, record), part = ended, b""
            elif piece != b",":
                frame = frame.parent
        elif record and found[1]:
            number = piece
        elif record:
            part += piece
    if record:
        if frame and frame.tentative:
            frame, record = _follow(frame, record, data[followed:], arrays)
        if len(part) > _MOST_UNHASHED:
            record, part = record._replace(head=record.head + part, hashed=_hash(record, part)), b""
    if mark is not None:
        unmarked += data[marked:]
    return JsonScanner(
        frame, in_string, escaped, wants_key, key, record, part, number, mark, unmarked, embedded
    )


def _opened(
    parent: Frame | None, record: Record | None, part: bytes, bracket: bytes, unique: bool, only_while: Any
) -> tuple[Frame, Record]:
    parts, count, open_items, rivals, _, head, _ = record or Record()
    digest = 0
    if record:
        whole = head + part
        rivals = rivals and rivals & parts.owners(whole) & parts.owners(bracket)
        parts = parts.adding(whole, open_items).adding(bracket, open_items)
        digest = int.from_bytes(_hash(record, part + bracket).digest())
    item, tentative = unique << count, bool(only_while or (parent and parent.tentative))
    frame = Frame(parent, bracket == b"{", _NO_TEXTS, True, digest, item, 0, only_while, tentative)
    return frame, Record(parts, count + unique, open_items | item, rivals)


def _ended(
    frame: Frame, record: Record, part: bytes, end: bytes
) -> tuple[Frame | None, Record | None] | None:
    """After a comma or a closing bracket. None if the member that it ends is a repeat."""
    parent, is_object, seen, _, digest, item, earlier, only_while, tentative = frame
    parts, count, open_items, rivals, member, head, _ = record
    whole = head + part
    if member := member or (whole and _hash(record, part).digest()):
        if item and (seen := seen.adding(member)) is frame.seen:
            return None
        digest = digest + int.from_bytes(member) if is_object else int.from_bytes(_digest(digest, member))
    if end != b"," and not (parent and parent.recorded):
        return parent, None
    rivals = rivals and rivals & ~earlier & parts.owners(whole) & parts.owners(end)
    parts = parts.adding(whole, open_items)
    if open_items := open_items & ~item:
        parts = parts.adding(end, open_items)
    if end != b",":
        return parent, Record(parts, count, open_items, rivals, _digest(digest, end))
    if item:
        earlier, item, count = earlier | item, 1 << count, count + 1
    frame = Frame(parent, is_object, seen, True, digest, item, earlier, only_while, tentative)
    return frame, Record(parts, count, open_items | item, rivals | earlier)


def _hash(record: Record, part: bytes) -> Any:
    whole = record.hashed.copy()
    whole.update(part)
    return whole


def _digest(before: int, data: bytes) -> bytes:
    return blake2b(b"\0" + before.to_bytes(24) + data, digest_size=16).digest()


def _follow(frame: Frame, record: Record, data: bytes, arrays: Arrays) -> tuple[Frame, Record]:
    """An array stops being unique once the text has left every option that makes it so."""
    chain, parent = [frame], frame.parent
    while parent and parent.tentative:
        chain.append(parent)
        parent = parent.parent
    for each in reversed(chain):
        mark = each.only_while and arrays.follow(each.only_while, data)
        if each.only_while and not mark:
            record = record._replace(open=record.open & ~each.item, rivals=record.rivals & ~each.earlier)
            each = each._replace(item=0, earlier=0)
        tentative = bool(mark or (parent and parent.tentative))
        parent = frame = each._replace(parent=parent, only_while=mark, tentative=tentative)
    return frame, record


def key_rivals(scan: JsonScanner) -> Rivals | None:
    """For the current or next key, if there are any."""
    if scan.frame is None or (scan.key is None and not scan.wants_key):
        return None
    seen, begun = scan.frame.seen, scan.key or b""
    return Rivals(seen, begun, 1, scan.record is None) if seen.has_start(begun) else None


def item_rivals(scan: JsonScanner) -> Rivals | None:
    """For the current part of the open items, if there are any."""
    frame, record = scan.frame, scan.record
    if not (frame and record and record.rivals):
        return None
    part = record.head + scan.part
    starts = [part]
    if digits := _significant(scan.number):
        starts = [_by_digits(part, digits)]
        if len(digits) == _SURE_DIGITS:  # more may round a long number up: 1.99999999999999999 is 2
            starts.append(_by_digits(part, _significant(b"%d" % (int(digits) + 1))))
    for start in starts:
        if not start or record.parts.has_start(start, record.rivals):
            alone = bool(frame.item) and not frame.tentative and not (frame.parent and frame.parent.recorded)
            return Rivals(record.parts, start, record.rivals, alone)
    return None


def at_risk(scan: JsonScanner) -> bool:
    return bool(key_rivals(scan) or item_rivals(scan))


def against_all(scan: JsonScanner) -> JsonScanner:
    """As if the open items could still equal any other."""
    if (record := scan.record) is None:
        return scan
    return scan._replace(record=record._replace(rivals=((1 << record.items) - 1) & ~record.open))


def _by_digits(part: bytes, digits: bytes) -> bytes:
    return _DIGITS_FOLLOW + part + _DIGITS_FOLLOW + digits


def _canonical_number(written: bytes) -> bytes:
    """Equal for the numbers that Python's `json` reads as equal: 1 and 1.0, but not two long integers."""
    if written.lstrip(b"-").isdigit():
        return written if written != b"-0" else b"0"
    value = float(written)
    return (str(int(value)) if value.is_integer() else repr(value).replace("inf", "1e999")).encode()


def _significant(number: bytes) -> bytes:
    return _MANTISSA.match(number)[0].translate(None, b"-.").lstrip(b"0")[:_SURE_DIGITS].rstrip(b"0")  # type: ignore[index]
