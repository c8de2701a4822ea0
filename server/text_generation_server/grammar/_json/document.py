"""Finds what a `$ref` points to, inside the one document. Nothing is ever fetched."""

import json
import re
from typing import Any, NamedTuple, NoReturn
from urllib.parse import unquote, urljoin

from .._errors import GrammarError, brief

# What the root is called until an $id says otherwise. `urljoin` needs a scheme that it knows.
_ROOT_URI = "file:///schema"
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
MAP_KEYWORDS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)
SCHEMA_KEYWORDS = frozenset(
    {
        *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
        *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    }
)
_DRAFT = re.compile(r"draft-0(\d)|draft/(2019|2020)")


class SchemaLocation(NamedTuple):
    """A value in the document, its JSON pointer, the URI that references in it start from, and its draft."""

    value: Any
    pointer: str
    base: str
    draft: int

    def where(self, keyword: str = "") -> str:
        pointer = self.pointer[-200:].encode(errors="backslashreplace").decode()
        return f'"{keyword}" at {pointer}' if keyword else pointer


class Document:
    def __init__(self, text: str) -> None:
        try:
            root = json.loads(text, parse_constant=_refuse_constant)
        except ValueError as error:
            raise GrammarError(f"the schema is not valid JSON: {error}") from None
        if (draft := _named_draft(root, 2020)) < 4:
            raise GrammarError('"$schema" at # names a draft before 4, which is not supported')
        self.root = _location(root, "#", _ROOT_URI, draft)
        self._named: dict[str, SchemaLocation] = {}
        self._dynamic: dict[str, dict[str, SchemaLocation]] = {}  # by anchor, then by resource

    def child(self, parent: SchemaLocation, key: str | int) -> SchemaLocation:
        step = str(key).replace("~", "~0").replace("/", "~1")
        return _location(parent.value[key], f"{parent.pointer}/{step}", parent.base, parent.draft)

    def resolve(self, reference: str, origin: SchemaLocation) -> SchemaLocation:
        address, _, fragment = reference.partition("#")
        uri, fragment = _join(origin.base, address), unquote(fragment)
        if fragment and not fragment.startswith("/"):
            location, steps = self._find(f"{uri}#{fragment}"), []
        else:
            location, steps = self.root if uri == self.root.base else self._find(uri), fragment.split("/")[1:]
        if location is None and uri != origin.base:
            raise GrammarError(f'{brief(reference)} is remote and is never fetched; copy it into "$defs"')
        for step in steps:
            location = location and self._step(location, step.replace("~1", "/").replace("~0", "~"))
        if location is None:
            raise GrammarError(f"{brief(reference)} points to nothing in this schema")
        return location

    def resolve_dynamic(self, reference: str, origin: SchemaLocation) -> SchemaLocation:
        """For `$dynamicRef` and `$recursiveRef`, where the target is the same along every path."""
        location = self.resolve(reference, origin)
        anchor = reference.partition("#")[2]
        if _dynamic_anchor(location.value) != anchor:
            return location
        self._find("")
        candidates = self._dynamic.get(anchor, {})
        if self.root.base not in candidates and len(candidates) > 1:
            raise GrammarError('a target that depends on the path taken to it is not supported; use "$ref"')
        return candidates.get(self.root.base, location)

    def _step(self, location: SchemaLocation, key: str) -> SchemaLocation | None:
        if isinstance(location.value, dict) and key in location.value:
            return self.child(location, key)
        if (
            isinstance(location.value, list)
            and key.isdecimal()
            and len(key) < 10
            and int(key) < len(location.value)
        ):
            return self.child(location, int(key))
        return None

    def _find(self, uri: str) -> SchemaLocation | None:
        if not self._named:
            # Under an unknown keyword an identifier is not one. It serves only if no real one does.
            unknown: list[SchemaLocation] = []
            self._index(self.root, unknown)
            for location in unknown:
                self._index(location, unknown)
        return self._named.get(uri)

    def _index(self, location: SchemaLocation, unknown: list[SchemaLocation], is_map: bool = False) -> None:
        value = location.value
        if isinstance(value, list):
            for index in range(len(value)):
                self._index(self.child(location, index), unknown)
        elif isinstance(value, dict):
            self._named.setdefault(location.base, location)
            if (dynamic := _dynamic_anchor(value)) is not None:
                self._dynamic.setdefault(dynamic, {}).setdefault(location.base, location)
            for anchor in (
                value.get("$anchor"),
                dynamic,
                _identifier(value, location.draft).partition("#")[2],
            ):
                if anchor and isinstance(anchor, str):
                    self._named.setdefault(f"{location.base}#{anchor}", location)
            for key in (key for key, part in value.items() if isinstance(part, dict | list)):
                if is_map or key in SCHEMA_KEYWORDS or key in MAP_KEYWORDS:
                    self._index(self.child(location, key), unknown, not is_map and key in MAP_KEYWORDS)
                elif key not in _DATA_KEYWORDS:
                    unknown.append(self.child(location, key))


def _location(value: Any, pointer: str, base: str, draft: int) -> SchemaLocation:
    if isinstance(value, dict):
        if "$schema" in value:  # an earlier draft would only ignore more
            draft = max(draft, _named_draft(value, draft))
        if (name := _identifier(value, draft)) and (draft > 7 or "$ref" not in value or pointer == "#"):
            base = _join(base, name.partition("#")[0])
    return SchemaLocation(value, pointer, base, draft)


def _named_draft(schema: Any, default: int) -> int:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    found = _DRAFT.search(uri) if isinstance(uri, str) else None
    return int(found[1] or found[2]) if found else default


def _identifier(schema: dict[str, Any], draft: int) -> str:
    name = schema.get("id" if draft == 4 else "$id")
    return name if isinstance(name, str) else ""


def _dynamic_anchor(schema: Any) -> str | None:
    if not isinstance(schema, dict):
        return None
    anchor = "" if schema.get("$recursiveAnchor") is True else schema.get("$dynamicAnchor")
    return anchor if isinstance(anchor, str) else None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:
        raise GrammarError(f"{brief(address)} is not a URI") from None
