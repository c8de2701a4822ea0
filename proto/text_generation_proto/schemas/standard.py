"""Mends each subschema's own keywords: blanks, names of types, and `required` on a property."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from text_generation_proto.json_writer import dumps

from .references import Subschemas
from .type_names import JSON_TYPES, Schema, TypeNames

_MAX_TEXT = 2**22  # characters of a schema in a string
_COMBINING = ("allOf", "anyOf", "oneOf")
# Beside null, what exporters write for a keyword that is not set. PHP and Lua have one empty collection.
_EMPTY: dict[str, tuple[Any, ...]] = {
    "required": ({},),
    **dict.fromkeys(_COMBINING, ([], {})),
    "patternProperties": ([],),
    "type": ([], ""),
}
_DEFINING = frozenset({*_COMBINING, "type", "enum", "$ref", "properties", "items"})
_DRAFT_3_ONLY = frozenset({"extends", "disallow", "divisibleBy"})
_SHORTEST = {"date": 10, "time": 9, "date-time": 20, "uuid": 36, "duration": 3}


def with_standard_schema(field: Mapping[str, Any], names: TypeNames | None = None) -> dict[str, Any]:
    """For a `grammar` or a `response_format`, wherever its spelling has the schema."""
    mended, names = dict(field), names or TypeNames()
    for key, value in field.items():
        if key == "schema" or (key == "value" and field.get("type") in ("json", "json_object")):
            mended[key] = _as_text(value, names) if isinstance(value, str) else standard_schema(value, names)
        elif key in ("value", "json_schema") and isinstance(value, Mapping):
            mended[key] = with_standard_schema(value, names)
    return mended


def standard_schema(schema: Any, names: TypeNames | None = None, of_tool: bool = False) -> Any:
    """A new schema, which equals the given one if that is standard. One request's schemas share `names`."""
    names = names or TypeNames()
    found = Subschemas(root := _copy(schema), lambda each: _mend(each, names))
    for each, flagged in [(each, _flagged(each, found)) for each in found.all]:
        if _flag(each) is not None:
            del each["required"]
        if flagged and isinstance(listed := each.setdefault("required", []), list):
            already = {name for name in listed if isinstance(name, str)}
            listed += [name for name in flagged if name not in already]
        if of_tool and each.get("default", 0) is None and ("enum" in each or "oneOf" in each):
            del each["default"]  # gpt-oss's chat template fails on it, and it restricts nothing
    is_draft_3 = found.all and "draft-03" in str(root.get("$schema"))
    if is_draft_3 and all(map(_DRAFT_3_ONLY.isdisjoint, found.all)):
        root["$schema"] = "http://json-schema.org/draft-04/schema#"
    found.leave_out_lost(of_tool)
    return root


def _as_text(text: str, names: TypeNames) -> str:
    with suppress(ValueError, RecursionError):
        if len(text) <= _MAX_TEXT:
            given = json.loads(text, object_hook=lambda each: each)  # in which other threads get their turn
            if (mended := standard_schema(given, names)) != given:
                return dumps(mended)
    return text


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return list(map(_copy, value)) if isinstance(value, list | tuple) else value


def _mend(schema: Schema, names: TypeNames) -> None:
    _drop_blanks(schema)
    if schema.get("properties") == []:
        schema["properties"] = {}
    for keyword in ("anyOf", "oneOf"):
        for option in options if isinstance(options := schema.get(keyword), list) else ():
            is_bare = isinstance(option, dict) and option.keys() <= {"type", "title", "description"}
            if is_bare and option.get("type", "") is None:  # as YAML reads `type: null`
                option["type"] = "null"
    given = schema.get("type", "null")
    if given in JSON_TYPES or (isinstance(given, list) and all(each in JSON_TYPES for each in given)):
        return
    if (meant := names.read(given)) is None or ("anyOf" in meant and "anyOf" in schema):
        return
    meant = _copy(meant)
    if "type" in meant:
        schema["type"] = meant["type"]
    else:
        del schema["type"]
    if "format" in meant and not _leaves_room(schema, meant["format"]):
        del meant["format"]
    schema |= meant | schema  # what is spelt out stands


def _drop_blanks(schema: Schema) -> None:
    blanks = [
        key
        for key, value in schema.items()
        if (value is None and key not in ("const", "default")) or value in _EMPTY.get(key, ())
    ]
    kind = schema.get("type")
    is_never_null = isinstance(kind, str) and kind in JSON_TYPES and kind != "null"
    fills_every_keyword = not _DEFINING.isdisjoint(blanks) or (blanks and is_never_null)
    for key in blanks:
        del schema[key]
    if fills_every_keyword:  # so these are blanks too, although the standard gives them a meaning
        if schema.get("enum") == []:
            del schema["enum"]
        if schema.get("const", 0) is None and not _DEFINING.isdisjoint(schema):
            del schema["const"]


def _leaves_room(schema: Schema, form: str) -> bool:
    """Whether the schema says nothing else about how a date or the like is written."""
    most = schema.get("maxLength")
    is_short = isinstance(most, int | float) and most < _SHORTEST[form]
    return not is_short and schema.keys().isdisjoint(("enum", "const", "pattern"))


def _flag(schema: Any) -> bool | None:
    """Draft 3's `required`, which stands on the property."""
    value = schema.get("required") if isinstance(schema, dict) else None
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


def _flagged(schema: Schema, found: Subschemas) -> list[str]:
    """The properties that call themselves required, or whose definitions do."""
    properties = schema.get("properties")
    return [
        name
        for name, each in (properties.items() if isinstance(properties, dict) else ())
        if (_flag(found.targets.get(id(each))) if _flag(each) is None else _flag(each))
    ]
