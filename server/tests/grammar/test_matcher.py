import functools
import random

import numpy as np
import pytest
from grammar_helpers import BYTES, EOS, allowed, build, smollm2, smollm2_tokenizer

PERSON = {
    "type": "object",
    "properties": {"first name": {"type": "string", "maxLength": 6}, "age": {"type": "integer"}},
    "required": ["first name", "age"],
    "additionalProperties": False,
}
GRAMMARS = {
    "table": ("regex", "(ab|a)(12)?c{0,2} and é"),
    "lexer": ("regex", "[ab]{1,70}( and [à-ü])?"),
    "json": ("json", PERSON),
    "ebnf": ("ebnf", 'root ::= [ab]+ | "(" root ")" | root ", and " root'),
}
ENGINES = pytest.mark.parametrize("pattern", ["abc?", "abc{0,100}"], ids=["table", "lexer"])


@pytest.mark.parametrize("name", GRAMMARS)
def test_the_mask_is_every_token_that_is_accepted(name):
    vocabulary, rng = smollm2(), random.Random(0)
    matcher = build(*GRAMMARS[name], vocabulary).matcher()
    for _ in range(3):
        mask = allowed(matcher, vocabulary)
        assert mask == [token for token in range(vocabulary.size) if matcher.validate_tokens([token])]
        assert matcher.accept_tokens([rng.choice(mask)])
        assert matcher.accept_tokens(matcher.forced_tokens())


@pytest.mark.parametrize("name", GRAMMARS)
def test_any_series_of_calls_equals_a_new_matcher_given_the_same_tokens(name):
    grammar, rng = build(*GRAMMARS[name]), random.Random(1)
    matcher, history = grammar.matcher(), []
    for _ in range(500):
        action = rng.random()
        if action < 0.6:
            tokens = matcher.forced_tokens() if action < 0.2 else [rng.choice(allowed(matcher))]
            assert matcher.accept_tokens(tokens)
            history += tokens
        elif action < 0.75:
            count = rng.randint(0, min(len(history), 5))
            matcher.rollback(count)
            del history[len(history) - count :]
        elif action < 0.85:
            assert not matcher.accept_tokens([rng.choice(allowed(matcher)), 0xFE])
        elif action < 0.97:
            original, matcher = matcher, matcher.copy()
            original.reset()
        else:
            matcher.reset()
            history.clear()
        fresh = grammar.matcher()
        assert fresh.accept_tokens(history)
        mask = allowed(matcher)
        assert mask == allowed(fresh) == [t for t in range(BYTES.size) if matcher.validate_tokens([t])]
        assert matcher.forced_tokens() == fresh.forced_tokens()
        assert matcher.is_terminated() == bool({EOS, EOS + 1} & set(history))


@ENGINES
@pytest.mark.parametrize("eos", BYTES.eos_token_ids)
def test_each_eos_ends_a_complete_text_only(pattern, eos):
    matcher = build("regex", pattern).matcher()
    assert matcher.validate_tokens([*b"a", eos]) == 1
    assert matcher.validate_tokens([*b"ab", eos, *b"c"]) == 3
    assert matcher.accept_tokens(b"ab") and not matcher.is_terminated()
    assert allowed(matcher) == [ord("c"), *BYTES.eos_token_ids]
    assert matcher.accept_tokens([eos]) and matcher.is_terminated()
    assert allowed(matcher) == list(BYTES.eos_token_ids)
    matcher.rollback(1)
    assert matcher.accept_tokens(b"c") and not matcher.is_terminated()


@ENGINES
def test_bad_ids_and_rollbacks_leave_the_matcher_usable(pattern):
    matcher = build("regex", pattern).matcher()
    assert not any(matcher.accept_tokens([ord("a"), token]) for token in (-1, 299, 300, 301, 2**70))
    assert matcher.accept_tokens(np.array([ord("a")]))
    for count in (-1, 2):
        with pytest.raises(ValueError, match="roll back"):
            matcher.rollback(count)
    assert matcher.accept_tokens([ord("b"), EOS])


@ENGINES
@pytest.mark.parametrize(
    "row",
    [
        np.zeros(9, np.int32),
        np.zeros(10, np.int64),
        np.zeros((1, 10), np.int32),
        np.zeros(20, np.int32)[::2],
        np.frombuffer(bytes(40), np.int32),
        np.frombuffer(bytearray(41), np.int32, offset=1),
        [0] * 10,
    ],
)
def test_a_wrong_row_is_refused(pattern, row):
    with pytest.raises(ValueError, match=r"int32 NumPy array of shape \(10,\)"):
        build("regex", pattern).matcher().fill_bitmask(row)


def test_forced_tokens_follow_the_tokenizer_and_stop_before_a_choice():
    tokenizer = smollm2_tokenizer()
    matcher = build("json", PERSON, smollm2()).matcher()
    # The space and the quote are forced too, but ' "' may be the start of a longer token.
    assert matcher.forced_tokens() == tokenizer.encode('{"first name":')
    assert matcher.accept_tokens(tokenizer.encode('{"first name": "Ada",'))
    assert matcher.forced_tokens() == tokenizer.encode(' "age":')
    assert build("regex", "The answer is (yes|no)", smollm2()).matcher().forced_tokens() == tokenizer.encode(
        "The answer is"
    )


def _times(count, item):
    return {"type": "array", "items": item, "minItems": count}


@pytest.mark.parametrize(
    "schema",
    [
        _times(10, {"type": "string", "pattern": "^a{50000}$"}),
        {"type": "array", "contains": _times(1000, {"const": 1}), "minContains": 200},
        functools.reduce(lambda item, _: _times(2, item), range(18), {"const": 1}),
    ],
    ids=["pattern", "contains", "nesting"],
)
def test_enormous_forced_text_is_not_listed(schema):
    """Listing it would hold up every other request."""
    matcher = build("json", schema).matcher()
    assert matcher.forced_tokens() == [] and allowed(matcher)
    assert build("json", _times(10, {"type": "string", "pattern": "^a{50}$"})).matcher().forced_tokens()


def test_a_mask_after_a_rollback_is_not_the_one_before_it():
    """Both texts have as many lexemes, and end inside the same one."""
    matcher = build("ebnf", 'root ::= "(" root ")" | "[" root "]" | "x"+').matcher()
    assert matcher.accept_tokens(b"((x") and ord(")") in allowed(matcher)
    matcher.rollback(3)
    assert matcher.accept_tokens(b"[[x") and allowed(matcher) == [*b"]x"]


@pytest.mark.parametrize("seed", range(3))
def test_copies_that_share_a_parser_stay_independent(seed):
    grammar, rng = build("ebnf", 'root ::= ("(" root ")" | "[" root "]" | "x"+ ",")*'), random.Random(seed)
    walkers = [(grammar.matcher(), [])]
    for _ in range(400):
        matcher, history = rng.choice(walkers[-4:])
        if rng.random() < 0.1:
            walkers.append((matcher.copy(), history.copy()))
        elif rng.random() < 0.1:
            matcher.rollback(count := rng.randint(0, min(len(history), 3)))
            del history[len(history) - count :]
        fresh = grammar.matcher()
        mask = allowed(matcher)
        assert fresh.accept_tokens(history) and mask == allowed(fresh)
        history.append(rng.choice([token for token in mask if token not in BYTES.eos_token_ids]))
        assert matcher.accept_tokens(history[-1:])
        assert matcher.forced_tokens() == (fresh.accept_tokens(history[-1:]) and fresh.forced_tokens())


def test_looking_ahead_copies_no_parser():
    matcher = build("json", {"type": "array", "items": PERSON}).matcher()
    assert matcher.accept_tokens(b"[" + b'{"first name": "Ada", "age": 36}, ' * 30)
    parser, twin = matcher._cursor._parser, matcher.copy()
    assert twin.accept_tokens(twin.forced_tokens()) and allowed(twin) != allowed(matcher)
    assert twin._cursor._parser is matcher._cursor._parser is parser
