"""Repeated keys and items are kept out, exactly, and without dead ends."""

import json
import random

import jsonschema
import pytest
from grammar_helpers import BYTES, accepts, allowed, build, smollm2

from text_generation_server.grammar import Vocabulary

# Tokens that span members, or hold whole ones.
GREEDY = Vocabulary(
    [
        *(bytes([byte]) for byte in range(256)),
        b"<eos>",
        *(
            b'"a"',
            b'"a":',
            b', "a',
            b',"a',
            b'a",',
            b'a"]',
            b'""',
            b'"":',
            b"1,",
            b"1]",
            b"[1,1",
            b"[1, 1",
            b"true,",
        ),
        *(
            b'{"a":1,"a"',
            b'":1,"a"',
            b"},",
            b"}]",
            b"],",
            b'\\"',
            b'\\\\"',
            b'", "',
            b'","',
            b".0",
            b"1}",
            b"]]",
        ),
    ],
    eos_token_ids=[256],
)


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


BIT = {"type": "integer", "minimum": 0, "maximum": 1}
SCHEMAS = [
    unique({"enum": ["a", "ab", "a, b", 'a"', "é"]}, minItems=5),
    unique({"type": "boolean"}),
    unique({"const": 1}),
    unique({"type": "integer", "minimum": -1, "maximum": 11}, minItems=13),
    unique({"type": "number", "minimum": 0, "maximum": 1}),
    unique({"type": "string", "pattern": "^[ab]{0,2}$"}, minItems=7),
    unique(closed(a=BIT, b={"type": "null"})),
    unique(closed(a={"type": "number", "minimum": 1, "maximum": 1}, b={"type": "null"})),
    unique(unique(BIT), minItems=5),
    {"anyOf": [unique(BIT), {"type": "array", "items": {"enum": [1, None]}, "minItems": 4}]},
    closed(a=unique(BIT), b={"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 3}),
    {"type": "object", "propertyNames": {"pattern": "^[ab]{0,2}$"}, "additionalProperties": BIT},
    unique({"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "additionalProperties": {"const": 1}}),
    {"type": "object", "propertyNames": {"pattern": "^a*$"}, "additionalProperties": BIT, "minProperties": 3},
]


def without_repeated_keys(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@pytest.mark.parametrize("whitespace", ["spaced", "compact", "flexible"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_walks_never_repeat_or_stall_and_masks_equal_trying_every_token(schema, whitespace):
    grammar, rng, finished = build("json", schema, GREEDY, whitespace=whitespace), random.Random(0), 0
    for walk in range(6):
        matcher, text = grammar.matcher(), b""
        for _ in range(400):
            options = allowed(matcher, GREEDY)
            if walk < 2:
                assert options == [t for t in range(GREEDY.size) if matcher.validate_tokens([t])], text
            solid = [token for token in options if not GREEDY.token_bytes[token].isspace()]
            token = rng.choice(solid if solid and rng.random() < 0.8 else options)
            assert matcher.accept_tokens([token])
            if matcher.is_terminated():
                jsonschema.validate(json.loads(text, object_pairs_hook=without_repeated_keys), schema)
                finished += 1
                break
            text += GREEDY.token_bytes[token]
    assert finished


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_arrays_that_jsonschema_accepts(seed):
    values = [
        0,
        -0.0,
        1,
        1.0,
        10,
        1e1,
        0.1,
        True,
        False,
        None,
        "",
        "1",
        "a",
        'a"',
        "a\\",
        "a,",
        [],
        [1],
        [1.0],
        [True],
    ]
    values += [{}, {"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, {"a": "b"}, 2**53, 2**53 + 1]
    grammar, rng = build("json", schema := unique(True)), random.Random(seed)
    for _ in range(150):
        array = rng.choices(values, k=rng.randint(0, 5))
        assert accepts(grammar, json.dumps(array)) == jsonschema.Draft202012Validator(schema).is_valid(
            array
        ), array


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ('{"a": 1, "ab": {"a": 2}, "b": [{"a": "a"}, {"a": "\\"a\\": "}]}', True),
        ('{"a": 1, "a": 1}', False),
        ('{"": 1, "b": {"x": 1}, "": 2}', False),
        ('{"a\\"": 1, "a\\\\": 1, "a\\"": 2}', False),
        ('{"a": {"é": 1, "é": 2}}', False),
        ('{"-": 1, ",": 2, "-": 3}', False),
    ],
)
@pytest.mark.parametrize("vocabulary", [lambda: GREEDY, smollm2], ids=["greedy", "smollm2"])
def test_a_key_cannot_repeat_in_any_tokenization(text, valid, vocabulary):
    vocabulary, rng = vocabulary(), random.Random(0)
    grammar, data = build("json", {"type": "object"}, vocabulary), text.encode()
    pieces = {piece: token for token, piece in enumerate(vocabulary.token_bytes) if piece and piece in data}
    for _ in range(8):
        matcher, rest = grammar.matcher(), data
        while rest:
            piece = rng.choice([piece for piece in pieces if rest.startswith(piece)])
            permitted = pieces[piece] in allowed(matcher, vocabulary)
            assert matcher.accept_tokens([pieces[piece]]) == permitted
            if not permitted:
                break
            rest = rest[len(piece) :]
        assert (not rest) == valid


def test_rollback_and_copies_forget_what_was_used():
    matcher = build("json", unique({"type": "boolean"})).matcher()
    assert matcher.accept_tokens(b"[true, ")
    twin = matcher.copy()
    assert allowed(matcher) == [ord("f")]
    matcher.rollback(6)
    assert matcher.accept_tokens(b"false, true")
    assert (allowed(matcher, BYTES), allowed(twin, BYTES)) == ([ord("]")], [ord("f")])


@pytest.mark.parametrize(
    ("other", "text", "valid"),
    [
        ({"type": "array", "items": {"type": "boolean"}, "minItems": 3}, "[true, false, true]", True),
        ({"const": [0, 0, 0]}, "[0, 0, 0]", True),
        ({"type": "array", "items": {"const": "c"}, "minItems": 3}, '["c", "c", "c"]', True),
        ({"type": "array", "items": {"enum": ["a", 1]}}, '["a", 1, "a", 1]', True),
        ({"type": "array", "items": {"enum": ["a", 1]}}, '["a", "b", "b"]', False),
    ],
)
def test_uniqueness_binds_only_its_own_option_of_a_union(other, text, valid):
    grammar = build("json", {"anyOf": [unique({"enum": ["a", "b"]}), other]})
    assert accepts(grammar, text) == valid
    matcher = grammar.matcher()
    masked = [byte in allowed(matcher) and matcher.accept_tokens([byte]) for byte in text.encode()]
    assert all(masked) == valid


def test_a_list_of_numbers_goes_on_once_every_digit_begins_an_earlier_one():
    schema = {"type": "array", "items": {"type": "number"}, "uniqueItems": True}
    matcher = build("json", schema).matcher()
    for byte in json.dumps([n + 0.25 for n in range(12)]).encode():
        assert matcher.accept_tokens([byte])
    assert matcher.is_complete()
