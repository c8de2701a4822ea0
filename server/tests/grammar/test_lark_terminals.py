"""Where a terminal of a Lark grammar ends. The oracle is lark, with its default lexer."""

import random
import re

import lark
import pytest
from grammar_helpers import accepts, allowed, build, texts, walks

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._ebnf import lexemes, lowering

SELECT = """
start: "select"i CNAME ("," CNAME)* "from"i CNAME ("limit" NUMBER "end")?
%import common (CNAME, NUMBER, WS)
%ignore WS
"""
LOOKS = [r"\b", r"\B", "^", "$", "(?=a)", "(?!a)", "(?!ab)", "(?=[ab]*-)", "(?<=a)", "(?<!b)", "(?<!a-)"]
LOOKS += [r"(?=a\b)", r"(?<=\ba)", "(?!(?<=a)b)"]
ENDS = ['"ab"', '"a"', '"-"', "/[ab]/"]
RULES = [
    "start: A B",
    "start: (A | END)+ B?",
    "start: END? x B\nx: A | END x B",
    "start: (A END?) ~ 1..2 | B ~ 2",
    "start: x\nx: x A | B | END",
]


def parses(parser: lark.Lark, text: str) -> bool:
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    except RuntimeError as error:  # lark's own fault, after it has found two parses
        assert "multiple start symbol items" in str(error)
    return True


def random_regex(rng: random.Random, depth: int = 2) -> str:
    if depth == 0:
        return rng.choice(["a", "b", "-", ".", "[ab]", "ab"])
    left, right = random_regex(rng, depth - 1), random_regex(rng, rng.randrange(depth))
    repeat = f"({left}){rng.choice(['*', '+', '?', '{1,2}'])}{rng.choice(['', '?'])}"
    return rng.choice([left + right, f"({left}|{right})", repeat, repeat + right, left + rng.choice(LOOKS)])


def random_terminal(rng: random.Random) -> str:
    """With a look or a lazy repeat at one end, which make it take just the match that `re` finds."""
    while True:
        body = random_regex(rng)
        pattern = rng.choice([rng.choice(LOOKS[:3] + LOOKS[8:11]) + body, body + rng.choice(LOOKS[3:8])])
        pattern = rng.choice([pattern, f".+?{body}", f"{body}-??"])
        if re._parser.parse(pattern).getwidth()[0] and re.search(pattern, " ".join(texts("ab-", 3))):
            return f"/{pattern}/"


def assert_same_language(source: str, candidates) -> None:
    parser = lark.Lark(source, ambiguity="forest")
    expected = {text for text in candidates if parses(parser, text)}
    try:
        grammar = build("ebnf", source)
    except GrammarError as error:
        assert "matches no text" in str(error) and not expected, source
        return
    assert {text for text in candidates if accepts(grammar, text)} == expected, source
    for text in candidates:
        matcher = grammar.matcher()
        assert not matcher.accept_tokens(list(text.encode())) or allowed(matcher), (source, text)


@pytest.mark.parametrize("seed", range(2))
def test_lazy_repeats_and_looks_mean_what_they_do_in_lark(seed):
    rng = random.Random(seed)
    for _ in range(20):
        terminals = f"A: {random_terminal(rng)}\nB: {random_terminal(rng)}\nEND: {rng.choice(ENDS)}"
        ignored = rng.choice(["", "", '%ignore "-"', "%ignore /-+/"])
        assert_same_language(f"{rng.choice(RULES)}\n{terminals}\n{ignored}", list(texts("ab-", 4)))


@pytest.mark.parametrize("large", [False, True])
def test_with_ignored_text_a_terminal_runs_as_far_as_it_can(monkeypatch, large):
    if large:  # where keywords, which are left out here, would be kept apart from names
        choose = lowering.choose_lexemes
        monkeypatch.setattr(lowering, "choose_lexemes", lambda *given: choose(*given) if given[2:] else None)
    rng = random.Random(large)
    patterns = ["a+", "[ab]+", "ab?", "a(ba)*", "[ab]{1,2}", "b[ab]*b", "a(-b)?", "[a-]+", "b(aa)?"]
    for _ in range(15):
        terminals = "A: /{}/\nB: /{}/\nEND: {}".format(*rng.sample(patterns, 2), rng.choice(ENDS[large:]))
        ignored = rng.choice(['"-"', "/-+/", "/-b*/"])
        assert_same_language(f"{rng.choice(RULES)}\n{terminals}\n%ignore {ignored}", list(texts("ab-", 4)))


def test_a_name_needs_a_space_before_a_keyword():
    good = ["select a from b", "selecta,c fromb", "select a from b limit1end", "select a from b limit 1e1end"]
    bad = ["selectafromb", "select afrom b", "select a from blimit 1 end"]
    assert_same_language(SELECT, good + bad)
    assert [accepts(build("ebnf", SELECT), text) for text in good + bad] == [True] * 4 + [False] * 3
    assert all(parses(lark.Lark(SELECT), text) for text in walks(build("ebnf", SELECT), count=5))


def test_a_large_grammar_keeps_its_names_on_the_lexer(monkeypatch):
    monkeypatch.setattr(lexemes, "MAX_ANALYSIS_STEPS", 40_000)
    words = [f"{first}{second}" for first in "pqrs" for second in "tuvwxyz"]
    options = " | ".join(f'"{word}"i start CNAME' for word in words)
    source = f'start: {options} | "not" start | CNAME\n%import common (CNAME, WS)\n%ignore WS'
    grammar = build("ebnf", source)
    assert accepts(grammar, "PT not qux y") and not accepts(grammar, "pta b")
    assert all(parses(lark.Lark(source), text) for text in walks(grammar, count=3))
    assert sum(name.startswith("#") for name in lowering.lower_ebnf(source, "lark").terminals) < 40


def test_without_ignored_text_a_plain_terminal_may_stop_early():
    assert accepts(build("ebnf", 'start: /[a-z]+/ "s" /.+?;/'), "cats!;")


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r'start: "title = " /".*?"/', ['title = "a b"', 'title = ""'], ['title = "a"b"', 'title = "\n"']),
        (r"start: /<!--.*?-->/s+", ["<!--a\n->--><!---->"], ["<!--a-->b-->"]),
        (r'start: /\w+?/ "x"', ["ax"], ["abx"]),
        (
            r'start: /let\b/ /[a-z ]{1,6}/ "=" /[0-9]{1,3}(?![0-9.])/ /[.0;]/?',
            ["let a=123;", "let a=1"],
            ["leta=1", "let a=1.", "let a=1230"],
        ),
        (r"start: /(?!(if|in)\b)[a-z]+/ /[ ;]/", ["iff;", "i "], ["if;", "in "]),
        (r"start: (/[a-z]+(?=\s*\()/ | /[0-9]/) /[ ()]+/", ["f  ()", "1 )"], ["f )", "f "]),
        (r'start: /[a-c]/ /(?<![ab])x/ | "é" /\bx/ | "éé" /\Bx/', ["cx", "ééx"], ["ax", "éx"]),
        (r"start: /^[a-z]+$/ /[\n;]/?", ["ab", "ab\n"], ["ab;"]),
        (r'start: (/^a$/m | "\n")+', ["a\n\na"], ["aa"]),
        ('start: S+\nS: "<" _IN ">"\n_IN: /.*?/', ["<a><b>"], ["<a>b>"]),
        (r'start: A "b"?' + '\nA: /a(?!c)/ | /ab(?!c)/ "b"', ["a", "ab", "abbb"], ["abbbb"]),
        (r'start: /".{0,300}?"/ "."', ['"' + "a" * 300 + '".'], ['"' + "a" * 301 + '".', '"a"b".']),
        (
            'start: /[a-z]{2,5000}/ ("x" | "(" start ")")\n%ignore " "',
            ["a" * 4999 + " x", "ab(cd x)"],
            ["a" * 5001 + " x", "abx", "a x"],
        ),
        (
            "start: (STRING | LONG_STRING | DEC_NUMBER)+\n%import python (STRING, LONG_STRING, DEC_NUMBER)",
            ['"a\\"b"', '"""a"b\n"""', "r'\\\\'0"],
            ['"a\\"', '"""a""', "01"],
        ),
    ],
)
def test_terminals_as_people_write_them(source, good, bad):
    grammar, parser = build("ebnf", source), lark.Lark(source)
    for text in good + bad:
        assert accepts(grammar, text) == parses(parser, text) == (text in good), text


@pytest.mark.parametrize("string", [r'/".*?(?<!\\)(\\\\)*?"/', "ESCAPED_STRING"])
def test_a_lazy_string_stays_one_lexeme(string):
    source = f'start: "[" start* "]" | {string}\n%import common.ESCAPED_STRING\n%ignore " "'
    ir = lowering.lower_ebnf(source, "lark")
    assert sum(name.startswith("#") for name in ir.terminals) < 12


def test_templates_and_redefinitions():
    source = """
    start: listed{pair{"a", B}, "-"} | x
    listed{item, gap}: item (gap item)*
    pair{left, right}: left right?
    B: "c"
    x: "-"
    %override B: "b"
    %extend x: "-" listed{B, "a"}
    """.replace("\n    ", "\n")
    assert_same_language(source, list(texts("ab-", 4)))
