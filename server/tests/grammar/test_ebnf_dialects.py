import random
import re

import pytest
from grammar_helpers import accepts, allowed, build, texts

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._ebnf import lexemes

CANDIDATES = list(texts("ab-", 4))


def language(grammar, candidates=CANDIDATES) -> set[str]:
    return {text for text in candidates if accepts(grammar, text)}


@pytest.mark.parametrize(
    ("syntax", "source", "pattern"),
    [
        ("w3c", "s ::= 'a' #x2D? [#x61-b]+", "a-?[ab]+"),
        ("w3c", 'root ::= "a" #x62', "ab"),
        ("w3c", 'root ::= [ab]+ - "ab"', "(?!ab$)[ab]+"),
        ("w3c", "root ::= [#x61#x62]", "[ab]"),
        ("w3c", "[1] S ::= x+ /* y ::= 'b' */ [ WFC: Prose ]\n[2a] x ::= [^b] - '-'", "a+"),
        ("w3c", 'root ::= x\n[2] x ::= "a"', "a"),
        ("w3c", "s ::= name - ('ab' | 'a') - 'b' '-'\nname ::= [ab]+", "(?!(ab|a|b)-)[ab]+-"),
        ("w3c", "s ::= (any* - (any* '--' any*)) ; any ::= [-ab] ;", "(?!.*--).*"),
        ("w3c", "<my list> ::= <an-item> | <my list> '-' <an-item>\n<an-item> ::= [a-b]", "[ab](-[ab])*"),
        ("w3c", "word = [a-b]{2,3} | ε", "([ab]{2,3})?"),
        ("iso", 'list = an item, {"-", an item}; (* x = y; *) an item = "a" | \'b\';', "[ab](-[ab])*"),
        ("iso", 's = 2 * "a", ["b"] | 3 * ["-"].', "aab?|-{0,3}"),
        ("iso", 's = {x}-, "-"; x = ("a" | "b" | "-") - "-";', "[ab]+-"),
        ("iso", 's = (/ "a" /), (: "b" :) / "-" ! ;', "a?b*|-"),
        ("iso", 's = x y z 2 * x\nx = "a"\ny z = "b"', "abaa"),
        ("iso", 's := x? x? "-"+ ; x := "a".."b"', "[ab]{0,2}-+"),
        ("iso", '<s> ::= [<sign>] <x> {<x>}\n<sign> ::= "-"\n<x> ::= "a" | ... | "b"', "-?[ab]+"),
        ("iso", 's ::= [ "-" ] "a"', "-?a"),
        ("iso", 's ::= [sign] "a"\nsign ::= "-"', "-?a"),
        ("iso", 'letter = "a" | "b"; word = letter, letter; pair = word, "-";', "[ab]{2}-"),
        ("iso", 'x = "b"; root = "a", x; other = "-";', "ab"),
        ("iso", 's = "a", t | ; t = s, "b";', "|ab|aabb"),
        ("gbnf", "root ::= a [a] a-b\na ::= [-]\na-b ::= [a-b]", "-a[ab]"),
        ("gbnf", 'root ::= "a" [-b] # x20', "a[-b]"),
    ],
)
def test_each_dialect_is_read_whether_named_detected_or_pasted(syntax, source, pattern):
    expected = set(filter(re.compile(pattern).fullmatch, CANDIDATES))
    comment = {"w3c": "/* it's\n a = [b] */", "iso": "(* it's\n a ::= b *)", "gbnf": "# it's a = 'b'"}[syntax]
    pasted = f"\ufeff{comment}\n\t{source}\t\n{comment}\n".replace("\n", "\r\n")
    for grammar in (build("ebnf", source, syntax=syntax), build("ebnf", source), build("ebnf", pasted)):
        assert language(grammar) == expected


@pytest.mark.parametrize(
    ("source", "syntax", "text"),
    [
        (r'root ::= "\n"', None, "\n"),
        (r'main ::= "\"" [\n]', None, '"\n'),
        (r'root ::= "\n"', "w3c", r"\n"),
        (r"s ::= '\' [^\]", None, r"\n"),
        (r's = "\n", "\"";', None, '\n"'),
        (r's = "\", "\n", "\";', None, "\\\\n\\"),
        (r's = "\", ", "\" ";', None, '", " '),
        ('root ::= "a" #x62', "gbnf", "a"),
        ('root ::= ["-"]', "gbnf", '"'),
        ("""root ::= ["'"] "a" ["'"]""", None, "\"a'"),
        ('root ::= ["a-z"]+', None, 'b"'),
        (r"root ::= \d+ \s \w", None, "12\t_"),
        ('root ::= ["-"]', "iso", ""),
    ],
)
def test_what_the_dialects_read_differently(source, syntax, text):
    assert accepts(build("ebnf", source, syntax=syntax), text)


@pytest.mark.parametrize(
    ("source", "mentions"),
    [
        (r"s ::= 'a' '\n'", "line 1, column 11.*escape"),
        (r"ws ::= [ \t]", "escape"),
        (r'root ::= "\n" #x20', "GBNF and W3C"),
        ('root ::= "a"{2} . #x20', "GBNF and W3C"),
        ('root ::= ["-"] "1"', "optional part"),
        ('root ::= [sign] "1"\nsign ::= "-"', "optional part"),
        ('root ::= ["-"] [0-9]', "optional part"),
        ('root ::= ["+" | "-"] [0-9]', "optional part"),
        ('root ::= x ["," x]\nx ::= [0-9]', "optional part"),
        ('root ::= ["very "] "good"', "optional part"),
        ('s ::= ["-"] [0-9]', "column 7.*optional part"),
        ("<s> ::= <t> + <t>\n<t> ::= 'a'", "quote the text"),
    ],
)
def test_a_text_with_two_readings_is_refused(source, mentions):
    with pytest.raises(GrammarError, match=f'{mentions}.*"syntax"'):
        build("ebnf", source)


@pytest.mark.parametrize(
    "members",
    [
        r'"\'"',
        r"'\"'",
        r"\"'",
        r'"a-c"',
        r'",.!"',
        r'" "',
        r'"\' "',
        r'^"\'"',
        r"\d",
        r"\w-.",
        r"^\s\d",
        r"\Sa-c\W",
    ],
)
@pytest.mark.parametrize("rest", ["[b]", '"b"{1}'])
def test_a_gbnf_class_is_read_as_re_reads_it(members, rest):
    members = members.replace(r"\'", "'")
    grammar, expected = build("ebnf", f"root ::= [{members}] {rest}"), members.replace(r"\w-", r"\w\-")
    for char in map(chr, [*range(128), 0xE9, 0x663]):
        assert accepts(grammar, char + "b") == bool(re.fullmatch(f"[{expected}]", char, re.ASCII)), char


@pytest.mark.parametrize("analysis_steps", [lexemes.MAX_ANALYSIS_STEPS, 0], ids=["lexemes", "characters"])
def test_a_difference_in_a_recursive_grammar_keeps_its_language(monkeypatch, analysis_steps):
    monkeypatch.setattr(lexemes, "MAX_ANALYSIS_STEPS", analysis_steps)
    rng = random.Random(analysis_steps)
    parts = ["[ab]+", "[ab]*", "[a]*[b]", "[ab]*[a][a][ab]*", "[a]", "([a][b])*", "[ab-][ab]?"]
    for _ in range(25):
        (keep, drop), after = rng.sample(parts, 2), rng.choice("ab-")
        words = [text for text in CANDIDATES if re.fullmatch(keep, text) and not re.fullmatch(drop, text)]
        expected = {"-"}
        for _ in range(3):
            longer = (word + inner + after for word in words for inner in expected)
            expected |= {text for text in longer if len(text) <= 4}
        source = f"s ::= (({keep}) - ({drop})) s '{after}' | '-' /* {analysis_steps} */"
        grammar = build("ebnf", source)
        assert language(grammar) == expected, source
        for text in CANDIDATES:
            matcher = grammar.matcher()
            assert not matcher.accept_tokens(list(text.encode())) or allowed(matcher), (source, text)


def test_look_around_within_a_lark_terminal():
    grammar = build("ebnf", 'start: PAIR start? "b"\nPAIR: /(?!aa)[ab]{2}/\n%ignore "-"')
    assert language(grammar) == set(filter(re.compile("-*(ab|ba|bb)-*b-*").fullmatch, CANDIDATES))


@pytest.mark.parametrize(
    ("source", "mentions"),
    [
        ("s ::= 'a' t\nt ::= #x20 u", "line 2, column 12, in rule 't': 'u' is not defined"),
        ("s ::= 'a'\nt ::= 'b' @", "line 2, column 11, in rule 't': can't read '@' as W3C"),
        ('s = "a", long name;', "line 1, column 10, in rule 's': 'long name' is not defined"),
        ('s = "a";\nmy rule = {"b";', "line 2, column 15, in rule 'my rule'.*as ISO"),
        ("s = ? any letter ?;", "column 5, in rule 's': the special sequence"),
        ('s = x y = "a";', "no end"),
        ("<digit> ::= 0 | 1", "line 1, column 13"),
        ("s ::= #xD800", "not a Unicode character"),
        ("s ::= [#x62-#x61]", "backwards"),
        ("s ::= 'a' - [ab]", "in rule 's'.*matches no text"),
        ("s ::= [ab]+ - t\nt ::= 'a' t 'b' | ''", "in rule 's': a difference can't use 't'"),
        ("s ::= ([ab]{1,900} - 'a') s 'a' | 'b'", "too large"),
        ('x = "a"; s = x; t = x;', "name its first rule 'root'"),
    ],
)
def test_errors_say_where_and_why(source, mentions):
    with pytest.raises(GrammarError, match=mentions):
        build("ebnf", source)
