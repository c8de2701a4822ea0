import math
import random
import re
import sys
from decimal import Decimal
from fractions import Fraction
from functools import partial

import pytest
from grammar_helpers import EOS, accepts, allowed, build, walks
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


def javascript(value):
    """As `JSON.stringify` prints a double."""
    if 1e-6 <= abs(value) < 1e21:
        return f"{Decimal(repr(value)).normalize():f}"
    return re.sub(r"e([+-])0", r"e\1", repr(value))


def random_doubles(rng, count):
    edges = [5e-324, 1e-323, 2.2250738585072014e-308, 1e-7, 1.2345678901234567e-6, 1e-5, 1e-4, 1e16, 1e21]
    edges += [1e308, math.nextafter(sys.float_info.max, 0), sys.float_info.max]
    exponents = [rng.choice([rng.randint(-323, 307), rng.randint(-8, 23)]) for _ in range(count)]
    values = edges + [float(f"{rng.uniform(1, 9.9):.{rng.choice([0, 2, 17])}f}e{n}") for n in exponents]
    return [sign * value for value in values for sign in (1, -1)]


def longest_walks(grammar, count=12):
    """Texts that go on while they can, mostly with one digit. A dead end or an endless one fails the test."""
    rng = random.Random(0)
    for _ in range(count):
        matcher, text, favourite = grammar.matcher(), "", ord(rng.choice("0019"))
        while options := [token for token in allowed(matcher) if token < EOS]:
            options = [token for token in options if chr(token) in "0123456789.eE+-"] or options
            token = favourite if favourite in options and rng.random() < 0.9 else rng.choice(options)
            assert matcher.accept_tokens([token]) and len(text) < 1000, text
            text += chr(token)
        assert matcher.accept_tokens([EOS]), text
        yield text


@pytest.mark.parametrize("schema", [{}, {"type": "number"}, {"minimum": 0}, {"exclusiveMaximum": 0}], ids=str)
def test_doubles_and_128_bit_integers_can_be_written(schema):
    rng = random.Random(0)
    grammar, oracle = build("json", schema), validator(schema)
    texts = [spell(value) for value in random_doubles(rng, 150) for spell in (repr, javascript)]
    texts += map(str, [2**128 - 1, -(2**127), *(rng.randrange(-(2**127), 2**128) for _ in range(20))])
    for text in texts:
        assert accepts(grammar, text) == oracle.is_valid(parse(text)), text


def test_ranges_of_any_magnitude_agree_with_jsonschema():
    rng = random.Random(0)
    values = random_doubles(rng, 40)
    for _ in range(60):
        low, high = sorted(rng.sample([0, *values], 2))
        schema = {
            "type": "number",
            rng.choice(["minimum", "exclusiveMinimum", "title"]): low,
            rng.choice(["maximum", "exclusiveMaximum", "description"]): high,
        }
        grammar, oracle = build("json", schema), validator(schema)
        near = [bound * factor for bound in (low, high) for factor in (0.1, 0.9, 0.9999, 1.0001, 1.1, 10)]
        for value in filter(math.isfinite, rng.sample(values, 20) + near):
            if value and value not in (low, high):
                assert accepts(grammar, repr(value)) == oracle.is_valid(value), (schema, value)
        near = [math.nextafter(bound, side) for bound in (low, high) for side in (-math.inf, bound, math.inf)]
        for text in [*filter(partial(accepts, grammar), map(repr, near)), *longest_walks(grammar, 3)]:
            assert oracle.is_valid(parse(text)) and math.isfinite(float(text)), (schema, text)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number"},
        {"type": "integer"},
        {"type": "integer", "minimum": 7},
        {"type": "number", "maximum": -0.25},
        {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
        {"type": "number", "minimum": 0.125, "maximum": 0.75},
        {"type": "number", "minimum": 2, "maximum": 2},
        {"type": "number", "multipleOf": 0.25},
        {"type": "number", "multipleOf": 7},
        {"type": "number", "multipleOf": 0.5, "minimum": 0, "maximum": 3},
        {"type": "number", "not": {"type": "integer"}},
        {"type": "number", "not": {"multipleOf": 0.5}},
        {"type": "number", "not": {"enum": [0, 1, 1e-7]}},
        {"type": "number", "oneOf": [{"minimum": 0}, {"maximum": 1e20}]},
        {"type": "number", "if": {"type": "integer"}, "then": {"maximum": 5}, "else": {"minimum": 9}},
    ],
    ids=str,
)
def test_digits_never_run_on(schema):
    for text in longest_walks(build("json", schema)):
        assert re.fullmatch(r"-?\d{1,39}(\.\d{1,22})?([eE][+-]?\d{1,4})?", text)
        assert validator(schema).is_valid(parse(text)) and math.isfinite(float(text)), text


@pytest.mark.parametrize("schema", [{}, {"type": "object"}], ids=str)
@pytest.mark.parametrize(
    "text",
    ["1" * 40, "1." + "0" * 23, "1e309", "-1.7976931348623159e308", "2e308", "9" * 39 + "e299", "1e-400"],
)
def test_a_free_value_holds_no_number_beyond_the_limits(schema, text):
    assert accepts(build("json", schema), '{"a": [1e308]}')
    assert not accepts(build("json", schema), f'{{"a": [{text}]}}')


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "integer", "minimum": 10**50}, str(10**51)),
        ({"type": "integer", "exclusiveMaximum": 1 - 10**39}, str(-(10**39))),
        ({"type": "integer", "maximum": 2**256}, str(2**256)),
        ({"type": "integer", "minimum": 1e308}, str(int(sys.float_info.max))),
        ({"minimum": 1e-30, "maximum": 1e-29}, "0." + "0" * 29 + "5"),
        ({"multipleOf": 1e-30, "minimum": 0, "maximum": 1e-29}, "0." + "0" * 29 + "5"),
        ({"enum": [10**60, 1]}, str(10**60)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_may_ask_for_more_digits(schema, text):
    grammar = build("json", {"type": "number", **schema})
    assert accepts(grammar, text)
    assert all(math.isfinite(float(text)) for text in longest_walks(grammar, 4))


@pytest.mark.parametrize(
    ("name", "template", "most"),
    [
        ("time", "12:30:00.{}Z", 9),
        ("date-time", "2024-02-29T12:30:00.{}+01:00", 9),
        ("duration", "P{}W", 39),
        ("duration", "P1Y2M3DT4H5M{}S", 39),
        ("relative-json-pointer", "{}0#", 38),
    ],
)
def test_digits_in_a_format_never_run_on(name, template, most):
    longest, beyond = (template.format("1" * count) for count in (most, most + 1))
    for others in ({}, {"minLength": 2}, {"pattern": "1"}, {"not": {"const": "1"}}):
        grammar = build("json", {"type": "string", "format": name, **others})
        assert accepts(grammar, f'"{longest}"') and not accepts(grammar, f'"{beyond}"')
    # It is still of the format: for a schema that leaves nothing shorter, and for a negation.
    for others in ({"const": beyond}, {"pattern": f"^{re.escape(beyond)}$".replace(r"\#", "#")}):
        assert accepts(build("json", {"format": name, **others}), f'"{beyond}"')
    for schema in ({"not": {"format": name}}, {"oneOf": [{"format": name}, {"enum": [beyond, 0]}]}):
        assert not accepts(build("json", schema), f'"{beyond}"')


@pytest.mark.parametrize("start", ["2, 2.0", "2, 1.9", "1.5, 1.49", "1.5, 1.50"])
def test_a_unique_number_never_ends_in_digits_that_only_repeat_another(start):
    schema = {"type": "array", "uniqueItems": True, "items": {"minimum": 1, "maximum": 5}}
    rng = random.Random(0)
    for run in (14, 22):
        matcher, text = build("json", schema).matcher(), f"[{start}"
        assert matcher.accept_tokens(list(text.encode()))
        while ord("]") not in (options := allowed(matcher)) or len(text) < len(start) + run:
            if not (digits := [token for token in options if chr(token) in "0123456789"]):
                break
            wanted = ord(start[-1]) if len(text) < len(start) + run else rng.choice(digits)
            text += chr(wanted if wanted in digits else digits[0])
            assert matcher.accept_tokens([ord(text[-1])])
        assert ord("]") in options and validator(schema).is_valid(parse(text + "]")), text
