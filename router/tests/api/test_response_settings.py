import pytest

from text_generation_router.api.responses.body import ResponsesBody
from text_generation_router.api.responses.request import ResponseRequest
from text_generation_router.errors import BodyTooLarge
from text_generation_router.http.validation import validate

LONG = "é" * 1_500_000  # six bytes each, as JSON


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"a": LONG}},
        {"instructions": LONG},
        {"tools": [{"type": "function", "name": "f", "other": LONG}]},
        {"text": {"format": {"type": "json_schema", "name": LONG, "schema": {}}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_a_response_repeats_is_bounded(fields):
    with pytest.raises(BodyTooLarge) as refusal:
        ResponseRequest(validate(ResponsesBody, {"input": "Hi", **fields}), [], {})
    assert [refusal.value.field] == list(fields)
