"""Checks a JSON Schema, and rewrites it into one that llguidance enforces exactly.

The result is built from scratch out of the keywords known here. Annotations, identifiers and
llguidance's own options never reach the engine, and every `$ref` points into a new `$defs`.
"""

import json
from typing import Any, NoReturn

from ._errors import GrammarError, brief
from ._expr import MAX_REPEAT, MAX_REQUIRED_LENGTH
from ._regex import range_budget, search_pattern
from ._regex_reader import Reading
from ._schema_length import DEFS, Schema, check_lengths
from ._schema_refs import Document, Place
from ._schema_values import FORMATS, UNWRITABLE, add_bound, constant, corrections, number

MAX_SCHEMA_DEPTH = 50  # subschemas inside subschemas; llguidance's JSON parser stops at 128 levels
MAX_SUBSCHEMAS = 50_000  # llguidance's own bound, checked before doing the work
MAX_PROPERTY_NAMES = 5000  # its time is quadratic in those of one object: about 3 s at this bound

_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    # Without \u a key has one spelling. With it, "\u0061" would pass as a new key beside a declared "a".
    "json_allowed_escapes": 'bfnrt"\\',
}
_TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
_UNSUPPORTED = frozenset(
    {
        *("not", "if", "contains", "uniqueItems", "propertyNames"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
        *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
    }
)
_NOUNS: dict[type, str] = {str: "a string", list: "an array", dict: "an object"}


def lower_schema(text: str, whitespace: str) -> str:
    """A schema, given as JSON, as llguidance rules."""
    if whitespace != "spaced":
        raise GrammarError(f"the whitespace {whitespace!r} is not supported")
    try:
        root = json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        raise GrammarError(f"the schema is not valid JSON: {error}") from None
    document = Document(root)
    if any(f"draft-0{draft}" in document.dialect for draft in range(4)):
        raise GrammarError('"$schema" names a draft before 4, which is not supported')
    return "start: %json " + json.dumps({**_Rewriter(document).run(), "x-guidance": _OPTIONS})


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


class _Located(GrammarError):
    """An error that already says where it is."""


class _Rewriter:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._ranges = range_budget()
        self._subschemas = 0
        self._names: set[str] = set()
        self._targets: list[Place] = []  # of references; an index is the name in the new $defs
        self._indexes: dict[str, int] = {}

    def run(self) -> dict[str, Any]:
        try:
            root = self._schema(self._document.root, 0)
            definitions: list[Schema] = []
            while len(definitions) < len(self._targets):
                definitions.append(self._schema(self._targets[len(definitions)], 0))
        except _Located as error:
            raise GrammarError(*error.args) from None
        if root is False:
            raise GrammarError("the schema is unsatisfiable: it is false")
        check_lengths(root, definitions, [_where(target) for target in self._targets])
        return {**({} if root is True else root), "$defs": dict(enumerate(definitions))}

    def _schema(self, place: Place, depth: int) -> Schema:
        if isinstance(place.value, bool):
            return place.value
        if not isinstance(place.value, dict):
            raise _Located(
                f"the schema at {_where(place)} must be an object or a boolean, not {brief(place.value)}"
            )
        self._subschemas += 1
        if depth > MAX_SCHEMA_DEPTH:
            raise _Located(f'schemas may be nested at most {MAX_SCHEMA_DEPTH} deep; use "$defs" and "$ref"')
        if self._subschemas > MAX_SUBSCHEMAS:
            raise _Located(f"a schema may hold at most {MAX_SUBSCHEMAS} subschemas")

        # llguidance reads keywords in groups that end at each applicator, and loses those that need one
        # from another group. So applicators go first or last, on the side that keeps the keys in order.
        before: dict[str, Any] = {}
        plain: dict[str, Any] = {}
        after: dict[str, Any] = {}
        for keyword in place.value:
            try:
                if applicator := self._applicator(keyword, place, depth):
                    (after if "properties" in plain else before).update(applicator)
                else:
                    self._keyword(keyword, place, depth, plain)
            except _Located:
                raise
            except GrammarError as error:
                raise _Located(f'"{keyword}" at {_where(place)}: {error}') from None
        for correction in corrections(plain):
            (before if "allOf" in before else after).setdefault("allOf", []).append(correction)
        rewritten = before | plain | after
        # llguidance leaves out an optional part that is false, but fails on a reference to false.
        return False if rewritten.get("$ref") is False else rewritten

    def _applicator(self, keyword: str, place: Place, depth: int) -> dict[str, Any]:
        value = place.value[keyword]
        match keyword:
            case "$ref":
                target = self._document.resolve(_expect(value, str), place)
                if target.value is False:
                    return {keyword: False}
                if target.pointer not in self._indexes:
                    self._indexes[target.pointer] = len(self._targets)
                    self._targets.append(target)
                return {keyword: f"{DEFS}{self._indexes[target.pointer]}"}
            case "const":
                return {keyword: constant(value)}
            case "enum":
                return {keyword: constant(_expect(value, list))}
            case "allOf" | "anyOf" | "oneOf":
                if not (options := self._list(keyword, place, depth)):
                    raise GrammarError("must not be empty")
                if keyword == "oneOf" and len(options) > 1:
                    options = list(map(_expanded, options))
                return {keyword: options}
        return {}

    def _keyword(self, keyword: str, place: Place, depth: int, out: dict[str, Any]) -> None:
        schema, value = place.value, place.value[keyword]
        match keyword:
            case "type":
                for name in value if isinstance(value, list) and value else [value]:
                    if name not in _TYPES:
                        raise GrammarError(f"unknown type {brief(name)}; use {', '.join(_TYPES)}")
                out[keyword] = value
            case "properties":
                self._declare(_expect(value, dict))
                out[keyword] = self._map(keyword, place, depth)
            case "required":
                self._declare(_expect(value, list))
                out[keyword] = value
            case "patternProperties":
                # In an open object, a key that misses the pattern escapes its schema: nothing may miss it
                # that a validator takes for a match.
                closed = schema.get("additionalProperties") is False
                reading = Reading.PORTABLE if closed else Reading.PYTHON
                out[keyword] = {}
                for pattern, rule in self._map(keyword, place, depth).items():
                    pattern = search_pattern(pattern, reading, self._ranges, UNWRITABLE)
                    twin = out[keyword].get(pattern)
                    out[keyword][pattern] = rule if twin is None else {"allOf": [twin, rule]}
            case "additionalProperties":
                out[keyword] = self._child(keyword, place, depth)
            case "items" | "prefixItems" if isinstance(value, list) or keyword == "prefixItems":
                old = "draft-0" in self._document.dialect or "2019-09" in self._document.dialect
                if "prefixItems" in out or (old and keyword == "prefixItems" and "items" in schema):
                    raise GrammarError('give positions in "prefixItems" (draft 2020-12) or "items", not both')
                out["prefixItems"] = self._list(keyword, place, depth)
            case "items":
                out["items"] = self._child(keyword, place, depth)
            case "additionalItems" if isinstance(schema.get("items"), list):
                out["items"] = self._child(keyword, place, depth)
            case "maxLength" | "maxItems" | "maxProperties":
                out[keyword] = min(_count(value), MAX_REPEAT)
            case "minLength" | "minItems" | "minProperties":
                out[keyword] = _count(value)
                if value > MAX_REQUIRED_LENGTH:
                    raise GrammarError(f"may be at most {MAX_REQUIRED_LENGTH}")
                required = {_expect(name, str) for name in _expect(schema.get("required", []), list)}
                if keyword == "minProperties" and value > len(required) + 1:  # a repeated key would count
                    raise GrammarError('may be at most one more than the keys in "required"; list more there')
            case "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum":
                add_bound(keyword, schema, out)
            case "multipleOf":
                if number(value) <= 0:
                    raise GrammarError("must be above 0")
                out[keyword] = constant(value)
            case "pattern":
                out[keyword] = search_pattern(_expect(value, str), Reading.PORTABLE, self._ranges, UNWRITABLE)
            case "format":
                if _expect(value, str) not in FORMATS:
                    raise GrammarError(
                        f"unknown format {brief(value)}; use {', '.join(FORMATS)} or a pattern"
                    )
                out[keyword] = value
            case "uniqueItems" if value is False:
                pass
            case _ if keyword in _UNSUPPORTED:
                raise GrammarError("this keyword is not supported; remove it, or state the rule without it")

    def _child(self, key: str | int, place: Place, depth: int) -> Schema:
        return self._schema(self._document.child(place, key), depth + 1)

    def _list(self, keyword: str, place: Place, depth: int) -> list[Schema]:
        holder = self._document.child(place, keyword)
        return [self._child(index, holder, depth) for index in range(len(_expect(holder.value, list)))]

    def _map(self, keyword: str, place: Place, depth: int) -> dict[str, Schema]:
        holder = self._document.child(place, keyword)
        return {key: self._child(key, holder, depth) for key in _expect(holder.value, dict)}

    def _declare(self, names: Any) -> None:
        self._names.update(constant(_expect(name, str)) for name in names)
        if len(self._names) > MAX_PROPERTY_NAMES:
            raise GrammarError(f"a schema may name at most {MAX_PROPERTY_NAMES} different properties")


def _where(place: Place) -> str:
    return place.pointer[-200:].encode(errors="backslashreplace").decode()


def _expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise GrammarError(f"expected {_NOUNS[kind]}, not {brief(value)}")
    return value


def _count(value: Any) -> int:
    if number(value) < 0 or value != int(value):
        raise GrammarError(f"must be a whole number, 0 or more, not {brief(value)}")
    return int(value)


def _expanded(option: Schema) -> Schema:
    """llguidance looks through a reference, as it must to tell options apart, only after another keyword."""
    if isinstance(option, dict) and list(option) == ["$ref"]:
        return {"type": [name for name in _TYPES if name != "integer"], **option}
    return option
