import random
import sys
from fractions import Fraction

import pytest
from grammar_helpers import accepts, build, walks
from schema_helpers import parse, validator

from text_generation_server.grammar import GrammarError

BOUNDS = [-100, -19.9, -1.25, -1, -0.5, 0, 0.001, 0.25, 0.909, 0.95, 1, 9, 12.345, 100, 199, 1000, 65535]


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_ranges_agree_with_jsonschema(kind):
    rng = random.Random(0)
    for _ in range(120):
        low, high = sorted(rng.choices(BOUNDS, k=2))
        schema = {
            "type": kind,
            rng.choice(["minimum", "exclusiveMinimum", "title"]): low,
            rng.choice(["maximum", "exclusiveMaximum", "description"]): high,
        }
        near = [bound + step for bound in (low, high) for step in (0, 1, -1, 0.1, -0.1, 0.001, -0.001)]
        near += [rng.uniform(low, high) for _ in range(5)]
        texts = {f"{value:.{places}f}" for value in near for places in range(5 if kind == "number" else 1)}
        valid = {text for text in texts if validator(schema).is_valid(parse(text))}
        try:
            grammar = build("json", schema)
        except GrammarError as error:
            assert not valid and "unsatisfiable" in str(error), schema
            continue
        for text in texts:
            if not (text.startswith("-") and parse(text) == 0):
                assert accepts(grammar, text) == (text in valid), (schema, text)


@pytest.mark.parametrize("step", [2, 3, 7, 60, 1024, 3600, 0.5, 0.25, 0.01, 0.3, 1.5])
@pytest.mark.parametrize("limits", [{}, {"minimum": -3, "maximum": 20_000}, {"minimum": 0, "maximum": 7}])
def test_multiples_are_exact_in_decimal(step, limits):
    rng = random.Random(0)
    schema = {"type": "number", "multipleOf": step, **limits}
    grammar = build("json", schema)

    def is_valid(text):
        return Fraction(text) % Fraction(str(step)) == 0 and validator(limits).is_valid(parse(text))

    values = [step * rng.randrange(-9, 200) + rng.choice([0, 0, 1, 0.1, 0.005]) for _ in range(40)]
    for text in {f"{value:.{places}f}" for value in values for places in (0, 1, 3)}:
        if not (text.startswith("-") and parse(text) == 0):
            assert accepts(grammar, text) == is_valid(text), text
    assert all(map(is_valid, walks(grammar, count=5)))


@pytest.mark.parametrize(
    "schema",
    [
        {"exclusiveMinimum": 0, "exclusiveMaximum": 1e-20},
        {"minimum": 5e-324, "maximum": 1.7976931348623157e308},
        {"minimum": 2**53 + 1, "maximum": 2**53 + 3},
        {"exclusiveMinimum": 1e22, "maximum": 1e23},
        {"exclusiveMinimum": 0.1, "exclusiveMaximum": 0.10000000000000003},
        {"minimum": 0.30000000000000004, "maximum": 0.30000000000000004},
        {"multipleOf": 123456789, "minimum": 1},
        {"multipleOf": 2, "not": {"multipleOf": 3}},
        {"minimum": 0, "maximum": 2, "not": {"enum": [0, 1, 1.5]}},
    ],
    ids=str,
)
def test_numbers_are_still_valid_once_parsed(schema):
    for text in walks(build("json", {"type": "number", **schema}), count=30):
        validator(schema).validate(parse(text))


@pytest.mark.parametrize("sign", [1, -1])
def test_only_integers_lie_beyond_the_largest_double(sign):
    grammar = build("json", {"not": {"minimum": -sys.float_info.max, "maximum": sys.float_info.max}})
    assert accepts(grammar, str(sign * 10**309))
    assert not accepts(grammar, str(sign * 10**308))
    assert not accepts(grammar, f"{sign * 10**309}.5")


@pytest.mark.parametrize(
    "schema",
    [
        {"const": 1e23, "multipleOf": 10},
        {"const": 1e23, "not": {"multipleOf": 10}},
        {"const": 1e23, "type": "integer"},
        {"const": 1e23, "exclusiveMaximum": 10**23},
        {"const": 1e23, "not": {"const": 10**23}},
        {"const": int(1e23), "minimum": 1e23},
        {"not": {"enum": [int(1e23), 1e23]}},
        {"minimum": 1e23, "exclusiveMinimum": 10**23 - 5},
    ],
    ids=str,
)
def test_a_number_is_refused_where_its_digits_and_its_double_disagree(schema):
    with pytest.raises(GrammarError, match=r"1e\+23 is 99999999999999991611392 .* write it in full"):
        build("json", schema)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"const": 1e23, "multipleOf": 2}, "1e+23", int(1e23)),
        ({"enum": [-1e23, 2**64]}, "-1e+23", int(-1e23)),
        ({"const": 10**23, "multipleOf": 10}, 10**23, "1e+23"),
        ({"const": 1e22, "multipleOf": 10, "type": "integer"}, 10**22, "1e+22"),
        (
            {
                "minimum": 10**23 - 2**25,
                "maximum": 10**23 + 2**25,
                "multipleOf": 2**23,
                "not": {"const": 1e23},
            },
            10**23 + 2**23,
            10**23,
        ),
    ],
    ids=str,
)
def test_large_numbers_are_valid_as_digits_and_as_doubles(schema, valid, invalid):
    grammar = build("json", schema)
    assert accepts(grammar, str(valid)) and validator(schema).is_valid(parse(str(valid)))
    assert not accepts(grammar, str(invalid))
