import random
import re

import pytest
from grammar_helpers import accepts, allowed, build, matched, smollm2, texts, walks

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._ir.dfa import to_expr
from text_generation_server.grammar._regex.look_automaton import automaton_of
from text_generation_server.grammar._regex.lowering import range_budget, search_expr, whole_match
from text_generation_server.grammar._regex.reader import Reading, RegexReader

DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
PASSWORD = r"^(?=.*\d)(?=.*[a-z])(?=.*[A-Z])(?!.*\s).{8,12}$"
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
HOSTNAME = r"^(?=.{1,253}$)((?!-)[a-z0-9-]{1,63}(?<!-)\.)+[a-z]{2,6}$"


def random_pattern(rng: random.Random, depth: int = 3) -> str:
    if depth == 0 or rng.random() < 0.1:
        atoms = ["a", "b", "-", "ab", "[ab]", ".", ".*", r"\n", "a+", "[^b]?"]
        looks = ["^", "$", r"\Z", r"\b", "(?<!a)", "(?<=[a-])", "(?<!ab)", "(?<=a.)", "(?m:^)", "(?m:$)"]
        return rng.choice(atoms * 2 + looks)
    left, right = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    count = rng.choice(["*", "+", "?", "{2}", "{,2}", "{1,3}", "{2,}"])
    look = f"(?{rng.choice('=!')}{left})"
    return rng.choice(
        [left + right, left + right, f"({left}|{right})", f"({left}){count}", look + right, right + look]
    )


def test_searches_find_what_re_finds():
    rng, candidates, refused = random.Random(0), list(texts("ab-\n", 4)), 0
    for pattern in (random_pattern(rng) for _ in range(300)):
        try:
            exact, portable = (
                search_expr(pattern, r, range_budget()) for r in (Reading.PYTHON, Reading.PORTABLE)
            )
        except GrammarError:
            refused += 1
            continue
        expected = set(filter(re.compile(pattern).search, candidates))
        assert matched(exact, candidates) == expected, pattern
        assert {text for text in expected if "\n" not in text} <= matched(portable, candidates) <= expected, (
            pattern
        )
    assert refused < 3


def test_the_automaton_and_its_expression_match_what_re_matches():
    """Rewriting in place comes first, so it would hide most of these."""
    rng, candidates = random.Random(2), list(texts("ab-\n", 4))
    for pattern in (random_pattern(rng) for _ in range(200)):
        expr = RegexReader(pattern, Reading.PYTHON, range_budget()).read()
        plain = to_expr(automaton_of(expr, range_budget()), range_budget())
        assert matched(plain, candidates) == set(filter(re.compile(pattern).fullmatch, candidates)), pattern


def test_masks_allow_what_re_matches_and_have_no_dead_end():
    rng, candidates = random.Random(1), list(texts("ab-", 3))
    matching = 0
    for pattern in (random_pattern(rng) for _ in range(300)):
        expected = set(filter(re.compile(pattern).fullmatch, candidates))
        try:
            grammar = build("regex", pattern)
        except GrammarError as error:
            assert not expected or "matches no text" not in str(error), pattern
            continue
        assert {text for text in candidates if accepts(grammar, text)} == expected, pattern
        matching += bool(expected)
        for text in candidates:
            matcher = grammar.matcher()
            assert not matcher.accept_tokens(list(text.encode())) or allowed(matcher), (pattern, text)
    assert matching > 100


@pytest.mark.parametrize(
    ("pattern", "alphabet"),
    [
        (DECIMAL, "-01."),
        (DURATION, "PT1WM"),
        (EMAIL.replace("{2,}", "+"), "a.@"),
        ("((?!abc).)*", "abc"),
        ("a((?!ba)(?!cc).)*bab*", "abc"),
        ("a(?:a|-(?=a)){0,38}", "a-"),
        ("(?:(?<!a)b|a)+", "ab"),
        (r"([ab]+(,|$)){2,}", "a,"),
        (r"(^a|b)+", "ab"),
        (r"((?!^),|a)*", "a,"),
        (r"((?!^),|a)+", "a,"),
        (r"((?!^),|a?){2,4}", "a,"),
        (r"b?((?!^a).){0,20}", "ab"),
        (r"(?!(ab|ba)\b)[ab ]+", "ab "),
        (r"(?=.*\bab\b).*", "ab "),
        (r"(?!a)[ab]+(?<!bb)", "ab"),
        (r"a\B.*|-\B.*|\B", "a-"),
        (r"(\b[ab]+\b ?)+\.", "a ."),
        (r"(\ba+\b ?){2,40}", "a "),
        (r"(?=.{3,500}$)(\ba+ ?)+", "a "),
        (r"((?!\bab\b).)*", "ab "),
        (r"(/(?!\.\.?(/|$))[^/]+)+", "a./"),
        (r"(a(,(?!$)|$))+", "a,"),
        ("(a+(?!ab)b?)*", "ab"),
        (".(?=a(?<!ba)).*", "ab"),
        (".+(?<=a(?=b)).", "ab"),
        ("((?!^),|a?){2,}", "a,"),
        (r"(?m)(^a$\n){2}", "a\n"),
        (r"(?<=^|,)a(,(?<=^|,)b)?", "ab,"),
    ],
)
def test_common_shapes_agree_with_re(pattern, alphabet):
    candidates = list(texts(alphabet, 6 if len(alphabet) < 5 else 5))
    oracle = re.compile(pattern.replace("(?<=^|,)", "(?:^|(?<=,))"))
    expected, grammar = set(filter(oracle.fullmatch, candidates)), build("regex", pattern)
    assert expected and matched(whole_match(pattern, range_budget()), candidates) == expected
    assert {text for text in candidates if accepts(grammar, text)} == expected


@pytest.mark.parametrize("pattern", [DECIMAL, PASSWORD, DURATION, "<b>((?!</b>).){3,9}</b>", r"\b\w+\b.\bx"])
def test_outputs_of_a_real_vocabulary_match(pattern):
    for text in walks(build("regex", pattern, smollm2()), smollm2(), count=4):
        assert re.fullmatch(pattern, text)


def test_a_look_inside_each_turn_of_a_repeat():
    grammar = build("regex", HOSTNAME)
    for text in ["a-b.c.org", "a-.org", "a.-b.org", "a." * 125 + "org", "a." * 126 + "org"]:
        assert accepts(grammar, text) == bool(re.fullmatch(HOSTNAME, text)), text


@pytest.mark.parametrize(
    ("pattern", "fitting", "forbidden"),
    [
        (r"(?!\d).", "x", "٣"),
        (r"(?!\s).", "x", "\u3000"),
        ("(?i)(?!k).", "x", "\u212a"),
        (r"(?!a$)a\s?", "a ", "a\n"),
        (r"(?!(?!\D)).", "x", "٣"),
        (r"a\b.", "a-", "aé"),
    ],
)
def test_a_negative_look_forbids_all_that_re_would_find(pattern, fitting, forbidden):
    grammar = build("regex", pattern)
    assert re.fullmatch(pattern, fitting) and accepts(grammar, fitting)
    assert not re.fullmatch(pattern, forbidden)
    for text in ["٣", "\u3000", "\u212a", "a\n", "aé", "x"]:
        assert not accepts(grammar, text) or re.fullmatch(pattern, text), text
