"""A grammar that compiles doesn't run into the engine's limits later."""

import json
import re

import numpy as np
import pytest
from grammar_helpers import BYTES, EOS, accepts, allowed, build, smollm2, smollm2_tokenizer

from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.grammar._engines import llguidance, llguidance_lexers
from text_generation_server.grammar._runtime import earley_parser


@pytest.fixture
def fresh():
    """A vocabulary with no grammar in its cache."""
    return Vocabulary(BYTES.token_bytes, eos_token_ids=[EOS], size=BYTES.size)


@pytest.fixture
def limit(monkeypatch):
    def lower(name="_LIMITS", **limits):
        monkeypatch.setattr(llguidance, name, getattr(llguidance, name)._replace(**limits))

    return lower


def write(matcher, text):
    for byte in text.encode():
        assert byte in allowed(matcher) and matcher.accept_tokens([byte])


def test_a_full_lexer_is_replaced_without_failing_anyone(limit, fresh):
    limit(states=200, retries=(200,))
    grammar = build("regex", "v{90}|w{90}|x{90}|y{90}", fresh)
    matchers = {letter: grammar.matcher() for letter in "vwxy"}
    for letter, matcher in matchers.items():
        write(matcher, letter * 90)
    assert len({matcher._cursor._lexer for matcher in matchers.values()}) == 2
    matchers["v"].rollback(1)
    assert allowed(matchers["v"]) == [ord("v")]


def test_a_text_that_fills_a_lexer_alone_gets_a_larger_one(limit, fresh):
    limit(states=100, retries=(100, 1000))
    write(matcher := build("regex", "x{300,900}", fresh).matcher(), "x" * 300)
    assert matcher.is_complete()


@pytest.mark.parametrize("masks", [True, False])
def test_the_last_limit_raises_and_spares_other_requests(limit, fresh, masks):
    """Outside a mask, llguidance would only say that the tokens are invalid."""
    limit(states=100, retries=(100, 200))
    grammar = build("regex", "x{900}|yz{1,99}", fresh)
    greedy, modest = grammar.matcher(), grammar.matcher()
    assert modest.accept_tokens(b"y")
    row = np.zeros(10, np.int32)
    with pytest.raises(GrammarError, match="too much work"):
        for _ in range(900):
            if masks:
                greedy.fill_bitmask(row)
            assert greedy.accept_tokens(b"x")
    assert not row[EOS >> 5] >> (EOS & 31) & 1 and not greedy.is_terminated()
    assert modest.accept_tokens([*b"zz", EOS]) and accepts(grammar, "yz")


def test_requests_do_not_run_on_each_others_fuel(limit, fresh):
    limit(fuel=3000)
    letters = "abcdefghijklmnopqrstuvwxyz"
    grammar = build("regex", "|".join(f"{letter}{{1,900}}" for letter in letters), fresh)
    matchers = [grammar.matcher() for _ in letters]
    for letter, matcher in zip(letters, matchers, strict=True):
        assert matcher.accept_tokens(letter.encode() * 100)
    assert len({matcher._cursor._lexer for matcher in matchers}) > 1


def test_a_lexer_that_hard_masks_have_grown_is_replaced(monkeypatch, fresh):
    matcher = build("regex", "a{1,900}", fresh).matcher()
    first = matcher._cursor._lexer
    monkeypatch.setattr(llguidance, "_QUICK_MASK", -4)  # each mask counts as four seconds
    write(matcher, "aaaa")
    assert matcher._cursor._lexer is not first
    assert matcher._cursor._lexer.expressions < llguidance_lexers._MAX_EXPRESSIONS


def test_a_row_may_hold_all_options(limit, fresh):
    limit(row=10)
    pairs = " | ".join(f"r{i} r{j}" for i in range(6) for j in range(6))
    rules = "".join(f'\nr{i} ::= "({i}" root ")"' for i in range(6))
    write(build("ebnf", f'root ::= "." | {pairs}{rules}', fresh).matcher(), "(1(2.)(3.))(0.)")


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"(.{0,80}\n?){0,100}", "some words " * 100),
        (r"([a-z ]{1,30},?){1,200}", "some words " * 100),
        (r"(\s?[a-z]+){1,2000}", "longwords " * 99 + "end"),
        (r"([a-z]{1,60}){1,60}", "a" * 1000),
        (r"([a-z]{1,200}|-)*", "a" * 1000),
    ],
    ids=range(5),
)
def test_nested_counts_take_little_fuel(limit, fresh, pattern, text):
    limit(fuel=10_000, retries=())
    matcher = build("regex", pattern, fresh).matcher()
    for start in range(0, len(text), 10):
        assert allowed(matcher) and matcher.accept_tokens(text[start : start + 10].encode())
    assert matcher.is_complete()


def test_nested_counts_that_grow_too_hard_are_refused(limit, fresh):
    limit("_REHEARSAL_LIMITS", fuel=10_000)
    value = {"type": "string", "pattern": "^([a-z]{1,30}[a-z0-9]?-?){1,200}$"}
    with pytest.raises(GrammarError, match=re.escape("the counts {1,200} around {1,30} can match one text")):
        build("json", {"properties": {"slug": value}}, fresh)


def test_a_grammar_that_is_too_ambiguous_from_the_start_is_refused(limit, fresh):
    limit("_REHEARSAL_LIMITS", items=10)
    with pytest.raises(GrammarError, match="less ambiguous"):
        build("ebnf", 'root ::= ([a-c] | root | [^,])* "(" root ")" | [a-z]', fresh)


@pytest.mark.slow
def test_a_union_of_many_intersections_reaches_its_length():
    def one_of(*words):
        return {"anyOf": [{"pattern": word} for word in words]}

    groups = [one_of("to1", "on2", "st3"), one_of("re4", "in5", "at6"), one_of("er7", "he8", "an9")]
    schema = {"type": "string", "maxLength": 20, "allOf": [*groups, one_of("[Q-Z].*!", r"\d\d", "-.*-")]}
    matcher = build("json", schema, smollm2()).matcher()
    for token in smollm2_tokenizer().encode('"we saw to1re4er77"'):
        assert token in allowed(matcher, smollm2()) and matcher.accept_tokens([token])


def test_the_guard_follows_a_long_text_at_once(monkeypatch):
    monkeypatch.setattr(earley_parser, "_MAX_ITEMS", 100)
    members = {f"k{number}": {"type": "integer"} for number in range(30)}
    schema = {"type": "object", "properties": members | {"tags": {"type": "array", "uniqueItems": True}}}
    grammar, value = build("json", schema), dict.fromkeys(members, 1)
    assert accepts(grammar, json.dumps(value | {"tags": [1, 2]}))
    assert not accepts(grammar, json.dumps(value | {"tags": [1, 1]}))
