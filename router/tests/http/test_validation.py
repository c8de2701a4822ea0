"""A refusal speaks of JSON, and costs no more for very many faults than for a few."""

import pytest
from pydantic import ValidationError

from text_generation_router.api.openai.completions import CompletionBody
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.tgi.generate import GenerateBody
from text_generation_router.api.tgi.vertex import VertexBody
from text_generation_router.errors import InvalidRequest
from text_generation_router.http.validation import validate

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
        model.model_validate(body)
    assert raised.value.error_count() < 10


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "`body`: Input should be an object"),
        ({"inputs": "a", "parameters": 1}, "`parameters`: Input should be an object"),
        ({"inputs": "a", "parameters": {"grammar": []}}, "`parameters.grammar`: Input should be an object"),
        ({"inputs": "a", "parameters": {"stop": 1}}, "`parameters.stop`: Input should be a valid array"),
    ],
)
def test_a_wrong_type_is_named_as_json_names_it(body, message):
    with pytest.raises(InvalidRequest) as raised:
        validate(GenerateBody, body)
    assert str(raised.value) == message
