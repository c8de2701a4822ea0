"""Calls /v1/responses and /v1/messages, and holds every answer and event against the official types."""

import json
import re

import anthropic.types
import openai.types.responses
from pydantic import TypeAdapter

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
FUNCTION = {"type": "function", "name": "weather", "description": "Finds it", "parameters": SCHEMA}
TOOL = {"name": "weather", "description": "Finds it", "input_schema": SCHEMA}

_RESPONSE_EVENT = TypeAdapter(openai.types.responses.ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
_RESPONSE_ORDER = re.compile(
    r"created in_progress (output_item.added "
    r"(content_part.added (\w+_text.delta )*\w+_text.done content_part.done |(\w+.delta )*\w+.done )"
    r"output_item.done )*(completed|incomplete) "
)
_MESSAGE_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )*content_block_stop )*"
    r"message_delta message_stop "
)


def events_of(response):
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), (
        response.text
    )
    *frames, rest = response.text.split("\n\n")
    named = [re.fullmatch(r"event: (\S+)\ndata: (.*)", frame).groups() for frame in frames if frame != ":"]
    events = [json.loads(data) for _, data in named]
    assert not rest and [name for name, _ in named] == [event["type"] for event in events]
    return events


def response_events(response):
    events = events_of(response)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        _RESPONSE_EVENT.validate_python(event, strict=True)
    return events


def respond(server, **body):
    """A greedy response, after checking that a stream adds up to the same."""
    body = {"temperature": 0, "max_output_tokens": 24} | body
    response = server.http.post(RESPONSES, json=body)
    assert response.status_code == 200, response.text
    openai.types.responses.Response.model_validate(whole := response.json(), strict=True)

    events = response_events(server.http.post(RESPONSES, json=body | {"stream": True}))
    assert _RESPONSE_ORDER.fullmatch(
        "".join(event["type"].removeprefix("response.") + " " for event in events)
    )
    streamed = events[-1]["response"]
    for index, item in enumerate(streamed["output"]):
        added, *inner, done = (event for event in events if event.get("output_index") == index)
        assert (done["item"], added["item"]["status"]) == (item, "in_progress")
        assert {event["item_id"] for event in inner} == {added["item"]["id"]} == {item["id"]}
        assert "".join(event.get("delta", "") for event in inner) == text_of(item)
    assert _without_ids(streamed["output"]) == _without_ids(whole["output"])
    assert (streamed["status"], events[0]["response"]["output"]) == (whole["status"], [])
    assert streamed["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    return whole


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def create_message(server, messages, **body):
    """A greedy message, after checking that Anthropic's client makes the same of a stream."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    body = {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 24} | body
    response = server.http.post(MESSAGES, json=body, params={"beta": "true"})
    assert response.status_code == 200, response.text
    whole = anthropic.types.Message.model_validate(response.json(), strict=True)

    events = events_of(server.http.post(MESSAGES, json=body | {"stream": True}))
    assert _MESSAGE_ORDER.fullmatch("".join(event["type"] + " " for event in events))
    for event in events:
        _MESSAGE_EVENT.validate_python(event, strict=True)
    with (
        anthropic.Anthropic(base_url=server.url, api_key="unused") as client,
        client.messages.stream(model="any", messages=[], max_tokens=1, extra_body=body) as stream,
    ):
        streamed = stream.get_final_message()
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    assert prompt_tokens(streamed.to_dict()) == prompt_tokens(response.json())
    assert _without_ids(streamed.to_dict()["content"]) == _without_ids(whole.to_dict()["content"])
    return response.json()


def prompt_tokens(reply):
    return reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]


def _without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id", "parsed_output")} for item in items]
