"""A request's tools in one format: what the grammar of their calls is compiled from, and what reads those."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

from text_generation_proto.formats.tools import (
    FREE_HOLES,
    LITERAL_KINDS,
    NAME,
    ArgumentKinds,
    ToolFormat,
    kind_of,
)
from text_generation_proto.json_writer import dumps

# Where the APIs that have tools put a tool's schema.
TOOL_SCHEMA_KEYS = (
    "parameters",
    "arguments",
    "input_schema",
    "inputSchema",
    "parameters_json_schema",
    "schema",
)
CUSTOM_INPUT = "input"  # chat templates know only functions, so a custom tool is one with this one argument

_SAYING_NOTHING = frozenset({"type", "properties", "required", "title", "description", "$schema"})
_EVERY_KIND = frozenset(LITERAL_KINDS)
_MAX_FOLLOWED = 64  # subschemas that are read for one argument; past these, it may be of any kind


class CallSyntax(NamedTuple):
    """All that it takes to read a request's calls."""

    form: ToolFormat
    kinds: Mapping[str, ArgumentKinds]  # by tool, where the format has tags. The grammar keeps to them

    @classmethod
    def of(cls, form: ToolFormat, schemas: Mapping[str, dict[str, Any]]) -> Self:
        return cls(form, {name: _argument_kinds(schema) for name, schema in schemas.items() if form.tags})

    @classmethod
    @lru_cache(4)  # for the choices of one request
    def decode(cls, text: str) -> Self:
        fields = json.loads(text)
        kinds = {name: ArgumentKinds(*each) for name, each in fields["kinds"].items()}
        return cls(ToolFormat.from_dict(fields["form"]), kinds)

    def encode(self) -> str:
        return dumps({"form": self.form.to_dict(), "kinds": self.kinds})

    def grammar(
        self,
        schemas: Mapping[str, dict[str, Any]],
        check_keywords: bool,
        key_order: str | None,
        inputs: Mapping[str, dict[str, str]] | None = None,
        padded: bool = False,
    ) -> str:
        """What the grammar of calls is compiled from, given the parameters of each tool: a line of JSON
        for the syntax, and one for those.

        `inputs` has the `syntax` and `definition` of each custom tool's grammar. If `padded`, white space
        between calls may be longer, and may follow the last call too.
        """
        tools = {
            name: schema | {"additionalProperties": False} if has_no_parameters(schema) else schema
            for name, schema in schemas.items()
        }
        form = self.form.to_dict()
        if tags := self.form.tags:
            for quote, described in zip(tags.quotes, form["tags"]["quotes"], strict=True):
                described["stops"] = tags.stops(quote)
        described = form | {
            "name_hole": NAME,
            "holes": FREE_HOLES,
            "kinds": self.kinds,
            "inputs": {name: given | {"key": CUSTOM_INPUT} for name, given in (inputs or {}).items()},
            "check_keywords": check_keywords,
            "key_order": key_order or ("any" if self.form.sorts_keys else "required"),
            "padded": padded,
        }
        return f"{dumps(described)}\n{dumps(tools, ensure_ascii=False)}"


def has_no_parameters(schema: dict[str, Any]) -> bool:
    """Clients write that as an object with no properties, although such a schema allows any key."""
    return schema.keys() <= _SAYING_NOTHING and not schema.get("properties") and not schema.get("required")


def _argument_kinds(root: dict[str, Any]) -> ArgumentKinds:
    found: dict[str, frozenset[str]] = {}
    for schema in _alternatives(root, root):
        properties = schema.get("properties")
        for key, value in properties.items() if isinstance(properties, dict) else ():
            found[key] = found.get(key, frozenset()) | _kinds(value, root, [_MAX_FOLLOWED])
    by_pattern = root.get("patternProperties")
    others = [
        root.get("additionalProperties"),
        *(by_pattern.values() if isinstance(by_pattern, dict) else ()),
    ]
    return ArgumentKinds(
        {key: sorted(kinds) for key, kinds in found.items()},
        sorted(_kinds({"anyOf": others}, root, [_MAX_FOLLOWED])),
    )


def _alternatives(schema: Any, root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The schema, and those that it applies to the same value."""
    pending = [schema]
    for _ in range(_MAX_FOLLOWED):
        if pending and isinstance(schema := pending.pop(), dict):
            yield schema
            pending += [part for group in _groups(schema, root) for part in group]


def _kinds(schema: Any, root: dict[str, Any], left: list[int]) -> frozenset[str]:
    """Every kind of literal that the schema allows, and perhaps more."""
    left[0] -= 1
    if schema is False:
        return frozenset()
    if not isinstance(schema, dict) or left[0] < 0:
        return _EVERY_KIND
    kinds = _EVERY_KIND
    if isinstance(named := schema.get("type"), str | list):
        names = map(str, [named] if isinstance(named, str) else named)
        kinds &= {"number" if name == "integer" else name for name in names}
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        kinds &= set(map(kind_of, values))
    for group in _groups(schema, root):
        kinds &= frozenset().union(*(_kinds(part, root, left) for part in group))
    return kinds | {"null"} if schema.get("nullable") is True else kinds


def _groups(schema: dict[str, Any], root: dict[str, Any]) -> Iterator[list[Any]]:
    """Lists of subschemas. A value fits at least one of each list."""
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(parts := schema.get(keyword), list) and parts:
            yield from ([part] for part in parts) if keyword == "allOf" else [parts]
    if isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#/"):
        target: Any = root
        for step in pointer[2:].split("/"):
            target = target.get(step) if isinstance(target, dict) else None
        yield [target]
