"""Checks and reads the values of keywords, as far as they hold no subschema."""

import math
from collections.abc import Iterator
from typing import Any

from .._errors import GrammarError, brief
from .._ir.expr import MAX_REPEAT, MAX_REQUIRED_LENGTH
from .document import SchemaLocation
from .shapes import (
    ARRAY,
    EVERYTHING,
    NUMBER,
    OBJECT,
    STRING,
    WORD,
    Number,
    Shape,
    Word,
    check_comparable,
    exact,
)

TYPES: dict[str, Shape] = {
    "null": Word(frozenset({"null"})),
    "boolean": Word(frozenset({"true", "false"})),
    "integer": Number(integer=True),
    "number": NUMBER,
    "string": STRING,
    "array": ARRAY,
    "object": OBJECT,
}
_NOUNS: dict[type, str] = {str: "a string", list: "an array", dict: "an object", bool: "true or false"}


def read_types(location: SchemaLocation) -> tuple[Shape, ...]:
    if "type" not in location.value:
        return EVERYTHING
    value = location.value["type"]
    names = value if isinstance(value, list) and value else [value]
    for name in names:
        if not isinstance(name, str) or name not in TYPES:
            raise keyword_error(location, "type", f"unknown type {brief(name)}; use {', '.join(TYPES)}")
    if location.value.get("nullable") is True:
        names = [*names, "null"]
    elif len(names) == 1:
        return (TYPES[names[0]],)
    shapes = {type(shape): shape for name, shape in TYPES.items() if name in names}
    if "null" in names and "boolean" in names:
        shapes[Word] = WORD
    return tuple(shapes.values())


def read_range(location: SchemaLocation) -> Shape:
    schema = location.value
    low, high, step = NUMBER.low, NUMBER.high, None

    def bounds(keyword: str, exclusive: str) -> Iterator[tuple[float, bool]]:
        if keyword in schema:
            yield (
                read_number(schema[keyword], location, keyword),
                schema.get(exclusive) is True,
            )  # draft 4's flag
        if not isinstance(schema.get(exclusive, False), bool):
            yield read_number(schema[exclusive], location, exclusive), True

    lows, highs = [*bounds("minimum", "exclusiveMinimum")], [*bounds("maximum", "exclusiveMaximum")]
    check_comparable(bound for bound, _ in lows + highs)
    for bound, left_out in lows:
        low = max(low, (bound, left_out))
    for bound, left_out in highs:
        high = min(high, (bound, not left_out))
    if (
        "multipleOf" in schema
        and (step := exact(read_number(schema["multipleOf"], location, "multipleOf"))) <= 0
    ):
        raise keyword_error(location, "multipleOf", "must be above 0")
    return Number(low=low, high=high, step=step)


def read_sizes(location: SchemaLocation, least: str, most: str) -> tuple[int, float]:
    schema = location.value
    if least not in schema and most not in schema:
        return 0, math.inf
    for keyword in (least, most):
        if keyword in schema and (read_number(value := schema[keyword], location, keyword) < 0 or value % 1):
            raise keyword_error(location, keyword, f"must be a whole number, 0 or more, not {brief(value)}")
    if schema.get(least, 0) > MAX_REQUIRED_LENGTH:
        raise keyword_error(location, least, f"may be at most {MAX_REQUIRED_LENGTH}")
    # No answer is long enough to reach a larger maximum.
    reachable = schema.get(most, math.inf) < MAX_REPEAT
    return int(schema.get(least, 0)), int(schema[most]) if reachable else math.inf


def read_number(value: Any, location: SchemaLocation, keyword: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise keyword_error(location, keyword, f"must be a number, not {brief(value)}")
    if abs(value) > 1.7976931348623157e308:
        raise keyword_error(location, keyword, "a number may be no larger than a double")
    return value


def read_names(value: Any, location: SchemaLocation, keyword: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise keyword_error(location, keyword, f"expected an array of strings, not {brief(value)}")
    return tuple(dict.fromkeys(value))


def check_entries(location: SchemaLocation, keyword: str, kind: type, limit: int, flag: str) -> None:
    if (count := len(expect(location, keyword, kind))) > limit:
        raise keyword_error(location, keyword, f"has {count} entries, and may hold at most {limit} ({flag})")


def expect(location: SchemaLocation, keyword: str, kind: type) -> Any:
    if not isinstance(value := location.value[keyword], kind):
        raise keyword_error(location, keyword, f"expected {_NOUNS[kind]}, not {brief(value)}")
    return value


def keyword_error(location: SchemaLocation, keyword: str, message: str) -> GrammarError:
    return GrammarError(f"{location.where(keyword)}: {message}")
