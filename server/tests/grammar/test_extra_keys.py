import random

import pytest
from grammar_helpers import accepts, build, walks
from schema_helpers import parse, random_schema, random_value, spell, validator

from text_generation_server.grammar import GrammarError

LISTED = {"type": "object", "properties": {"a": {"type": "integer"}}}
EXTRA = '{"a": 1, "z": 2}'


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        (LISTED, False),
        (LISTED | {"required": ["a"]}, False),
        ({"$ref": "#/$defs/A", "$defs": {"A": LISTED}}, False),
        ({"anyOf": [LISTED, {"type": "null"}]}, False),
        ({"allOf": [LISTED, {"properties": {"b": {}}}]}, False),
        (LISTED | {"additionalProperties": False}, False),
        (LISTED | {"additionalProperties": True}, True),
        (LISTED | {"additionalProperties": {}}, True),
        (LISTED | {"additionalProperties": {"type": "integer"}}, True),
        (LISTED | {"patternProperties": {"^z": {"type": "integer"}}}, True),
        (LISTED | {"required": ["z"]}, True),
        (LISTED | {"minProperties": 2}, True),
        ({"allOf": [LISTED, {"properties": {"z": {}}}]}, True),
        ({"type": "object"}, True),
        ({}, True),
    ],
)
def test_when_an_unlisted_key_is_allowed(schema, allowed):
    assert accepts(build("json", schema, extra_keys=False), EXTRA) == allowed


@pytest.mark.parametrize("options", [{}, {"extra_keys": True}, {"extra_keys": None}])
def test_by_default_the_schema_alone_decides(options):
    assert not accepts(build("json", LISTED, extra_keys=False), EXTRA)
    assert accepts(build("json", LISTED, **options), EXTRA)


def test_each_nested_object_decides_for_itself():
    inner = {"shut": {"type": "array", "items": LISTED}, "open": LISTED | {"additionalProperties": True}}
    grammar = build("json", {"properties": inner}, extra_keys=False)
    assert accepts(grammar, f'{{"shut": [{{"a": 1}}], "open": {EXTRA}}}')
    assert not accepts(grammar, f'{{"shut": [{EXTRA}]}}')


def test_the_option_must_be_a_boolean():
    with pytest.raises(GrammarError, match="extra_keys must be true or false"):
        build("json", LISTED, extra_keys="no")


def test_no_invalid_text_is_let_in():
    rng, checked = random.Random(0), 0
    for _ in range(60):
        schema = {"type": "object", "properties": {"a": random_schema(rng, 1, True)}}
        schema[rng.choice(["anyOf", "oneOf", "allOf"])] = [random_schema(rng, 2) for _ in range(2)]
        try:
            grammar = build("json", schema, extra_keys=False)
        except GrammarError:
            continue
        accepted = [text for _ in range(30) if accepts(grammar, text := spell(random_value(rng)))]
        for text in accepted + walks(grammar, count=6, steps=2000):
            assert validator(schema).is_valid(parse(text)), (schema, text)
            checked += 1
    assert checked > 100
