"""Look-around beside a count, where llguidance is close to its work limits."""

import json
import random
import re

import numpy as np
import pytest
import regex
from grammar_helpers import accepts, allowed, build, smollm2, texts
from popular_patterns import POPULAR

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar._engines import llguidance
from text_generation_server.grammar._runtime.random_walk import walk

PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*\W)(?!.*password).{12,64}$"


def string(pattern, **lengths):
    return {"type": "string", "pattern": pattern, **lengths}


def written(text):
    return json.dumps(text, ensure_ascii=False)


def mutations(rng, text):
    for _ in range(30):
        at, new = rng.randrange(len(text)), rng.choice([*text, *'aZ0 .-/"', ""])
        yield text[:at] + new * rng.choice([1, 1, 2]) + text[at + rng.choice([0, 1, 1, 2]) :]


@pytest.mark.parametrize("pattern", POPULAR, ids=lambda pattern: POPULAR[pattern])
def test_popular_patterns_agree_with_re(pattern):
    oracle = (regex if "[[:" in pattern else re).compile(pattern)
    whole, searched = build("regex", pattern), build("json", string(pattern, maxLength=10_000))
    assert oracle.fullmatch(POPULAR[pattern])
    for text in [POPULAR[pattern], *mutations(random.Random(0), POPULAR[pattern])]:
        assert accepts(whole, text) == bool(oracle.fullmatch(text)), text
        assert accepts(searched, written(text)) == bool(oracle.search(text)), text


def random_pattern(rng):
    atoms = ["a", '"', "é", '[a"]', "aa", 'a"', ".", "[^a]"]
    looks = [
        ".*%s",
        ".*%s$",
        "(.*%s){2}",
        "%s",
        ".*%s.*$",
        ".{,30}%s",
        ".*%s+",
        "(?=.*a).*%s",
        ".{3,}%s?",
        ".*(%s|$).",
    ]
    parts = [
        f"(?{rng.choice('=!')}{rng.choice(looks) % rng.choice(atoms)})" for _ in range(rng.randint(1, 3))
    ]
    parts.insert(rng.choice([1, 3, 3]), rng.choice(["", ".*", ".{2,40}", "a*é", '[aé]+"[é"]*']))
    return "^" + "".join(parts) + rng.choice(["", "$", ".*$", '["a]*$'])


def test_schemas_accept_what_re_finds_and_have_no_dead_end():
    rng, candidates, tried = random.Random(0), list(texts('a"é', 4)), 0
    for _ in range(70):
        pattern, least, most = random_pattern(rng), rng.choice([0, 2]), rng.choice([3, 20, 1000])
        expected = {text for text in candidates if re.search(pattern, text) and least <= len(text) <= most}
        try:
            grammar = build("json", string(pattern, minLength=least, maxLength=most))
        except GrammarError as error:
            assert not expected and "unsatisfiable" in str(error), pattern
            continue
        tried += 1
        assert {text for text in candidates if accepts(grammar, written(text))} == expected, pattern
        assert not any(accepts(grammar, written(text) + "a") for text in expected), pattern
        for text in candidates:
            matcher = grammar.matcher()
            assert not matcher.accept_tokens(written(text)[:-1].encode()) or allowed(matcher), (pattern, text)
    assert tried > 30


@pytest.mark.parametrize(("least", "most"), [(0, 255), (0, 256), (0, 257), (70, 326), (0, 10_000)])
def test_a_large_length_is_exact(least, most):
    grammar = build("json", string(r"^(?!.*\.\.).*!$", minLength=least, maxLength=most))
    for length in (1, 64, 65, 69, 70, most - 1, most, most + 1):
        assert accepts(grammar, written("a" * (length - 1) + "!")) == (least <= length <= most), length
    matcher = grammar.matcher()
    assert matcher.accept_tokens(b'"' + b"a" * (most - 1)) and allowed(matcher) == [ord("!")]


def wordy(vocabulary, seed):
    """Picks long lower-case words where it can, which meet few conditions and never end a string."""
    rng = random.Random(seed)
    rank = np.array([bool(re.fullmatch(rb" ?[a-z]{7,}", data)) for data in vocabulary.token_bytes])
    return lambda options: int(rng.choice(words if len(words := options[rank[options]]) else options))


@pytest.mark.parametrize(
    ("pattern", "most", "budget"),
    [
        (r"^(?!.*\.\.).+$", 1000, 150),
        (r"^(?=.*foo)(?=.*é)(?!.*baz).+$", 10_000, 20),
        (r"^(?=.*\d)[a-z\d]+@(?!.*\.\.)[a-z.]+$", 10_000, 20),
        (r"^(?=.*a)(?=.*B)(?=.*c)(?=.*D)(?=.*1)(?=.*2)(?!.*z).*$", 300, 20),
        (r"^(?=.*//)(?!.*admin.*$)(?!(?:.*\s){40})(?!.*[A-Z]{3})[ -~]*$", 1024, 20),
        (r"^(?!.*admin)(?=(?:.*[!@#$%]){3})\S{8,}@\w+$", 10_000, 20),
        (PASSWORD, 10_000, 60),
        (r"^(?=(.*\d){2})(?=(.*[A-Z]){2})(?=(.*[a-z]){2})(?=(.*\W){2})(?!.*password).{12,64}$", 64, 60),
    ],
)
def test_a_real_vocabulary_reaches_the_length_or_is_closed_in_time(pattern, most, budget):
    text = json.loads(
        walk(build("json", string(pattern, maxLength=most), smollm2()), budget, wordy(smollm2(), 0))
    )
    assert re.search(pattern, text) and min(most, 60 if budget < 100 else most) <= len(text) <= most


def test_a_regex_with_many_conditions_uses_up_its_count():
    text = walk(build("regex", PASSWORD, smollm2()), 60, wordy(smollm2(), 1))
    assert re.fullmatch(PASSWORD, text) and len(text) == 64


def test_only_ascii_signs_are_counted():
    grammar = build("regex", r"(?=(.*\W){2}).+")
    assert (
        accepts(grammar, "a!€?")
        and not accepts(grammar, "a!€")
        and accepts(build("regex", r"(?=.*\W).+"), "€")
    )


def test_what_would_fail_in_the_middle_of_an_answer_is_refused(monkeypatch):
    monkeypatch.setattr(llguidance, "_REHEARSAL_LIMITS", llguidance._REHEARSAL_LIMITS._replace(fuel=10**6))
    pattern = "^" + "".join(f"(?=.*{letter})" for letter in "abcdefghijklmn")
    schema = {"type": "object", "properties": {"code": string(pattern, maxLength=10_000)}}
    with pytest.raises(GrammarError, match="too many conditions to enforce at once; drop a look-ahead"):
        build("json", schema, smollm2())
