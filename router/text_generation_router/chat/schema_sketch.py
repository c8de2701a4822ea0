"""Shows a JSON Schema to a model in few tokens: `{name: string, age?: integer (minimum: 0)}`.

The sketch looks like a TypeScript type, and is a third as long as the schema. A keyword that has no place
in it is listed as JSON, so nothing that the schema says is lost.
"""

import json
import re
from typing import Any

_DEFINITIONS = ("$defs", "definitions")
_SILENT = frozenset({"$schema", "$id", "$comment", "title", "discriminator", *_DEFINITIONS})
_MAX_DEPTH = 32
_MAX_LISTED = 100  # values of one enum; the grammar knows the rest


def sketch(schema: Any) -> str:
    lines = [_value(schema, 0)]
    for keyword in _DEFINITIONS if isinstance(schema, dict) else ():
        if isinstance(named := schema.get(keyword), dict):
            lines += [f"{name} = {_value(value, 0)}" for name, value in named.items()]
    return "\n".join(lines)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bare(word: str) -> str:
    """Quotes would cost more tokens than most words do, and the grammar supplies them."""
    return word if re.fullmatch(r"\w+", word) else _json(word)


def _value(schema: Any, depth: int) -> str:
    """The schema has not been checked yet, so any part may be of any type."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return "any" if schema is True else _json(schema)
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _SILENT}
    form = _form(rest, depth + 1)
    notes = [rest.pop("description")] if isinstance(rest.get("description"), str) else []
    notes += [f"{keyword}: {_json(value)}" for keyword, value in rest.items()]
    return f"{form} ({'; '.join(notes)})" if notes else form


def _form(rest: dict[str, Any], depth: int) -> str:
    """Removes from `rest` the keywords that it shows."""
    kind = rest.pop("type", None)
    if "const" in rest:
        return _json(rest.pop("const"))
    if isinstance(rest.get("enum"), list):
        values = rest.pop("enum")
        spell = _bare if all(isinstance(value, str) for value in values[:_MAX_LISTED]) else _json
        return "|".join([*map(spell, values[:_MAX_LISTED]), *["..."] * (len(values) > _MAX_LISTED)])
    if isinstance(rest.get("$ref"), str):
        return str(rest.pop("$ref")).rpartition("/")[2]
    if isinstance(kind, list):
        return " | ".join(_of_kind(each, rest, depth) for each in kind)
    if "properties" not in rest:
        for keyword, joint in (("anyOf", " | "), ("oneOf", " | "), ("allOf", " & ")):
            if isinstance(rest.get(keyword), list):
                return joint.join(_value(option, depth) for option in rest.pop(keyword))
    return _of_kind(kind or ("object" if "properties" in rest else "any"), rest, depth)


def _of_kind(kind: Any, rest: dict[str, Any], depth: int) -> str:
    if kind == "array" and isinstance(rest.get("items"), dict):
        return f"[{_value(rest.pop('items'), depth)}, ...]"
    if kind in ("integer", "number") and "minimum" in rest and "maximum" in rest:
        return f"{kind} {_json(rest.pop('minimum'))}..{_json(rest.pop('maximum'))}"
    if kind != "object":
        return str(kind)
    properties = rest.pop("properties") if isinstance(rest.get("properties"), dict) else {}
    required = rest.pop("required") if properties and isinstance(rest.get("required"), list) else []
    required = dict.fromkeys(name for name in required if isinstance(name, str))
    properties = properties | {name: True for name in required if name not in properties}
    members = [
        f"{_bare(name)}{'' if name in required else '?'}: {_value(value, depth)}"
        for name, value in properties.items()
    ]
    others = rest.pop("additionalProperties", not properties)
    if others is not False:
        members.append(f"[key]: {_value(others, depth)}")
    return "{" + ", ".join(members) + "}"
