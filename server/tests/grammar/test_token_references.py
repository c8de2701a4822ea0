import pytest
from grammar_helpers import BYTES, EOS, accepts, allowed, build, texts, walks

from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.grammar._ebnf.lowering import lower_ebnf
from text_generation_server.integrations._vocabularies import byte_vocabulary

AB, BA, AAB, TOOL = (BYTES.token_bytes.index(text) for text in (b"ab", b"ba", b"aab", b"<tool>"))


@pytest.mark.parametrize("head", ["root ::=", "start:"])
def test_an_id_stands_for_the_text_of_its_token(head):
    grammar = build("ebnf", f'{head} "-" (<[{AB}]> | <[{BA}-{AAB},48,{TOOL}]>)')
    assert set(walks(grammar, count=40)) == {"-ab", "-ba", "-aab", "-0"}
    assert grammar.matcher().accept_tokens([ord("-"), AB, EOS])


def test_each_vocabulary_has_its_own_reading():
    for word in (b"yes", b"no"):
        vocabulary = Vocabulary([word, b"<eos>"], eos_token_ids=1)
        assert walks(build("ebnf", "root ::= <[0]> <eos>", vocabulary), vocabulary, count=1) == [
            word.decode()
        ]


@pytest.mark.parametrize(
    "source",
    [
        "root ::= <a> !</a>* </a> x\nx ::= [b] x [b] | [a]",
        "root ::= <a> other* </a> x\nx ::= [b] x [b] | [a]\nother ::= (!</a>)",
        "root ::= <a> .* </a> x\nx ::= [b] x [b] | [a]",
        'start: <a> /(.|\\n)*/ </a> x\nx: "b" x "b" | "a"',
        'start: <a> TEXT </a> x\nx: "b" x "b" | "a"\nTEXT: /.{0,500}/\n%ignore " "',
    ],
)
def test_free_text_ends_at_the_token_that_closes_it(source):
    grammar = build("ebnf", source)
    for text in ("", "b</", "</</a", "é"):
        assert accepts(grammar, f"<a>{text}</a>bab") and not accepts(grammar, f"<a>{text}</a>-</a>a")
    assert sum(name.startswith("#") for name in lower_ebnf(source, "ebnf").terminals) < 20


@pytest.mark.parametrize("source", [f"root ::= !<[{AB},{TOOL},45]>+", f"start: <[^{AB},45]>+"])
def test_negated_tokens_are_kept_out_of_a_repeat(source):
    grammar = build("ebnf", source)
    for text in texts("ab-", 4):
        assert accepts(grammar, text) == (text != "" and "ab" not in text and "-" not in text), text


def test_a_negated_token_alone_is_any_one_other_token():
    grammar = build("ebnf", f'root ::= "-" !<[{AB},97]>? "-"')
    fitting = [text for text in texts("ab", 3) if accepts(grammar, f"-{text}-")]
    assert fitting == ["", "b", "ba", "aab"]


@pytest.mark.parametrize("end", ["<end>", f"<[{EOS}]>"])
def test_a_token_that_ends_the_text_stands_for_its_end(end):
    grammar = build("ebnf", f'root ::= ("a" ({end} | ","))+ "b"?')
    assert [text for text in texts("a,b", 3) if accepts(grammar, text)] == ["a", "a,", "a,a", "a,b"]
    matcher = build("ebnf", f'start: "a" {end}').matcher()
    assert matcher.accept_tokens(b"a") and allowed(matcher) == [EOS, EOS + 1]


def test_without_a_model_a_name_is_text_and_an_id_is_refused():
    only_bytes = byte_vocabulary()
    assert accepts(build("ebnf", "root ::= <think>", only_bytes), "<think>")
    with pytest.raises(GrammarError, match="without a model"):
        build("ebnf", "root ::= <[97]>", only_bytes)
    with pytest.raises(GrammarError, match="without a model"):
        lower_ebnf("root ::= <[97]>", "gbnf")


@pytest.mark.parametrize(
    ("source", "mentions"),
    [
        ("root ::= <tool>", "column 10, in rule 'root': the token '<tool>' is special"),
        (f"start: <[{TOOL}]>", "is special"),
        ("root ::= <[200]>", "not a whole character"),
        ("root ::= <[300]>", "no token '300'; its ids go from 0 up to 299"),
        ("root ::= <[9-7]>", "no token '9-7'"),
        (f"root ::= <[1-{'9' * 5000}]>", "no token"),
        ("root ::= <[a]>", "write ids as in"),
        ("root ::= !<[97]>{1,9}", "tokens can't be counted"),
        ('root ::= !<[97]> | "(" root ")"', "tokens can't be counted"),
        ("root ::= [ab]* !<[97]>", "tokens can't be counted"),
        ("root ::= !<[97]> !<[98]>", "tokens can't be counted"),
        ("root ::= !<[0-99]>*", "at most 32 tokens"),
        ('root ::= <end> "a"', "matches no text.*ends the text"),
        ('root ::= <item>\nitem ::= "a"', "write item for the rule"),
        ("start: A\nA: <a>", "belongs in a rule"),
    ],
)
def test_errors_say_where_and_why(source, mentions):
    with pytest.raises(GrammarError, match=mentions):
        build("ebnf", source)
