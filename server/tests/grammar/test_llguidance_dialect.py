"""What llguidance adds to Lark. The oracle is llguidance itself, given the grammar as it is written."""

import json
import random

import jsonschema
import pytest
from grammar_helpers import BYTES, EOS, accepts, build, texts, walks
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._ebnf.lowering import lower_ebnf

POINT = {
    "type": "object",
    "properties": {
        "x": {"type": "integer", "minimum": 0, "maximum": 120},
        "name": {"type": "string", "pattern": "^[a-c]+$", "maxLength": 900},
        "near": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    },
    "required": ["x"],
}
CALLS = r"""
start: (foo | bar)* TEXT
TEXT: /(.|\n)*/
head[lazy]: TEXT "<function"
foo: head "=foo>" %json {"type": "object"} "</function>"
bar: head "=bar>" /[0-9]+/ "</function>"
"""


class _Bytes:
    eos_token_id, bos_token_id, special_token_ids = EOS, None, (EOS,)
    tokens = BYTES.token_bytes[: EOS + 1]

    def __call__(self, data):
        return list(data)


TOKENIZER = LLTokenizer(TokenizerWrapper(_Bytes()))


def oracle(source):
    start = LLMatcher(TOKENIZER, source, log_level=0)
    assert not start.is_error(), start.get_error()

    def takes(text: str) -> bool:
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return takes


@pytest.mark.parametrize(
    "source",
    [
        'start: my-rule{2} "-"{,2} "b"{1,}\nmy-rule[capture]: "a" | "b"',
        'start: x "a"\nx[lazy]: /[ab]*/ "b"',
        'start: x+\nx[capture="c", suffix="ab"]: /.*/',
        'start: x "-"\nx[suffix=END]: /[ab]{1,30}/\nEND: /b-?a/',
        'start: (x "-")* TEXT\nx[lazy]: TEXT "ab"\nTEXT: /.*/',
        'start: x "-" | y "b"\nx[lazy]: /.*a/\ny[lazy]: /.*bb?-/',
        'start: A "-" A\nA: /[ab]+/ & ~/.*aa.*/ & /.{1,3}/ | "-"',
        'start: A\nA: %regex {"substring_chunks": ["ab", "-", "b", "a", "a-"]}',
        'start: A\nA: %regex {"substring_words": "ab-b--a"}',
        'start: "-" %regex {"substring_chars": "abba"}',
        '%llguidance {}\nstart: "a" /[ab]+/ "b"\n%ignore "-"',
        '%llguidance {"allow_initial_skip": true}\nstart: "a" "b"\n%ignore "-"',
        '%llguidance {"ignore_once": true}\n%ignore /-{1,2}/\nstart: "a" "b"',
    ],
)
def test_the_language_is_llguidances(source):
    grammar, takes = build("ebnf", source), oracle(source)
    candidates = list(texts("ab-", 5))
    assert [text for text in candidates if accepts(grammar, text)] == list(filter(takes, candidates))


def test_random_lazy_rules_and_intersections():
    rng = random.Random(0)
    parts = ["/[ab]+/", "/.*/", "/a*b/", "/.*ab.*/", "/(ab)+/", "/[a-]{2,3}/", "/.b?/"]
    for _ in range(10):
        one, two, three = rng.sample(parts, 3)
        body = rng.choice([one, f"{one} {two}", f"{one} | {two}", f"({one} | {two}) & ~{three}"])
        source = (
            f'start: x "-" start? "b"\nx[suffix="{rng.choice(["a", "ab", "b-"])}"]: A | "a"\nA: {body} | "b"'
        )
        grammar, takes = build("ebnf", source), oracle(source)
        assert all(accepts(grammar, text) == takes(text) for text in texts("ab-", 5)), source


def test_free_text_gives_way_to_a_call():
    grammar, takes = build("ebnf", CALLS), oracle(CALLS)
    good = ["Hi <fun", 'So: <function=foo>{"a": [1]}</function>\n<function=bar>7</function>.']
    bad = ["<function=baz>", "<function=bar>x</function>", "a <function"]
    for text in good + bad:
        assert accepts(grammar, text) == takes(text) == (text in good), text


@pytest.mark.parametrize("ignored", ["", '%ignore " "'])
def test_json_stands_between_other_text(ignored):
    source = f'start: "\\"[" item (";" item)? "."\nitem: %json {json.dumps(POINT, indent=1)}\n{ignored}'
    grammar = build("ebnf", source)
    assert accepts(grammar, '"[{"x":7,"near":[{"x": 120, "name": "ab"}]};{\n "x": 0\n}.')
    assert not accepts(grammar, '"[{"x":121}.') and not accepts(grammar, '"[{"x":1,"name":"d"}.')
    for text in walks(grammar, count=10):
        assert oracle(source)(text), text
        for part in text.strip('". ').removeprefix("[").split(";"):
            jsonschema.validate(json.loads(part), POINT)


def test_a_number_may_be_followed_by_a_digit_and_braces_may_be_in_strings():
    grammar = build("ebnf", 'start: %json {"enum": [1, 12, "} # //"]} "2" start?')
    assert accepts(grammar, '12122"} # //"2') and not accepts(grammar, "22")


@pytest.mark.parametrize(
    ("options", "text"),
    [({}, "[1,2]"), ({"item_separator": ", ", "key_separator": ": "}, "[1, 2]")],
)
def test_x_guidance_sets_the_layout(options, text):
    schema = {"const": [1, 2], "x-guidance": {"whitespace_flexible": False, **options}}
    assert set(walks(build("ebnf", f"start: %json {json.dumps(schema)}"), count=3)) == {text}


def test_the_text_and_the_syntax_are_enough_to_lower_it():
    ir = lower_ebnf(CALLS, "lark")
    assert ir.uniqueness is None and sum(name.startswith("#") for name in ir.terminals) < 60


@pytest.mark.parametrize(
    ("source", "mentions"),
    [
        ('start: x\nx[stop="a"]: /.*/', "line 2.*'stop' is not supported; write suffix="),
        ("start[max_tokens=5]: /.*/", "'max_tokens' is not supported"),
        ("start[lazy, temperature=0.7]: /.*/", "'temperature' is not supported"),
        ('start[lazy]: x\nx: "a"', "can't use the rule 'x'"),
        ("start: @other", "subgrammars"),
        ('start: x::0x0\nx::_: "a"', "parametric"),
        ('start: %int_ranges {"min": 1}', "'%int_ranges' is not supported"),
        ('%llguidance {"fast": true}\nstart: "a"', "line 1.*unknown option 'fast'"),
        ("start: %json {type: 1}", "column 8.*not JSON"),
        ('start: %json {"type": "object"', "ends too early"),
        ('start: %json {"uniqueItems": true}', "uniqueItems"),
        ('start: %json {"items": {"minProperties": 2}}', "minProperties"),
        ('start: %json {"x-guidance": {"whitespace_pattern": " *"}}', "x-guidance"),
        ('start: %json {"type": "integer", "minimum": 2, "maximum": 1}', "in rule 'start'.*unsatisfiable"),
        ("start: A\nA: %json {}", "belongs in a rule"),
        ('start: %regex {"type": "number"}', "substring_chunks"),
        ('start: "a" & "b"', "belong in a terminal"),
        ("start: A\nA: /a+?b/ & /.*/", "can't take '/a\\+\\?b/'"),
        ('start: A\nA: "a" & "b"', "matches no text"),
    ],
)
def test_what_can_not_be_enforced_is_refused_by_name(source, mentions):
    with pytest.raises(GrammarError, match=mentions):
        build("ebnf", source)
