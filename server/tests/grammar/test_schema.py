import json
import random

import jsonschema
import pytest
from grammar_helpers import accepts, build, smollm2, walks

from text_generation_server.grammar import GrammarError

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
DRAFT_4 = "http://json-schema.org/draft-04/schema#"


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def check(schema, text):
    validator = jsonschema.validators.validator_for(schema)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


SCHEMAS = {
    "anything": {},
    "record": record(name={"type": "string", "maxLength": 5}, n=DIGIT, ok={"type": ["boolean", "null"]}),
    "open": {"type": "object", "properties": {"a": DIGIT}, "additionalProperties": {"type": "null"}},
    "lengths": {"type": "string", "minLength": 2, "maxLength": 3},
    "patterns": record(
        word={"type": "string", "pattern": "^[a-z]+$", "minLength": 2, "maxLength": 4},
        inside={"type": "string", "pattern": r"^x|\d\D$", "maxLength": 4},
        escaped={"type": "string", "pattern": r'^["\\\n/]\W\S.$'},
    ),
    "pattern keys": {"type": "object", "patternProperties": {r"^\w$": DIGIT}, "maxProperties": 3},
    "probability": {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    "multiples": {"type": "integer", "multipleOf": 7, "minimum": -50, "exclusiveMaximum": 700},
    "constants": {"enum": [1.5, 'a"\n', None, [1, {"b": True}], 2**53]},
    "tuple": {"type": "array", "prefixItems": [DIGIT], "items": {"const": 0}, "minItems": 2, "maxItems": 3},
    "formats": record(**{name: {"type": "string", "format": name} for name in ("date", "ipv4", "uuid")}),
    "tree": record(children={"type": "array", "items": {"$ref": "#"}, "maxItems": 2}),
    "at least one": {**record(a=DIGIT, b=DIGIT), "required": [], "anyOf": [{"required": [k]} for k in "ab"]},
    "tagged union": {
        "oneOf": [{"$ref": "#/$defs/locker"}, {"$ref": "#/$defs/door"}],
        "$defs": {
            "locker": record(via={"const": "locker"}, box=DIGIT),
            "door": record(via={"const": "door"}),
        },
    },
    "references": {
        "$id": "https://example.com/root.json",
        **record(a={"$ref": "#digit"}, b={"$ref": "inner.json"}, c={"$ref": "root.json#/parts/a~1b%20c"}),
        "$defs": {
            "n": {"$anchor": "digit", **DIGIT},
            "inner": {"$id": "inner.json", "$ref": "#/$defs/n", "$defs": {"n": {"type": "null"}}},
        },
        "parts": {"a/b c": {"type": "boolean"}},
    },
    "draft 4": {
        "$schema": DRAFT_4,
        "type": "array",
        "items": [{"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2}],
        "allOf": [{"minItems": 1}],
        "additionalItems": False,
    },
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_finished_output_is_valid(name):
    for text in walks(build("json", SCHEMAS[name]), count=30):
        check(SCHEMAS[name], text)
        assert "\n" not in text


@pytest.mark.parametrize("name", ["record", "patterns", "tagged union"])
def test_outputs_of_a_real_vocabulary_are_valid(name):
    for text in walks(build("json", SCHEMAS[name], smollm2()), smollm2(), count=5):
        check(SCHEMAS[name], text)


def test_one_line_with_keys_in_declared_order():
    grammar = build("json", record(z=DIGIT, a={"type": "array"}))
    assert accepts(grammar, '{"z": 1, "a": [1, 2]}')
    for text in ('{"a": [], "z": 1}', '{"z":1, "a": []}', '{"z": 1, "a": [1,2]}', '{"z": 1, "a": []} '):
        assert not accepts(grammar, text)


def test_number_ranges_agree_with_jsonschema():
    rng = random.Random(0)
    bounds = [-100, -1.25, -1, -0.5, 0, 0.001, 0.25, 0.95, 1, 12.345, 100]
    for _ in range(60):
        low, high = sorted(rng.sample(bounds, 2))
        schema = {
            "type": "number",
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        grammar, validator = build("json", schema), jsonschema.Draft202012Validator(schema)
        near = [bound + step for bound in (low, high) for step in (0, 0.1, -0.1, 0.001, -0.001)]
        for value in {round(value, places) for value in near for places in range(4)}:
            text = str(int(value) if value == int(value) else value)
            assert accepts(grammar, text) == validator.is_valid(value), (schema, text)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"properties": {"a": DIGIT}}, '{"a": 1, "b": ""}', r'{"a": 1, "\u0061": ""}'),
        ({"properties": {"/": DIGIT}}, '{"/": 1}', r'{"\/": ""}'),
        ({"properties": {"\n": DIGIT}}, r'{"\n": 1}', r'{"\u000a": ""}'),
        ({"minLength": 2}, r'"\n🦔"', r'"\n"'),
        ({"minLength": 2}, '"ab"', r'"\ud83e\udd94"'),
        ({"exclusiveMaximum": 1}, "0.99", "0.99999999999999999999"),
        ({"exclusiveMinimum": 0}, "0.001", "0." + "0" * 400 + "1"),
        ({"type": "integer", "minimum": 2**53 + 1}, str(2**54), str(2**53)),
        ({"type": "integer", "maximum": 2**62 - 1}, str(2**61), str(2**62)),
        ({"maximum": 1.7e308, "minimum": -1.7e308}, "-1.5", "1e400"),
        ({"format": "date"}, '"2000-02-29"', '"1900-02-29"'),
        ({"format": "date-time"}, '"2024-02-29T10:00:00Z"', '"2023-02-29T10:00:00Z"'),
        ({"format": "time"}, '"10:00:59Z"', '"10:00:60Z"'),
        ({"pattern": r"^\D$"}, '"a"', '"٣"'),
        ({"pattern": r"^\w$"}, '"a"', '"é"'),
        ({"pattern": "b"}, '"abc"', '"ac"'),
        ({"patternProperties": {r"^\d$": DIGIT}}, '{"a": ""}', '{"٣": ""}'),
        ({"patternProperties": {"^a$": DIGIT}}, '{"a": 1}', r'{"a\n": ""}'),
        ({"patternProperties": {"^a$": DIGIT, "^[a]$": {"minimum": 5}}}, '{"a": 5}', '{"a": 10}'),
        ({"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": False}}, "{}", '{"a": 1}'),
        ({"properties": {"not": DIGIT, "x-guidance": DIGIT}}, '{"not": 1}', '{"x-guidance": ""}'),
        ({"type": "array", "x-guidance": {"whitespace_pattern": "x"}}, "[]", "[x]"),
        ({"const": '}\nstart: <tool> %json {"'}, json.dumps('}\nstart: <tool> %json {"'), "{}"),
        ({"type": "array", "uniqueItems": False, "nullable": True, "title": 5}, "[1, 1]", "null"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_edges(schema, valid, invalid):
    grammar = build("json", schema)
    assert accepts(grammar, valid)
    assert not accepts(grammar, invalid)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    links = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(4000)}
    assert accepts(build("json", {"$ref": "#/$defs/0", "$defs": {**links, "4000": DIGIT}}), "[[], [[]]]")


@pytest.mark.parametrize(
    ("schema", "mentions"),
    [
        ({"properties": {"tailcolour": "string"}}, "#/properties/tailcolour"),
        (record(tags={"uniqueItems": True}), '"uniqueItems" at #/properties/tags'),
        ({"not": {"const": 1}, "x-guidance": {"lenient": True}}, '"not"'),
        ({"$schema": DRAFT_4, "if": {}, "then": False}, '"if"'),
        ({"oneOf": [DIGIT, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, "oneOf"),
        ({"patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
        ({"minProperties": 2}, "minProperties"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, "maxProperties"),
        ({"pattern": "^([A-F]{2}$"}, '"pattern"'),
        ({"pattern": "^(?!a)"}, "look-ahead"),
        ({"format": "colour"}, "colour"),
        ({"type": "text"}, "text"),
        ({"required": True}, '"required"'),
        ({"minLength": -1}, "minLength"),
        ({"minItems": 10**9}, "minItems"),
        ({"minItems": 1000, "items": {"type": "array", "minItems": 1000}}, "demands"),
        ({"minimum": "1"}, "minimum"),
        ({"multipleOf": 0}, "multipleOf"),
        ({"multipleOf": 1e-20}, "multipleOf"),
        ({"anyOf": []}, "anyOf"),
        ({"const": 2**53 + 1}, "digits"),
        ({"enum": ["\x01"]}, "U.0001"),
        ({"$ref": "other.json"}, "never fetched"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "draft"),
        ({"properties": dict.fromkeys(map(str, range(5001)), True)}, "5000"),
        (False, "(?i)unsatisfiable"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "(?i)unsatisfiable"),
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "unsatisfiable"),
        ({"type": "string", "pattern": r"^a\x01$"}, "unsatisfiable"),
        (record(next={"$ref": "#"}), "never ends"),
        ({"$ref": "#"}, "never ends"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_refused_is_named(schema, mentions):
    with pytest.raises(GrammarError, match=mentions):
        build("json", schema)
