"""Reads a body's JSON, within limits on the number of its values, their depth and their digits.

A lone surrogate, which JavaScript leaves where it cuts an emoji in two, becomes U+FFFD, as do the first bytes
of an emoji in UTF-8.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from json.decoder import scanstring  # type: ignore[attr-defined]
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

from text_generation_router.errors import BodyTooLarge, MalformedBody
from text_generation_router.throttling import account, pause

_MAX_DEPTH = 200  # so that no later recursion over a value, here or in a shard, runs out of stack
_MAX_DIGITS = 4300  # Python's own limit, as reading an integer takes quadratic time
_SLICE_CHARACTERS = 2**17  # counted in one go, with the GIL
_NATIVE_CHARACTERS, _NATIVE_MEMBERS = 2**24, 2**17  # parsed in one go, which takes up to 50 ms
_VALUE_BYTES = 32  # of text, which cost the router as much as one key or value
# Of a string. It never ends inside an escape, or between the two of a surrogate pair.
_PIECE = re.compile(r'(?:[^"\\]{1,256}+|(?:\\u[dD][89abAB]\w\w(?=\\u[dD][c-fC-F]))?\\u\w{4}|\\[^u]){1,1024}+')
_SURROGATE = re.compile("[\ud800-\udfff]")
_CUT_EMOJI = re.compile(rb"\xf0\x9f[\x80-\xbf]?+(?![\x80-\xbf])")
_MAX_CUTS = 10_000  # which are mended with the GIL
_LONG_NUMBER = object()  # stands in for one, until its field has been found

FieldPath = tuple[str | int, ...]


def load_json(body: bytes, max_values: int) -> Any:
    """Its values are added to the size of the request."""
    if b"\xf0" in body and json.detect_encoding(body).startswith("utf-8"):
        body = _CUT_EMOJI.sub("\ufffd".encode(), body, _MAX_CUTS)
    try:
        value = json.loads(body, cls=_BoundedDecoder, max_values=max_values)
    except UnicodeDecodeError as error:
        raise MalformedBody(f"the body is not text: {error}; send it in UTF-8") from None
    except ValueError as error:
        raise MalformedBody(f"Invalid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    return _checked(value)


def field_name(path: FieldPath) -> str:
    return ".".join(map(str, path))[:200] or "body"


class _BoundedDecoder(json.JSONDecoder):
    """`json.loads` hands it the text. Values are counted first, since time and memory go by their number."""

    def __init__(self, max_values: int) -> None:
        super().__init__(parse_int=_read_integer)
        self._max_values = max_values

    def decode(self, s: str, *args: Any) -> Any:
        limit = self._max_values
        values, members = _count(s, limit) if len(s) > min(limit, _NATIVE_MEMBERS) else (0, 0)
        if values > limit:
            raise BodyTooLarge(f"the body holds more than {limit} JSON values (--max-body-values)")
        if (len(s) > _NATIVE_CHARACTERS or members > _NATIVE_MEMBERS) and account().others_run():
            with suppress(_ForeignDigit):
                return _InterruptibleDecoder().decode(s)
        return super().decode(s, *args)


class _ForeignDigit(Exception):
    """Only the parser in Python takes the digits of other scripts. The native one says where they are."""


class _InterruptibleDecoder(json.JSONDecoder):
    """The parser in Python is far slower, but doesn't keep the GIL."""

    def __init__(self) -> None:
        super().__init__(
            parse_int=partial(_read_number, _read_integer),
            parse_float=partial(_read_number, float),
            object_pairs_hook=_as_object,
        )
        self.parse_string = _read_string
        self.scan_once = py_make_scanner(self)


def _read_number(read: Callable[[str], object], digits: str) -> object:
    if not digits.isascii():
        raise _ForeignDigit
    return read(digits)


def _read_string(text: str, at: int, strict: bool) -> tuple[str, int]:
    start, pieces = at, []
    try:
        while (found := _PIECE.match(text, at)) and text[(end := found.end()) : end + 1] != '"':
            pieces.append(scanstring(found[0] + '"', 0, strict)[0])
            at = end
            pause()
        last, end = scanstring(text, at, strict)
    except ValueError:
        scanstring(text, start, strict)  # which says where in the body the fault is
        raise
    return "".join([*pieces, last]), end


def _as_object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    pause()
    return {key: value for key, value in members}  # noqa: C416 (`dict` would keep the GIL)


def _read_integer(digits: str) -> object:
    return int(digits) if len(digits.lstrip("-")) <= _MAX_DIGITS else _LONG_NUMBER


def _count(text: str, limit: int) -> tuple[int, int]:
    """Its values, until they pass `limit`, and those of them that are members of objects.

    Each value but the outermost follows a comma or an opening bracket. An empty bracket counts too.
    """
    values, members, in_string, escape = 1, 0, False, ""
    for each in _slices(text):
        window = escape + each
        if "\\" in window:
            window = window.replace("\\\\", "").replace('\\"', "")
        escape = "\\" if window.endswith("\\") else ""
        pieces = window.split('"')
        syntax = "".join(pieces[in_string::2])
        members += syntax.count(":")
        if (values := values + sum(map(syntax.count, ",[{"))) > limit:
            break
        in_string ^= len(pieces) % 2 == 0
    return values, members


def _checked(root: Any) -> Any:
    """Level by level and without paths, which is several times faster than recursion."""
    level, has_surrogate, has_long_number, own = [root], False, False, account()
    for _ in range(_MAX_DEPTH + 1):
        own.size += _VALUE_BYTES * len(level)
        inner: list[Any] = []
        for value in level:
            if (kind := type(value)) is str:
                has_surrogate = has_surrogate or (
                    not value.isascii() and any(map(_SURROGATE.search, _slices(value)))
                )
            elif kind is list:
                inner += value
            elif kind is dict:
                inner += value
                inner += value.values()
            elif value is _LONG_NUMBER:
                has_long_number = True
        if not (level := inner):
            break
    else:
        raise _too_deep()
    if has_surrogate:
        root = _well_formed(root)
    if has_long_number:
        name = field_name(next(_long_numbers(root, ())))
        raise MalformedBody(f"`{name}` is a number of more than {_MAX_DIGITS} digits", name)
    return root


def _well_formed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_well_formed, value))
    if not isinstance(value, str) or value.isascii():
        return value
    return "".join([_SURROGATE.sub("\ufffd", each) for each in _slices(value)])


def _slices(text: str) -> Iterator[str]:
    return (text[at : at + _SLICE_CHARACTERS] for at in range(0, len(text), _SLICE_CHARACTERS))


def _long_numbers(value: Any, path: FieldPath) -> Iterator[FieldPath]:
    if value is _LONG_NUMBER:
        yield path
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _long_numbers(item, (*path, key))


def _too_deep() -> MalformedBody:
    return MalformedBody(f"the body is nested more than {_MAX_DEPTH} levels deep")
