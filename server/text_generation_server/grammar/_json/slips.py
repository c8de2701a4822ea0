"""Tells a key that was meant as a keyword, and would let any value through, from an annotation."""

import re
from functools import lru_cache
from typing import Any

from .._errors import GrammarError, brief
from .document import SchemaLocation

_NUMBER, _SCHEMA = (int, float), (dict, bool)
# The keywords that restrict values, and the types of their own.
_VALUE_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("minimum", "maximum", "multipleOf", "minLength", "maxLength"), _NUMBER),
    **dict.fromkeys(("minItems", "maxItems", "minContains", "maxContains"), _NUMBER),
    **dict.fromkeys(("minProperties", "maxProperties"), _NUMBER),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMBER, bool)),
    **dict.fromkeys(("pattern", "format", "$ref", "$dynamicRef", "$recursiveRef"), (str,)),
    **dict.fromkeys(("required", "enum", "allOf", "anyOf", "oneOf", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties", "propertyNames", "contains"), (dict,)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), (dict,)),
    **dict.fromkeys(("not", "if", "then", "else"), (dict,)),
    **dict.fromkeys(("additionalProperties", "additionalItems"), _SCHEMA),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems"), _SCHEMA),
    **dict.fromkeys(("uniqueItems", "nullable"), (bool,)),
    "type": (str, list),
    "items": (dict, list),
    "const": (*_NUMBER, str, bool),
}
_ANNOTATIONS = (
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator", "id", "definitions"),
    *("$schema", "$id", "$defs", "$comment", "$anchor", "$dynamicAnchor", "$recursiveAnchor"),
)
KNOWN_KEYS = frozenset({*_VALUE_TYPES, *_ANNOTATIONS})
_WRAPPING = ("schema", "json_schema", "parameters", "input_schema")
_WORDS = frozenset({"cost", "formal", "formats", "them"})  # near a keyword, but words of their own
_MEANT = re.compile(r"[_@/]|x-")  # how authors mark their own keys, and keywords that they have turned off
_SEPARATORS = re.compile(r"[\W_]+")
_FOLDED = {keyword: _SEPARATORS.sub("", keyword).lower() for keyword in _VALUE_TYPES}
_LONG = 13  # letters from which a keyword may have two slips


def check_slips(location: SchemaLocation) -> None:
    check_unwrapped(location)
    schema = location.value
    for key, value in schema.items():
        if key in KNOWN_KEYS:
            continue
        if keyword := likely_keyword(key, schema):
            raise GrammarError(f'{brief(key)} at {location.where()} is no keyword; did you mean "{keyword}"?')
        if location.pointer == "#" and _is_schema(value) and not _is_schema(schema) and not _MEANT.match(key):
            raise GrammarError(
                f'{brief(key)} at # is no keyword; if it is a property, put it in "properties"'
            )


def check_unwrapped(location: SchemaLocation) -> None:
    """Refuses OpenAI's `{name, schema, strict}` and its kin, which as schemas allow everything."""
    schema = location.value
    if isinstance(schema, dict) and schema.keys() & _VALUE_TYPES.keys() <= {"type"}:
        for key in _WRAPPING:
            if _is_schema(inner := schema.get(key)) or (isinstance(inner, dict) and "schema" in inner):
                raise GrammarError(
                    f'"{key}" at {location.where()} is no keyword, so this is a wrapper around a schema; '
                    f'give only the value of "{key}"'
                )


def likely_keyword(key: str, schema: dict[str, Any]) -> str | None:
    """The keyword that an unknown key resembles, if the schema lacks it and the value would suit it."""
    if len(key) > 40 or _MEANT.match(key) or key in _WORDS:
        return None
    kind: type = type(schema[key])
    keyword = _nearest(key, kind)
    return None if keyword in schema else keyword


@lru_cache(1024)  # a schema repeats its few annotations on every property
def _nearest(key: str, kind: type) -> str | None:
    word = _SEPARATORS.sub("", key).lower().removeprefix("inclusive")
    for slips in range(3):
        for keyword, meant in _FOLDED.items():
            most = 2 if len(meant) >= _LONG else 1 if len(meant) > 3 and word[:1] == meant[0] else 0
            if slips <= most and kind in _VALUE_TYPES[keyword] and _within(word, meant, slips):
                return keyword
    return None


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict) and not _VALUE_TYPES.keys().isdisjoint(value)


def _within(a: str, b: str, slips: int) -> bool:
    """A slip is a letter too many, too few or wrong, or two that have changed places."""
    if a == b or not slips or abs(len(a) - len(b)) > slips:
        return a == b
    while a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    rests = (a[1:], b), (a, b[1:]), (a[1:], b[1:]), (a[1::-1] + a[2:], b)
    return any(_within(*pair, slips - 1) for pair in rests)
