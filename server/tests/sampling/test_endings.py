"""Where a value ends, through the chooser, with a model that copies what it may of a text."""

import json
import random

import pytest
import torch
from choosing import DELTA, GAMMA, ops_for

from text_generation_proto.generate_pb2 import Sampling
from text_generation_server.grammar import Vocabulary, compile_grammar
from text_generation_server.sampling.guides.guide import GrammarGuide
from text_generation_server.sampling.state import SamplingState
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 256
VOCABULARY = Vocabulary([*(bytes([byte]) for byte in range(256)), b""], eos_token_ids=EOS)
CHOOSER = HeterogeneousNextTokenChooser(ops_for("torch"), VOCABULARY, GAMMA, DELTA)
INTEGERS = {"type": "json", "value": {"type": "array", "items": {"type": "integer"}, "maxItems": 1}}


def regex(pattern):
    return {"type": "regex", "value": pattern}


def copy(text, grammar, close=False, quoted=False, **sampling):
    """The sooner a byte comes in the rest of the text, the better. Then come a zero, a point, and EOS."""
    rest, written = text.encode(), b""
    guide = GrammarGuide(compile_grammar(grammar, VOCABULARY).matcher(), 60 if close else None, quoted)
    state = SamplingState([1], Sampling(**sampling), guide, max_new_tokens=60)
    while True:
        scores = torch.zeros(1, 257)
        for rank, token in reversed(list(enumerate([*rest, *b"0.", EOS] if rest else [EOS]))):
            scores[0, token] = 1000 - 20 * rank
        (chosen,) = CHOOSER(scores, [state])
        assert state.left and not chosen.steered
        if chosen.token == EOS:
            return written.decode()
        written += bytes([chosen.token])
        rest = rest[rest.find(chosen.token) + 1 :]


@pytest.mark.parametrize("close", [False, True])
@pytest.mark.parametrize(
    ("text", "grammar", "answer"),
    [
        ("[12.99]", INTEGERS, "[12]"),
        ("[4/5]", INTEGERS, "[4]"),
        ("[1,299]", INTEGERS, "[1299]"),
        ("876kg", regex(r"\d+"), "876"),
        ("876%", regex(r"\d+(\.\d+)?"), "876"),
        ("555-0134", regex(r"\d+"), "5550134"),
        ("12/34", regex(r"\d{4}"), "1234"),
        ("1/2", regex(r"\d+\.\d"), "1.2"),
        ('"15:45:00"Z"', {"type": "json", "value": {"type": "string", "format": "time"}}, '"15:45:00Z"'),
    ],
)
def test_a_number_ends_where_the_model_ends_it(text, grammar, answer, close):
    assert copy(text, grammar, close) == answer


def test_a_fraction_never_joins_an_integer_and_allowed_numbers_stay_as_they_are():
    rng = random.Random(0)
    numbers = {"type": "json", "value": {"type": "array", "items": {"type": "number"}}}
    for seed in range(30):
        text = json.dumps([value := round(rng.uniform(-1e5, 1e5), rng.randint(1, 4))])
        assert json.loads(copy(text, INTEGERS, sample=True, seed=seed)) == [int(value)]
        assert copy(text, numbers) == text


def test_a_quoted_answer_ends_at_the_closing_quote():
    drinks = {"type": "choice", "value": ["tea", "tea with milk"]}
    assert copy('tea" is my choice', drinks) == "tea with milk"
    assert copy('tea" is my choice', drinks, quoted=True) == "tea"
    assert copy('tea with milk"', drinks, quoted=True) == "tea with milk"
    assert copy('ab"cd"ef', regex("[a-z]{3,}"), quoted=True) == "abcd"


def test_min_new_tokens_outranks_the_model():
    assert copy("12.345", regex(r"\d+"), min_new_tokens=4) == "12345"
