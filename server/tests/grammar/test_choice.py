import random

import pytest
from grammar_helpers import accepts, build, smollm2, texts, walks

from text_generation_server.grammar import GrammarError


def test_exactly_the_listed_strings_are_accepted():
    rng, candidates = random.Random(0), list(texts("a.é", 4))
    for size in (1, 2, 5, 20, 100):
        choices = rng.choices(candidates, k=size)
        grammar = build("choice", choices)
        assert {text for text in candidates if accepts(grammar, text)} == set(choices)


def test_choices_are_text_and_never_syntax():
    choices = ["a|b", ".*", '"/\\', "<|im_end|>", "%json {}\n", "", " 🦔"]
    assert set(walks(build("choice", choices, smollm2()), smollm2(), count=100)) == set(choices)


def test_choices_that_begin_each_other():
    grammar = build("choice", ["a" * length for length in range(0, 3000, 2)])
    assert accepts(grammar, "") and accepts(grammar, "a" * 2998) and not accepts(grammar, "a" * 101)


def test_a_hundred_thousand_choices():
    grammar = build("choice", [f"item {number * 7}" for number in range(100_000)])
    assert accepts(grammar, "item 699993") and not accepts(grammar, "item 699992")


@pytest.mark.parametrize(
    ("choices", "mentions"),
    [
        ("yes", "array of strings"),
        ([], "empty"),
        (["a", 2], "choice 1 must be a string"),
        (["\ud800"], "surrogate"),
        (["a" * 100_001], "at most"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_choices_are_refused(choices, mentions):
    with pytest.raises(GrammarError, match=mentions):
        build("choice", choices)


@pytest.mark.parametrize(
    ("kind", "value"), [("choice", ["1"]), ("regex", "1"), ("ebnf", 'root ::= "1"'), ("json", {"const": 1})]
)
def test_every_type_takes_on_length_and_null_options(kind, value):
    grammar = build(kind, value)
    for on_length in ("close", "cut", None):
        assert build(kind, value, on_length=on_length, syntax=None, whitespace=None) is grammar
    with pytest.raises(GrammarError, match="on_length"):
        build(kind, value, on_length=["cut"])
