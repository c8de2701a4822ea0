"""Answers end validly within their budget, and stay as they are until it binds."""

import json
import random
import re
from bisect import bisect_left

import jsonschema
import lark
import pytest
from grammar_helpers import BYTES, allowed, build, smollm2, smollm2_tokenizer, texts

from text_generation_server.grammar._runtime.closing import Closer
from text_generation_server.grammar._runtime.cost_search import CostSearch
from text_generation_server.grammar._runtime.earley_parser import EarleyParser

LARK_GRAMMARS = [
    'start: start "+" term | term\nterm: /[0-9]/ | "(" start ")" | "if " start " then " start " else " start',
    'start: "a" start "bb" | "c" start | ',
    'start: x x\nx: x x | "ab" | y\ny: "[" x "]" | "é🦔"~3',
    'start: a "!"\na: b | "x" a\nb: a | c c\nc: | "c"',
    'start: "<" NAME ">" start* "</>"\nNAME: /[a-z]{3,}/',
]
PATTERNS = [
    r"[a-z]{3,40}@[a-z]{5}\.(com|info)",
    r"a|b[a-z]{30}",
    r"([α-ω🦔-🦗]{2} )+END",
    r"(?=.*\d)(?=.*[A-Z])[ -~]{6,30}",
    r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[\W_]).{8,64}$",
    r"(\d{3}-){2,}\d{4}",
]
TREE = {
    "type": "object",
    "properties": {
        "label": {"type": "string", "minLength": 3},
        "children": {"type": "array", "items": {"$ref": "#"}},
    },
    "required": ["label", "children"],
}
SCHEMAS = [
    True,
    TREE,
    {"type": "array", "items": {"type": "number", "minimum": 100, "maximum": 999}, "minItems": 3},
    {"type": "array", "items": {"type": "string"}, "minItems": 4, "uniqueItems": True},
    {"type": "array", "items": {"type": "integer"}, "minItems": 14, "uniqueItems": True},
    {
        "type": "array",
        "items": {"enum": ["oolong", "sencha", "assam", 1]},
        "minItems": 4,
        "uniqueItems": True,
    },
    {"type": "object", "minProperties": 3, "additionalProperties": {"type": "boolean"}},
    {
        "type": "object",
        "properties": {
            "note": {"type": "string"},
            "when": {"type": "string", "format": "date-time"},
            "code": {"type": "string", "pattern": "^[A-Z]+-[0-9]+$", "minLength": 8, "maxLength": 12},
        },
        "required": ["note", "when", "code"],
        "additionalProperties": False,
    },
]
CASES = [
    *(("ebnf", text, lark.Lark(text, lexer="dynamic_complete").parse) for text in LARK_GRAMMARS),
    *(("regex", pattern, re.compile(pattern).fullmatch) for pattern in PATTERNS),
    (
        "choice",
        ["no", "not in a million years", "yes, but only on Sundays"],
        "no not in a million years yes, but only on Sundays".count,
    ),
    *(("json", s, lambda text, s=s: jsonschema.validate(json.loads(text), s) is None) for s in SCHEMAS),
]


def steered_walk(grammar, vocabulary, budget, choose):
    """The tokens, and how many of them came before the first that the closer had to replace."""
    matcher, tokens, untouched = grammar.matcher(), [], None
    closer = Closer(matcher, budget)
    while len(tokens) < budget and not matcher.is_terminated():
        token = choose(matcher, len(tokens))
        if not closer.fits(token):
            untouched = len(tokens) if untouched is None else untouched
            token = closer.way_out()
            assert token in allowed(matcher, vocabulary)
        closer.advance(token)
        assert matcher.accept_tokens([token])
        tokens.append(token)
    assert matcher.is_complete()
    return [token for token in tokens if token not in vocabulary.eos_token_ids], untouched


def least_budget(grammar):
    return bisect_left(range(128), True, key=lambda n: Closer(grammar.matcher(), n).way_out() is not None)


@pytest.mark.parametrize("vocabulary", [lambda: BYTES, smollm2], ids=["bytes", "smollm2"])
@pytest.mark.parametrize(("kind", "value", "oracle"), CASES, ids=[f"{c[0]}{i}" for i, c in enumerate(CASES)])
def test_random_walks_with_tight_budgets_end_in_valid_text(kind, value, oracle, vocabulary):
    vocabulary, rng = vocabulary(), random.Random(0)
    grammar = build(kind, value, vocabulary)

    def at_random(matcher, _):
        options = allowed(matcher, vocabulary)
        return rng.choice(options[:300] if rng.random() < 0.5 else options)

    least = least_budget(grammar)
    for spare in (0, 1, 2, 3, 5, 8, 13, 21):
        tokens, _ = steered_walk(grammar, vocabulary, least + spare, at_random)
        assert oracle(b"".join(vocabulary.token_bytes[token] for token in tokens).decode()) not in (
            None,
            False,
            0,
        )


@pytest.mark.parametrize("seed", range(40))
def test_the_ending_is_a_shortest_one_in_random_context_free_grammars(seed):
    rng = random.Random(seed)
    symbols = ['"x"', '"y"', '"xy"', "start", "p", "q", "p?", "q+", '"y"~2']
    rules = [
        f"{name}: "
        + " | ".join([*{" ".join(rng.choices(symbols, k=rng.randint(1, 3))): 0 for _ in range(2)}, end])
        for name, end in (("start", '"y" p "x"'), ("p", 'q "x" "y"'), ("q", rng.choice(['"x" "x" "x"', ""])))
    ]
    grammar = build("ebnf", "\n".join(rules))
    language = [text for text in texts("xy", 9) if grammar.matcher().accept_tokens([*text.encode(), 256])]
    assert language
    for prefix in texts("xy", 4):
        if not (lengths := [len(text) for text in language if text.startswith(prefix)]):
            continue
        for budget, enough in ((min(lengths), True), (min(lengths) - 1, False)):
            matcher = grammar.matcher()
            closer, fitted = Closer(matcher, budget), []
            for token in prefix.encode():
                fitted.append(closer.fits(token))
                closer.advance(token)
                assert matcher.accept_tokens([token])
            assert all(fitted) if enough else closer.way_out() is None


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (
            "json",
            TREE,
            '{"label": "Root of it", "children": [{"label": "leaf 🦔", "children": [], "n": 1.5}]}',
        ),
        ("json", SCHEMAS[3], '["red", "green", "blue", "black", "white"]'),
        ("json", SCHEMAS[-1], '{"note": "Call Ada", "when": "2026-02-28T10:00:00Z", "code": "ABC-1234"}'),
        ("regex", PATTERNS[0], "someone@hello.info"),
        ("regex", "[a-z]{18}", "telecommunications"),
        ("choice", ["xqzj", "understanding"], "understanding"),
        ("ebnf", LARK_GRAMMARS[0], "if (1+2) then ((3)) else 4+5"),
    ],
)
def test_an_answer_that_just_fits_is_untouched(kind, value, text):
    wanted = smollm2_tokenizer().encode(text)
    grammar = build(kind, value, smollm2())
    assert steered_walk(grammar, smollm2(), len(wanted), lambda _, at: wanted[at]) == (wanted, None)


def test_the_shortest_answer_needs_no_more_than_its_own_tokens():
    shortest = '{"label": "abc", "children": []}'
    assert least_budget(build("json", TREE, smollm2())) <= len(smollm2_tokenizer().encode(shortest))


@pytest.mark.parametrize(
    ("items", "item", "tokens_each"),
    [
        ({"type": "integer"}, lambda n: 1000 + n, 4),
        ({"type": "number"}, lambda n: n + 0.25, 4),
        ({"type": "string"}, lambda n: f"the word number {n}", 3),
        ({"type": "string", "pattern": "^[a-z]{3,9}$"}, lambda n: "xqzjxq" + chr(97 + n % 26), 5),
    ],
    ids=["integers", "numbers", "strings", "words"],
)
def test_dozens_of_unique_items_close(items, item, tokens_each):
    schema = {"type": "array", "items": items, "minItems": 45, "uniqueItems": True}
    wanted = smollm2_tokenizer().encode(json.dumps([item(n) for n in range(200)]))
    budget, vocabulary = 45 * tokens_each + 20, smollm2()
    matcher = build("json", schema, vocabulary).matcher()
    closer, tokens, steered = Closer(matcher, budget), [], False
    while len(tokens) < budget and not matcher.is_complete():
        token = wanted[len(tokens)]
        if steered := steered or not closer.fits(token):
            token = closer.way_out()
        closer.advance(token)
        assert matcher.accept_tokens([token])
        tokens.append(token)
    document = json.loads(smollm2_tokenizer().decode(tokens))
    jsonschema.validate(document, schema)
    assert document[:2] == [item(0), item(1)]


def test_deep_nesting_closes():
    grammar = build("ebnf", 'root ::= "(" root ")" | "x"')
    tokens, untouched = steered_walk(grammar, BYTES, 1501, lambda matcher, _: allowed(matcher)[0])
    assert untouched == 1000  # "))" is one token
    assert b"".join(BYTES.token_bytes[token] for token in tokens) == b"(" * 1000 + b"x" + b")" * 1000


def test_the_work_for_optional_keys_grows_with_their_number(monkeypatch):
    keys = 400
    schema = {"type": "object", "properties": {f"k{i}": {"type": "integer"} for i in range(keys)}}
    closer, looks, past = Closer(build("json", schema, smollm2()).matcher(), 9), [], EarleyParser._past
    monkeypatch.setattr(EarleyParser, "_past", lambda *given: looks.append(1) or past(*given))
    (opening,) = smollm2_tokenizer().encode('{"')
    assert closer.fits(opening)
    assert keys < len(looks) < 10 * keys


@pytest.mark.parametrize("kind", ["json", "choice"])
def test_thousands_of_values_close_without_each_being_priced(kind, monkeypatch):
    values = ["value", *(f"value {i}" for i in range(5000)), *(f"other {i}é" for i in range(1500))]
    grammar = build(kind, {"enum": values} if kind == "json" else values)
    priced, count = [], CostSearch._count
    Closer(grammar.matcher(), 1)  # which works out the ending costs
    monkeypatch.setattr(CostSearch, "_count", lambda *given: priced.append(1) or count(*given))
    assert least_budget(grammar) == len('"value"' if kind == "json" else "value")
    assert len(priced) < 100
    rng = random.Random(0)
    for budget in range(7, 15):
        tokens, _ = steered_walk(grammar, BYTES, budget, lambda matcher, _: rng.choice(allowed(matcher)))
        text = b"".join(BYTES.token_bytes[token] for token in tokens).decode()
        assert (json.loads(text) if kind == "json" else text) in values
