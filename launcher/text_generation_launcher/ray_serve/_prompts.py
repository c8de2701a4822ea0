"""The text that a request is routed by."""

import json
from collections.abc import Iterator
from typing import Any

_CHARACTERS = 65536  # that routing looks at
_MOST_PARSED_BYTES = 2**18  # the parser holds up every stream, and runs before any check of the key
_KEYS = ("instances", "inputs", "prompt", "messages", "content", "text")


def prompt_of(body: bytes) -> str:
    """The start of the text, from any route's body. It is for the replica to refuse a malformed one."""
    if len(body) > _MOST_PARSED_BYTES:
        return body[:_CHARACTERS].decode("latin-1")  # a client writes each turn's history the same way
    text = ""
    try:
        for piece in _pieces(json.loads(body)):
            text += piece[: _CHARACTERS - len(text)]
            if len(text) == _CHARACTERS:
                break
    except (ValueError, RecursionError):
        return ""
    return text


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, int):  # a prompt may be token ids
        yield f"{value} "
    elif isinstance(value, list):
        for each in value:
            yield from _pieces(each)
    elif isinstance(value, dict):
        for key in _KEYS:
            yield from _pieces(value.get(key))
