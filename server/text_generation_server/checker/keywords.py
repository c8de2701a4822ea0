"""Finds the keys of a schema that have no effect, as a slip there lets any value through."""

from collections.abc import Iterator
from typing import Any

from text_generation_server.grammar._json._document import MAP_KEYWORDS, SCHEMA_KEYWORDS
from text_generation_server.grammar._json._reader import KEYWORDS

_ANNOTATIONS = (
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator", "id"),
)
_KNOWN = KEYWORDS.union(
    MAP_KEYWORDS, SCHEMA_KEYWORDS, _ANNOTATIONS, ("minContains", "maxContains", "nullable")
)


def unknown_keywords(schema: Any, pointer: str = "#") -> Iterator[str]:
    """Each with its place. Those that start with `$` or `x-` are taken to be meant."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from unknown_keywords(each, f"{pointer}/{index}")
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in SCHEMA_KEYWORDS:
                yield from unknown_keywords(value, f"{pointer}/{key}")
            elif key in MAP_KEYWORDS and isinstance(value, dict):
                for name, each in value.items():
                    yield from unknown_keywords(each, f"{pointer}/{key}/{name}")
            elif key not in _KNOWN and not str(key).startswith(("$", "x-")):
                yield f"{key!r} at {pointer}"
