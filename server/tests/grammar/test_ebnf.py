import json
import random

import lark
import pytest
from grammar_helpers import accepts, build, smollm2, texts, walks

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._ebnf import lexemes
from text_generation_server.grammar._ebnf.lowering import lower_ebnf
from text_generation_server.grammar._engines.llguidance_syntax import write

JSON_GBNF = r"""
root   ::= value
value  ::= (object | array | string | number | "true" | "false" | "null") ws
object ::= "{" ws (member ("," ws member)*)? "}"
member ::= string ws ":" ws value
array  ::= "[" ws (
             value ("," ws value)*   # no trailing comma
           )? "]"
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]+)?
ws     ::= ([ \t\n] ws)?
"""
ARITHMETIC = """
?start: sum
?sum: product | sum "+" product -> add
    | sum "-" product
?product: atom | product ("*" | "/") atom
atom.2: NUMBER | NAME | "(" sum ")" | "not"i atom | text
text: ESCAPED_STRING
%import common.CNAME -> NAME
%import common (NUMBER, WS, SH_COMMENT, ESCAPED_STRING)
%ignore WS
%ignore SH_COMMENT  // up to the end of the line
"""


def parses(parser: lark.Lark, text: str) -> bool:
    try:
        parser.parse(text)
    except lark.UnexpectedInput:
        return False
    return True


def lark_parser(grammar: str) -> lark.Lark:
    return lark.Lark(grammar, ambiguity="forest")


def random_body(rng: random.Random, depth: int = 2) -> str:
    """In the syntax that GBNF and Lark share."""
    if depth == 0:
        return rng.choice(['"a"', '"b"', '"ab"', '"aa"', '"a"+', '("a" | "b")*', '"é"', '"è"', "x", "y", "x"])
    left, right = random_body(rng, depth - 1), random_body(rng, rng.randrange(depth))
    return rng.choice(
        [f"{left} {right}", f"{left} {right}", f"({left} | {right})", f"({left})" + rng.choice("*+?")]
    )


def language(bodies: dict[str, str], longest: int) -> set[str]:
    """Every text of `root` up to a length, by expanding the rules until nothing new turns up."""
    reader = lark.Lark(
        """
        choice: sequence ("|" sequence)*
        sequence: (atom | repeat)*
        repeat: atom /[*+?]/
        ?atom: /"[^"]*"/ | /[xy]/ | "(" choice ")"
        %ignore " "
        """,
        start="choice",
        parser="lalr",
    )
    trees = {name: reader.parse(body) for name, body in bodies.items()}
    known: dict[str, set[str]] = {name: set() for name in bodies}

    def join(heads, tails):
        return {head + tail for head in heads for tail in tails if len(head + tail) <= longest}

    def expand(node) -> set[str]:
        if isinstance(node, str):
            return known.get(node, {node[1:-1]})
        if node.data == "choice":
            return set().union(*map(expand, node.children))
        found = {""}
        if node.data == "sequence":
            for child in node.children:
                found = join(found, expand(child))
            return found
        once, count = expand(node.children[0]), node.children[1]
        for _ in range(1 if count == "?" else longest):
            found |= join(found, once)
        return join(once, found) if count == "+" else found

    while (grown := {name: expand(tree) for name, tree in trees.items()}) != known:
        known = grown
    return known["root"]


@pytest.mark.parametrize("analysis_steps", [lexemes.MAX_ANALYSIS_STEPS, 0], ids=["lexemes", "characters"])
def test_greedy_lexing_never_changes_the_language(monkeypatch, analysis_steps):
    monkeypatch.setattr(lexemes, "MAX_ANALYSIS_STEPS", analysis_steps)
    rng = random.Random(analysis_steps)
    for _ in range(50):
        bodies = {
            "root": f"{random_body(rng, 1)} x {random_body(rng, 1)}",
            "x": f'{random_body(rng)} | {random_body(rng, 0)} y {random_body(rng, 0)} | "b"',
            "y": f"{random_body(rng)} | " + rng.choice(["", '"a"']),
        }
        source = "\n".join(f"{name} ::= {body}" for name, body in bodies.items())
        grammar, expected = build("ebnf", source), language(bodies, 4)
        assert {text for text in texts("abéè", 4) if accepts(grammar, text)} == expected, source


@pytest.mark.parametrize(
    ("gbnf", "oracle"),
    [
        ('root ::= [ab]+ "b" root "c" | ""', 'start: (("a"|"b")+ "b" start "c")?'),
        ('root ::= root root | "a" root "b" | "c" |', 'start: start start | "a" start "b" | "c" |'),
        ('root ::= x "c"\nx ::= y "a" | "b"\ny ::= x | ""', 'start: x "c"\nx: x? "a" | "b"'),
        ('root ::= ("a" root "b"){1,2} | "c"{2,}', 'start: ("a" start "b")~1..2 | "c" "c"+'),
        ('root ::= "a" root | root "b" | "c"', 'start: "a" start | start "b" | "c"'),
        ('root ::= "ab" root?', 'start: "ab"+'),
    ],
)
def test_recursion_ambiguity_and_repeats_agree_with_lark(gbnf, oracle):
    parser, grammars = lark_parser(oracle), (build("ebnf", gbnf), build("ebnf", oracle))
    for text in texts("abc", 5):
        assert [accepts(grammar, text) for grammar in grammars] == [parses(parser, text)] * 2, text
    assert all(parses(parser, text) for text in walks(grammars[0], count=5, steps=20))


def test_json_in_gbnf_with_a_real_vocabulary():
    assert accepts(build("ebnf", JSON_GBNF), json.dumps({"a": [1.5, 'é"', None], "b": {}}, indent=1))
    for text in walks(build("ebnf", JSON_GBNF, smollm2()), smollm2(), count=20):
        assert isinstance(json.loads(text), dict | list | str | int | float | None)


def test_a_string_stays_one_lexeme():
    (line,) = (
        line
        for line in write(lower_ebnf(JSON_GBNF, "gbnf")).split("\n")
        if "bfnrt" in line or "0-9A-F" in line
    )
    assert line.startswith("T") and r"\x{22}" in line


def test_lark_outputs_parse():
    parser = lark_parser(ARITHMETIC)
    for text in walks(build("ebnf", ARITHMETIC), count=40, steps=40):
        assert parses(parser, text), text


@pytest.mark.parametrize(
    "text",
    [" 1.5 * (x+2) ", "NOT nothing", "1 # a\n+ 2 # b", "# a 1", "1 # a + 2", "1 2", '"a\\"b"', '"a"b"', ""],
)
def test_ignored_text_is_where_lark_allows_it(text):
    assert accepts(build("ebnf", ARITHMETIC), text) == parses(lark_parser(ARITHMETIC), text)


@pytest.mark.parametrize(
    ("body", "ignored"),
    [
        ('"a" NEWLINE "a"', ["WS"]),
        ('"a" " " "a"', ["WS", "SH_COMMENT"]),
        ('"a" NEWLINE start?', ["WS", "SH_COMMENT"]),
        ('"a" NEWLINE', ["WS_INLINE", "SH_COMMENT"]),
        ('"a" /[a ]{2}/', ["WS"]),
        ('"a" /( ?#)?( |a#)/', ["WS"]),
        ('"a" /(?!aa)[a ]{2}/', ["WS"]),
        ('"a" "a"', ["WS | SH_COMMENT"]),
        ('"a" "a"', [r"/\s+|#[^\n]*/"]),
    ],
)
def test_ignored_text_runs_as_far_as_it_can(body, ignored):
    imports = "%import common (WS, WS_INLINE, NEWLINE, SH_COMMENT)"
    source = "\n%ignore ".join([f"start: {body}\n{imports}", *ignored])
    grammar, parser = build("ebnf", source), lark_parser(source)
    for text in texts("a #\n", 4):
        assert accepts(grammar, "a" + text) == parses(parser, "a" + text), text


def test_lark_terminals():
    source = r"""
    start: KEY "=" [VALUE ("," VALUE)~1..2] C_COMMENT?
    KEY: ("a".."c" | /x\/y/i)+
    VALUE: "\x41\t\d" | "\\" | /\d{2}/
    %import common.C_COMMENT
    %ignore " "
    """.replace("\n    ", "\n")
    grammar, parser = build("ebnf", source), lark.Lark(source)
    for text in [
        "ab =",
        "a b=",
        "X/y=12, \\",
        "a=12",
        "a=A\t\\d,12,12",
        "a=/* * **/",
        "a=/**/*/",
        "a=1 2,12",
    ]:
        assert accepts(grammar, text) == parses(parser, text), text


def test_gbnf_literals():
    grammar = build(
        "ebnf", r'root ::= "\x41\u00e9\U0001F994\"#" [\]\-a-c-] [^a-z] . my-rule{ 2 } my-rule ::= "x"'
    )
    assert accepts(grammar, 'Aé🦔"#]A\nxx') and accepts(grammar, 'Aé🦔"#-é.xx')
    assert not accepts(grammar, 'Aé🦔"#dA.xx') and not accepts(grammar, 'Aé🦔"#]a.xx')


@pytest.mark.parametrize("more", ["", ' | "(" root ")"'])
def test_two_options_may_spell_the_same_text(more):
    grammar = build("ebnf", f'root ::= x " " y | "ab cd" | "a" "b cd"{more}\nx ::= "ab"\ny ::= "cd"')
    assert accepts(grammar, "ab cd")


def test_long_texts_and_large_counts():
    assert accepts(build("ebnf", 'root ::= "a" root | "b"'), "a" * 5000 + "b")
    grammar = build("ebnf", 'root ::= x{300,2000000000}\nx ::= "(" x ")" | "a"')
    assert accepts(grammar, "a" * 299 + "(a)") and not accepts(grammar, "a" * 299)


def test_a_long_chain_of_rules_does_not_overflow_the_stack():
    rules = "".join(f'r{n} ::= "a" r{n + 1} | "b"\n' for n in range(4000))
    assert accepts(build("ebnf", f'root ::= r0\n{rules}r4000 ::= "c"'), "aaab")


@pytest.mark.parametrize("source", ['# a: b\nroot ::=\t"a" |\n\t"::="', '// a ::= b\nstart:\t"a"\n\t| "::="'])
def test_the_dialect_is_detected_in_pasted_text(source):
    grammar = build("ebnf", "\ufeff" + source.replace("\n", "\r\n") + "\r\n")
    assert accepts(grammar, "a") and accepts(grammar, "::=") and not accepts(grammar, "b")


def test_syntax_names_the_dialect():
    assert accepts(build("ebnf", 'start: "a"', syntax="lark"), "a")
    with pytest.raises(GrammarError, match="as GBNF"):
        build("ebnf", 'start: "a"', syntax="gbnf")
    with pytest.raises(GrammarError, match="'root'"):
        build("ebnf", 'main ::= "a"', syntax="gbnf")


@pytest.mark.parametrize("head", ["root ::=", "start:"])
def test_a_literal_can_not_inject_engine_syntax(head):
    text = '<tool>/ "\n%llguidance {} %json {}'
    assert set(walks(build("ebnf", f"{head} {json.dumps(text)}"), count=3)) == {text}


@pytest.mark.parametrize(
    ("source", "mentions"),
    [
        ('root ::= size " " flavour\nsize ::= "s"', "line 1, column 19, in rule 'root': 'flavour' is not"),
        ('start: a\na: "x" B', "line 2, column 8, in rule 'a': 'B' is not defined"),
        ('root ::= x\nx ::= "a" @', "line 2, column 11, in rule 'x'"),
        ('root ::= "a', "line 1, column 10.*must close"),
        ('root ::= ("a"', "ends too early"),
        ('root ::= "a"\nroot ::= "b"', "line 2.*twice"),
        ('root ::= "a" | x\nx ::= "b" x', "line 2.*'x'.*matches no text"),
        ("root ::= []", "matches no text"),
        ("", "'start'"),
        ('root ::= "a"{2,1}', "column 13.*minimum"),
        ('root ::= x{1000}\nx ::= "a"{1000}', "demands"),
        (r'root ::= "\d"', "unknown escape"),
        (r'root ::= "\ud800"', "not a Unicode character"),
        ("root ::= [z-a]", "backwards"),
        ('start: "a"\n%lark {}', "line 2.*'%lark' is not supported"),
        ("start: A\n%import .common.WS -> A", "line 2.*only lark's own"),
        ("start: A\n%declare A", "line 2, column 10: 'A' is only declared"),
        ('start: "a"\n%extend x: "b"', "line 2.*'x' is not defined before"),
        ("start: A\n%import common.A", "no terminal 'A'"),
        ('start: "a"\n%import common', "name the terminals"),
        ('start: "a".."z"i', "column 8.*no flag"),
        ('start: "a"\nA: A\n%ignore A', "recursive"),
        ('start: list{"a"}', "no template 'list'"),
        ("start: t{start}\nt{x}: x | t{u{x}}\nu{x}: x", "templates may be used in at most"),
        ('start: "<" /.*?/ ">"', "lazy repeat in .* always stops at once"),
        ('start: /a(?!b)/ "b"', "in rule 'start'.*matches no text: a look-around"),
        ('start: /[a-z ]+/ "s"\n%ignore " "', "matches no text.*would run on"),
        ('start: A\nA: a\na: "a"', "can't use the rule 'a'"),
        ('start: A\nA: "a" A?\n%ignore " "', "recursive"),
    ],
)
def test_errors_say_where_and_why(source, mentions):
    with pytest.raises(GrammarError, match=mentions):
        build("ebnf", source)


def test_a_long_list_of_words_stays_one_terminal_but_an_expansion_does_not(monkeypatch):
    """Cut into characters, 50,000 words would need more symbols than the parser has."""
    monkeypatch.setattr(lexemes, "_MAX_LEXEME_SIZE", 50)
    words = "word ::= " + " | ".join(f'"w{number}"' for number in range(200))
    assert not lower_ebnf(f'root ::= word ("," word)*\n{words}', "gbnf").rules
    assert lower_ebnf(f'root ::= pair "," pair\npair ::= word "=" word\n{words}', "gbnf").rules
