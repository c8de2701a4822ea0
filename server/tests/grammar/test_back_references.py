import random
import re

import pytest
from grammar_helpers import accepts, build, matched, texts

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._regex.lowering import range_budget, search_expr, whole_match
from text_generation_server.grammar._regex.reader import Reading


def random_pattern(rng: random.Random, groups: list[bool], depth: int = 3) -> str:
    """`groups` says of each so far whether it is closed."""
    closed = [number for number, done in enumerate(groups, 1) if done]
    kind = rng.choice(["seq", "seq", "seq", "group", "group", "alt", "repeat", "look", "if"]) if depth else ""
    if not kind or (kind == "if" and not closed):
        if closed and rng.random() < 0.5:
            return rf"\{rng.choice(closed)}"
        return rng.choice(["a", "b", "[ab]", "-?", "[ab-]", r"\b", "a{,2}"])
    if kind == "group":
        groups.append(False)
        number, body = len(groups), random_pattern(rng, groups, min(depth - 1, 1))
        groups[number - 1] = True
        return f"({body})"
    first = random_pattern(rng, groups, depth - 1)
    if kind == "repeat":
        return f"(?:{first}){rng.choice(['*', '+', '?', '{2}', '{1,3}'])}"
    if kind == "look":
        return f"(?{rng.choice('=!')}{first})"
    second = random_pattern(rng, groups, depth - 1)
    if kind == "if":
        return f"(?({rng.choice(closed)}){first}|{second})"
    return first + second if kind == "seq" else f"(?:{first}|{second})"


def test_matches_and_searches_find_what_re_finds():
    rng, candidates, tried = random.Random(0), list(texts("ab-", 4)), 0
    for _ in range(500):
        groups = []
        pattern = random_pattern(rng, groups) + random_pattern(rng, groups)
        if not re.search(r"\\\d|\(\?\(", pattern):
            continue
        try:
            whole, found = (
                whole_match(pattern, range_budget()),
                search_expr(pattern, Reading.PYTHON, range_budget()),
            )
        except GrammarError as error:
            assert re.search("move the group out|over 1000 texts", str(error)), pattern
            continue
        tried += 1
        assert matched(whole, candidates) == set(filter(re.compile(pattern).fullmatch, candidates)), pattern
        assert matched(found, candidates) == set(filter(re.compile(pattern).search, candidates)), pattern
    assert tried > 100


@pytest.mark.parametrize(
    ("pattern", "alphabet"),
    [
        (r"""(['"])a{2,3}\1""", "a'\""),
        (r"(?P<x>a|bb)-(?P=x)", "ab-"),
        (r"(?i)(a|ab)-\1", "aAbB-"),
        (r"(a)(?i:\1)", "aA"),
        (r"([ab])+-\1", "ab-"),
        (r"(?:([ab])\1)+", "ab"),
        (r"(?!.*(.)\1)[abc]+", "abc"),
        (r"([ab])([ab])-?\2\1", "ab-"),
        (r"(<)?a+(?(1)>|;)", "<a>;"),
        (r"(-)?a\1?", "a-"),
        (r"""(["'])(?:(?=(\\?))\2.)*?\1""", "a'\"\\"),
        (r"(?=([ab]+))\1[bc]", "abc"),
        ("()" * 9 + r"(a|b)\10\141", "ab0"),
    ],
)
def test_common_shapes_agree_with_re(pattern, alphabet):
    candidates, grammar = list(texts(alphabet, 5)), build("regex", pattern)
    expected = set(filter(re.compile(pattern).fullmatch, candidates))
    assert expected and {text for text in candidates if accepts(grammar, text)} == expected


def test_javascript_names_a_group_in_its_own_way():
    grammar = build("json", {"type": "string", "pattern": r"^(?<mark>[*_])a\k<mark>$"})
    assert accepts(grammar, '"*a*"') and not accepts(grammar, '"*a_"')


@pytest.mark.parametrize("reference", [r"\g1", r"\g{1}", r"\g{q}", r"\k{q}", r"\k'q'"])
def test_pcre_refers_back_in_its_own_ways(reference):
    grammar = build("regex", f"(?<q>[*_])a{reference}")
    assert accepts(grammar, "*a*") and not accepts(grammar, "*a_")


def test_a_schema_avoids_a_group_that_took_no_part():
    """Python fails there, and JavaScript matches the empty text."""
    grammar = build("json", {"type": "string", "pattern": r"^(-)?(?!\1a)[ab]$"})
    assert accepts(grammar, '"b"') and accepts(grammar, '"-a"') and not accepts(grammar, '"a"')


def test_a_terminal_of_lark_may_refer_back():
    grammar = build("ebnf", 'start: TEXT "!"\nTEXT: /(?P<q>[\'`]).*?(?P=q)/\n', syntax="lark")
    assert accepts(grammar, "'a`'!") and not accepts(grammar, "'a`!") and not accepts(grammar, "'a''!")
