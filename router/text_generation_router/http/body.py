"""Reads a request's body, and says which field is wrong with it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from text_generation_router.errors import InvalidRequest, MalformedBody

_MAX_DEPTH = 200  # the parser's
_MAX_DIGITS = 4000  # a little below the parser's
_MAX_SEARCHED_BYTES = 2**20  # for a field to blame; the parser itself gives only a line and a column
_SURROGATE = re.compile("[\ud800-\udfff]")
# What pydantic adds to a path to name one option of a union.
_OPTION = re.compile(r"(constrained-)?(str|int|float|bool)|[a-z-]+\[.*|\[key\]|(?:[A-Z][a-z]+){2,}")

_Model = TypeVar("_Model", bound=BaseModel)
_Path = tuple[str | int, ...]


def as_utf8(body: bytes) -> bytes:
    if not body.startswith(b'{"'):
        with suppress(UnicodeError):  # Windows tools write a BOM, and some of them UTF-16
            return body.decode(json.detect_encoding(body)).encode()
    return body


def parse_body(model: type[_Model], body: bytes) -> _Model:
    try:
        return model.model_validate_json(body)
    except ValidationError as invalid:
        errors = invalid.errors(include_input=False, include_url=False)
    if errors[0]["type"] == "json_invalid":
        raise _malformed(body, errors[0]["msg"])
    # For a union, the option that got furthest is the one that the client meant.
    field = tuple(takewhile(_is_field, errors[0]["loc"]))
    error = max((e for e in errors if _path(e)[: len(field)] == field), key=_closeness)
    name = _name(_path(error))
    raise InvalidRequest(f"`{name}`: {error['msg'].removeprefix('Value error, ')}", name)


def _is_field(step: str | int) -> bool:
    return isinstance(step, int) or not _OPTION.fullmatch(step)


def _path(error: ErrorDetails) -> _Path:
    return tuple(filter(_is_field, error["loc"]))


def _closeness(error: ErrorDetails) -> tuple[int, bool, bool]:
    return len(_path(error)), error["type"] != "missing", not error["type"].endswith("_type")


def _name(path: _Path) -> str:
    return ".".join(map(str, path))[:200].encode(errors="backslashreplace").decode() or "body"


def _malformed(body: bytes, reason: str) -> MalformedBody:
    if "recursion limit" in reason:
        return MalformedBody(f"the body is nested more than {_MAX_DEPTH} levels deep")
    if len(body) <= _MAX_SEARCHED_BYTES:
        with suppress(ValueError, RecursionError):
            value = json.loads(body, parse_int=lambda digits: ... if len(digits) > _MAX_DIGITS else 0)
            for path, fault in _faults(value, ()):
                return MalformedBody(f"`{_name(path)}` {fault}", _name(path))
    return MalformedBody(reason)


def _faults(value: Any, path: _Path) -> Iterator[tuple[_Path, str]]:
    if value is ...:
        yield path, f"is a number of more than {_MAX_DIGITS} digits"
    elif isinstance(value, str) and _SURROGATE.search(value):
        yield path, "holds a lone surrogate, which is not text"
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _faults(key, path)
            yield from _faults(item, (*path, key))
