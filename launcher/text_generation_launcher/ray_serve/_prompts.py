"""The text that a request is routed by, and whose texts it is compared with."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

_CHARACTERS = 65536  # that routing looks at
_MOST_PARSED_BYTES = 2**18  # the parser holds up every stream, and runs before any check of the key
_KEYS = ("instances", "inputs", "prompt", "system", "instructions", "messages", "input", "content", "text")
# Inside a string, quotes are escaped, so a prompt's text can't match. No closing quote is asked for:
# overlong salts would each be read in vain, and not count towards the limit.
_SALT = re.compile(rb'"(?:cache_salt|extra_key)"\s*:\s*("(?:[^"\\]|\\.){0,8192})')
_ADAPTER = re.compile(rb'"(?:model|adapter_id)"\s*:\s*("(?:[^"\\]|\\.){0,1024})')
_MOST_SALTS = 16  # /vertex has one for each instance


def routing_scope(caller: bytes, body: bytes) -> str:
    """Which replica a prompt goes to can be told by its speed, so routing is kept apart as the caches are."""
    salts = [found[1] for found in islice(_SALT.finditer(body), _MOST_SALTS)]
    adapters = [found[1] for found in islice(_ADAPTER.finditer(body), _MOST_SALTS)]
    return hashlib.sha256(b"".join([caller, *salts, b"\0", *adapters])).hexdigest()[:32]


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
