"""A guide leaves its matcher alone while tokens lead back to one place, and nothing shows it."""

import random

import numpy as np
import pytest
from grammar_helpers import BYTES, allowed, build

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar.internal import tokens_in
from text_generation_server.sampling.guides.guide import GrammarGuide

TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", r"[\s\S]+!"),
        ("regex", "[ab]*(, and )*"),
        ("ebnf", 'root ::= [ab]* | "(" root ")" root'),
        ("json", {"type": "object", "additionalProperties": TEXT, "minProperties": 9}),
        ("json", {"prefixItems": [TEXT, {"items": TEXT, "uniqueItems": True, "minItems": 9}], "minItems": 2}),
    ],
)
def test_the_guide_equals_a_matcher_that_takes_every_token(kind, value):
    grammar, rng = build(kind, value), random.Random(0)
    guide, matcher, row = GrammarGuide(grammar.matcher(), 10_000), grammar.matcher(), np.empty(10, np.int32)
    for _ in range(100):
        guide.fill(row)
        mask = allowed(matcher)
        assert tokens_in(row).tolist() == mask and guide.is_complete() == matcher.is_complete()
        assert guide.forced()[0] == matcher.forced_tokens()
        options = [token for token in mask if token not in BYTES.eos_token_ids]
        token = rng.choice([each for each in options if each in [*b'ab"\\!,()[:\xc3']] or options)
        assert guide.advance(token) is guide and matcher.accept_tokens([token])


def test_the_matcher_is_not_asked_inside_a_string():
    matcher = build("json", {"type": "object"}).matcher()
    guide, row = GrammarGuide(matcher, 10_000), np.empty(10, np.int32)
    for token in b'{"a": "' + b"word " * 20:
        guide.fill(row)
        guide.advance(token)
    assert matcher._text_count < 12
    with pytest.raises(GrammarError, match="refused"):
        guide.advance(258)  # a special token, which has no text
