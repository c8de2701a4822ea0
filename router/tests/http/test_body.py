"""A body with very many faults costs no more to refuse than one with a few."""

import json
import random

import pytest
from pydantic import ValidationError

from text_generation_router.api.openai.completions import CompletionBody
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.tgi.generate import GenerateBody
from text_generation_router.api.tgi.vertex import VertexBody
from text_generation_router.http import body_parser

WRONG = [None] * 1000
KEYS = {f"key{number}": 1 for number in range(1000)}


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (GenerateBody, {"parameters": {"stop": WRONG, "tools": WRONG, "logit_bias": KEYS}}),
        (GenerateBody, {"parameters": {"warpers": [KEYS]}}),
        (ChatBody, {"messages": WRONG, "stop": WRONG, "logit_bias": KEYS}),
        (ChatBody, {"messages": [{"role": "user", "content": WRONG, "tool_calls": WRONG}]}),
        (CompletionBody, {"prompt": WRONG}),
        (CompletionBody, {"prompt": [WRONG]}),
        (VertexBody, {"instances": WRONG}),
    ],
)
def test_checking_stops_at_the_first_wrong_item(model, body):
    with pytest.raises(ValidationError) as raised:
        model.model_validate_json(json.dumps(body))
    assert raised.value.error_count() < 10


def count_values(value):
    inside = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else None
    return 1 if inside is None else 1 + max(sum(map(count_values, inside)), 1)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_values_are_counted_outside_strings_wherever_the_slices_end(monkeypatch, size):
    monkeypatch.setattr(body_parser, "_SLICE_BYTES", size)
    rng = random.Random(size)

    def text():
        return "".join(rng.choices('\\\\",[{\n', k=rng.randrange(6)))

    for _ in range(100):
        value = {text(): [text(), {text(): 1}, [], *(text() for _ in range(rng.randrange(4)))]}
        body, count = json.dumps(value).encode(), count_values(value)
        assert (body_parser.exceeds_values(body, count - 1), body_parser.exceeds_values(body, count)) == (
            True,
            False,
        )
