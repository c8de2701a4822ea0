"""A body with very many faults costs no more to refuse than one with a few."""

import json

import pytest
from pydantic import ValidationError

from text_generation_router.api.clouds import VertexBody
from text_generation_router.api.completions import CompletionBody
from text_generation_router.api.messages import ChatBody
from text_generation_router.api.native import GenerateBody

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
