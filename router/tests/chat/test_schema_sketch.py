import random

import pytest
from schema_helpers import random_schema, random_value

from text_generation_router.chat.schema_sketch import Sketch

STRING = {"type": "string"}


def sketch(schema):
    return Sketch(schema).text


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        (True, "any"),
        ({}, "any"),
        ({"type": "object"}, "{[key]: any}"),
        ({"type": "object", "additionalProperties": False}, "{}"),
        ({"properties": {"é": STRING, "b": {}}, "required": ["é"]}, "{é: string, b?: any}"),
        ({"properties": {"a": STRING}, "required": ["b"]}, "{a?: string, b: any}"),
        ({"properties": {"a": {}}, "additionalProperties": STRING}, "{a?: any, [key]: string}"),
        ({"properties": {"title": STRING}, "title": "Book"}, "{title?: string}"),
        ({"type": "array", "items": STRING, "uniqueItems": True}, "[string, ...] (uniqueItems: true)"),
        ({"type": "integer", "minimum": 1, "maximum": 5}, "integer 1..5 (rounded)"),
        ({"type": "number", "minimum": 0, "description": "Metres"}, "number >= 0 (Metres)"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "number > 0 <= 1"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, "number >= 0 (exclusiveMinimum: true)"),
        ({"type": "integer", "multipleOf": 5}, "integer (rounded; multiple of 5)"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "integer (rounded) | null"),
        ({"type": ["null", "integer"]}, "null | integer (rounded)"),
        ({"enum": ["integer", "text"]}, "integer|text"),
        ({"type": "string", "format": "date"}, '"YYYY-MM-DD"'),
        ({"type": ["string", "null"], "format": "time"}, '"hh:mm:ssZ" (24h) | null'),
        ({"type": "integer", "format": "date"}, "integer (rounded; format: date)"),
        ({"type": "string", "format": "email"}, "string (format: email)"),
        ({"type": "string", "pattern": r"^\d{5}$"}, r"string (pattern: ^\d{5}$)"),
        ({"type": "string", "pattern": r"\d\d:\d\d"}, r'"hh:mm" (24h) (pattern: \d\d:\d\d)'),
        ({"type": ["string", "null"]}, "string | null"),
        ({"anyOf": [STRING, {"const": 1}]}, "string | 1"),
        ({"type": "string", "enum": ["a", "b c", ""]}, 'a|"b c"|""'),
        ({"enum": ["1", 1]}, '"1"|1'),
        ({"properties": {"a: b": STRING}}, '{"a: b"?: string}'),
        (
            {"$ref": "#/$defs/Tree", "$defs": {"Tree": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}},
            "Tree\nTree = [Tree, ...]",
        ),
    ],
)
def test_examples(schema, shown):
    assert sketch(schema) == shown


def test_a_long_enum_is_shortened():
    assert sketch({"enum": list(range(5000))}).endswith("98|99|...")


def test_a_deep_schema_keeps_its_innermost_description():
    schema = {"description": "innermost"}
    for _ in range(200):
        schema = {"type": "array", "items": schema}
    assert "innermost" in sketch(schema)


def test_keywords_of_the_wrong_type_are_survived():
    rng = random.Random(0)
    keywords = [
        "type",
        "enum",
        "$ref",
        "$defs",
        "properties",
        "required",
        "items",
        "anyOf",
        "minimum",
        "format",
        "pattern",
    ]
    for _ in range(1000):
        schema = random_schema(rng)
        wrong = {keyword: random_value(rng) for keyword in rng.sample(keywords, 3)}
        schema = (schema if isinstance(schema, dict) else {}) | wrong | {"description": "kept"}
        assert "kept" in sketch(schema) and "kept" in Sketch(schema, optional_apart=True).text, schema
