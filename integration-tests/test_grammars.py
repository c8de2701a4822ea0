"""Grammars through the server: answers that close, their whitespace and the order of their keys."""

import json
import re

import jsonschema
import lark
import pytest
from serving import token_ids

FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
PROMPT = "Ada Lovelace was born in 1815. As JSON:"
YEAR = {"type": "object", "properties": {"year": {"type": "integer"}}, "required": ["year"]}
STORY = {
    "type": "object",
    "properties": {
        "story": {"type": "string"},
        "morals": {"type": "array", "items": {"type": "string"}, "minItems": 2, "uniqueItems": True},
        "suitable for children": {"type": "boolean"},
    },
    "required": ["story", "morals", "suitable for children"],
    "additionalProperties": False,
}
SUM = 'start: term (" + " term)*\nterm: /[0-9]+/ | "(" start ") * 2"'
LETTER = r"Dear [A-Z][a-z]+,( [a-z]+)+\. Yours sincerely, Ada"
CHOICES = ["she was born in London in the winter of 1815, to Lord and Lady Byron", "no"]


def assert_valid(schema, text):
    jsonschema.validate(json.loads(text), schema, format_checker=FORMATS)


def test_answers_close_under_every_kind_of_grammar(sharded):
    cases = [
        ("json", YEAR, (6, 20, 64), lambda text: assert_valid(YEAR, text) is None),
        ("json", STORY, (22, 40), lambda text: assert_valid(STORY, text) is None),
        ("regex", LETTER, (12, 16), lambda text: re.fullmatch(LETTER, text)),
        ("ebnf", SUM, (1, 9), lark.Lark(SUM).parse),
        ("choice", CHOICES, (1, 5), CHOICES.count),
    ]
    requests, oracles = [], []
    for kind, value, budgets, oracle in cases:
        for budget in budgets:
            for sampling in (
                {},
                {"temperature": 1.5, "top_k": 3, "seed": budget},
                {"temperature": 3, "seed": 1},
            ):
                grammar = {"type": kind, "value": value, "on_length": "close"}
                requests.append({"inputs": PROMPT, "grammar": grammar, "max_new_tokens": budget, **sampling})
                oracles.append(oracle)
    for request, oracle, answer in zip(requests, oracles, sharded.generate_all(requests), strict=True):
        assert answer["details"]["complete"], (request, answer["generated_text"])
        assert answer["details"]["generated_tokens"] <= request["max_new_tokens"]
        assert oracle(answer["generated_text"])


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_p": 0.9, "seed": 3}])
def test_closing_changes_only_the_end_and_streams_take_nothing_back(server, sampling):
    options = {"max_new_tokens": 48, "ignore_eos": True, "details": True, **sampling}
    grammar = {"type": "regex", "value": r"[a-zA-Z ,.]+ THE END"}
    cut = server.generate("Once upon a time", grammar=grammar, **options)
    assert (cut["details"]["finish_reason"], cut["details"]["complete"]) == ("length", False)

    events = list(server.stream("Once upon a time", grammar=grammar, on_length="close", **options))
    details = events[-1]["details"]
    assert (details["finish_reason"], details["complete"]) == ("length", True)
    assert events[-1]["steered"] is True and "complete" not in events[-1]
    assert [event["token"] for event in events[:46]] == cut["details"]["tokens"][:46]
    text = "".join(event["token"]["text"] for event in events if not event["token"]["special"])
    assert text == events[-1]["generated_text"]
    assert re.fullmatch(grammar["value"], text)


@pytest.mark.parametrize("on_length", ["cut", "close"])
def test_an_answer_that_fits_is_the_same_at_any_budget(server, on_length):
    grammar = {"type": "json", "value": YEAR | {"additionalProperties": False}, "on_length": on_length}
    roomy = server.generate(PROMPT, grammar=grammar)
    assert (roomy["details"]["finish_reason"], roomy["details"]["complete"]) == ("eos_token", True)
    count = roomy["details"]["generated_tokens"]
    assert server.generate(PROMPT, grammar=grammar, max_new_tokens=count) == roomy
    exact = server.generate(PROMPT, grammar=grammar, max_new_tokens=count - 1)
    assert (token_ids(exact), exact["details"]["complete"]) == (token_ids(roomy)[:-1], True)


def test_details_say_when_a_text_is_not_complete(server):
    hopeless = server.generate(
        PROMPT, grammar={"type": "json", "value": STORY}, max_new_tokens=5, on_length="close"
    )["details"]
    assert (hopeless["finish_reason"], hopeless["complete"]) == ("length", False)


@pytest.mark.parametrize(
    ("whitespace", "expected"), [("spaced", '{"a": [1, 2]}'), ("compact", '{"a":[1,2]}')]
)
def test_whitespace(server, whitespace, expected):
    grammar = {"type": "json", "value": {"const": {"a": [1, 2]}}, "whitespace": whitespace}
    assert server.generate(PROMPT, grammar=grammar)["generated_text"] == expected


@pytest.mark.parametrize(
    ("required", "options", "kept"),
    [
        ([], {}, True),
        (["pages"], {}, True),
        (["pages", "year"], {"key_order": "any"}, True),
        (["pages", "year"], {}, False),
        ([], {"key_order": "declared"}, False),
    ],
)
@pytest.mark.parametrize("inside", [False, True])
def test_keys_come_in_the_order_that_the_model_wants(server, required, options, kept, inside):
    shown = [(1851, 635), (1925, 180), (1949, 328), (1965, 412)]
    prompt = "\n\n".join(f'Book: from {y}, {n} pages\nJSON:\n{{"year": {y}, "pages": {n}}}' for y, n in shown)
    prompt, _, wanted = prompt.rpartition("\n")
    properties = {"pages": {"type": "integer"}, "year": {"type": "integer"}}
    grammar = {"type": "json", "value": {"type": "object", "properties": properties, "required": required}}
    asked = {"grammar": grammar | options} if inside else {"grammar": grammar, **options}
    text = server.generate(prompt + "\n", max_new_tokens=40, **asked)["generated_text"]
    assert (text == wanted) == kept, text
    jsonschema.validate(json.loads(text), grammar["value"])


@pytest.mark.parametrize(("key_order", "first"), [(None, "zebra"), ("declared", "apple")])
def test_the_order_of_keys_covers_tools(server, key_order, first):
    schema = {"properties": {"apple": {"const": 1}, "zebra": {"const": 1}}, "minProperties": 2}
    tools = [
        {
            "type": "function",
            "function": {"name": "f", "parameters": schema | {"additionalProperties": False}},
        }
    ]
    letter = server.generate("Go.", grammar={"type": "choice", "value": ["z"]}, max_new_tokens=1)
    bias = {str(token_ids(letter)[0]): 30}
    asked = {"tools": tools, "parallel_tool_calls": False, "logit_bias": bias, "key_order": key_order}
    text = server.generate("Go.", max_new_tokens=40, **asked)["generated_text"]
    assert f'{{"{first}": 1, ' in text
