"""Random schemas against `jsonschema`, in both directions."""

import random

import pytest
from grammar_helpers import accepts, build, walks
from schema_helpers import orderings, parse, random_schema, random_value, spell, validator

from text_generation_server.grammar import GrammarError


def finished_walks(grammar):
    """A dead end fails the test. Chance may never hit on what a pattern needs, which is no fault."""
    try:
        return walks(grammar, count=4)
    except AssertionError as error:
        if "no walk finished" not in str(error):
            raise
        return []


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_the_language_is_that_of_the_schema(first):
    for seed in range(first, first + 50):
        rng = random.Random(seed)
        schema = random_schema(rng, depth=2 + seed % 2)
        oracle, values = validator(schema), [random_value(rng) for _ in range(30)]
        try:
            grammar = build("json", schema)
        except GrammarError as error:
            assert "unsatisfiable" in str(error), schema
            assert not any(map(oracle.is_valid, values)), schema
            continue
        for value in values:
            accepted = any(accepts(grammar, spell(each)) for each in orderings(value))
            assert accepted == oracle.is_valid(value), (schema, value)
        for text in finished_walks(grammar):
            assert oracle.is_valid(parse(text)), (schema, text)
