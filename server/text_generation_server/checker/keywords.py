"""Points out a schema's keys that have no effect. Compiling refuses those that resemble a keyword."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from text_generation_server.grammar.internal import KNOWN_KEYS, MAP_KEYWORDS, SCHEMA_KEYWORDS, likely_keyword
from text_generation_server.integrations._constraint import tool_schema

SCHEMA_TYPES = ("json", "json_object", "json_schema")


def slips(field: dict[str, Any]) -> Iterator[str]:
    """Those in the schemas of a `grammar` field whose form has been checked."""
    kind, value = field["type"], field["value"]
    if kind == "tools":
        for function in (tool["function"] for tool in value):
            for slip in _slips(tool_schema(function), "#"):
                yield f"in the tool {function['name']!r}, {slip}"
    elif kind in SCHEMA_TYPES:
        schema = value["schema"] if kind == "json_schema" else value
        if isinstance(schema, str):
            with suppress(ValueError):  # compiling refuses it
                schema = json.loads(schema)
        yield from _slips(schema, "#")


def _slips(schema: Any, pointer: str) -> Iterator[str]:
    """Keys that start with `$` or `x-` are taken to be meant."""
    if isinstance(schema, list):
        for index, each in enumerate(schema):
            yield from _slips(each, f"{pointer}/{index}")
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in SCHEMA_KEYWORDS:
                yield from _slips(value, f"{pointer}/{key}")
            elif key in MAP_KEYWORDS and isinstance(value, dict):
                for name, each in value.items():
                    yield from _slips(each, f"{pointer}/{key}/{name}")
            elif key == "type" and value is None:
                yield f"'type' at {pointer} has a bare null or nothing; the type \"null\" needs its quotes"
            elif not (key in KNOWN_KEYS or key.startswith(("$", "x-")) or likely_keyword(key, schema)):
                yield f"{key!r} at {pointer} is no keyword, so it is ignored"
