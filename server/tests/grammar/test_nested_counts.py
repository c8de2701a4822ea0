"""Repeats inside repeats keep their texts when they are rewritten."""

import random
import re

import pytest
from grammar_helpers import matched, texts

from text_generation_server.grammar._ir import nested_counts
from text_generation_server.grammar._ir.expr import Alt, Repeat, Seq, Text, repeat, to_regex


def random_repeat(rng, depth):
    kind = rng.choice([Repeat, Seq, Seq, Alt]) if depth else Text
    if kind is Text:
        item = Text(rng.choice(["a", "b", "ab"]))
    elif kind is Repeat:
        item = random_repeat(rng, depth - 1)
    else:
        item = kind((random_repeat(rng, depth - 1), random_repeat(rng, 0)))
    least = rng.choice([0, 0, 1, 1, 2, 3])
    return repeat(item, least, rng.choice([None, least + 1, least + 2, max(least, 2)]))


@pytest.mark.parametrize("longest", [3, 6])
def test_the_texts_stay_the_same(longest, monkeypatch):
    monkeypatch.setattr(nested_counts, "_SMALL_COUNT", 1)
    rng, candidates, changed = random.Random(longest), list(texts("ab", longest)), 0
    for _ in range(200):
        expr = random_repeat(rng, 1)
        if (simpler := nested_counts.with_fewer_ways(expr, longest)) is not expr:
            changed += 1
            oracle = re.compile(to_regex(expr))
            assert matched(simpler, candidates) == set(filter(oracle.fullmatch, candidates)), oracle
    assert changed > 50
