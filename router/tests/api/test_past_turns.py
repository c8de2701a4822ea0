"""Histories as agent frameworks replay them."""

import json

import pytest

from text_generation_router.api.anthropic.body import InputMessage
from text_generation_router.api.openai.messages import ChatBody, to_conversation
from text_generation_router.chat.content_parts import IMAGE_MARK
from text_generation_router.errors import InvalidRequest
from text_generation_router.frontend.structure import OutputSpec
from text_generation_router.http.validation import validate

TEXT = {"type": "text", "text": "A quince."}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def read(role, **fields):
    body = validate(ChatBody, {"messages": [{"role": role, **fields}]})
    return to_conversation(body, OutputSpec()).messages[0]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning", "reasoning": "Hm."},
        {"type": "reasoning", "content": [], "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "reasoning_content", "reasoning_content": {"text": "Hm.", "signature": "c2ln"}},
        {"type": "think", "think": "Hm."},
        {"type": "reasoning.text", "text": "Hm."},
    ],
)
def test_a_reasoning_part_is_the_turns_reasoning(part):
    hidden = {"type": "redacted_thinking", "data": "c2ln"}
    wanted = {"role": "assistant", "content": "A quince.", "reasoning_content": "Hm."}
    assert read("assistant", content=[hidden, part, TEXT]) == wanted
    assert read("assistant", content=[part], reasoning_content="Hm.") == wanted | {"content": ""}
    for field in ("reasoning_details", "thinking_blocks"):
        assert read("assistant", content="A quince.", **{field: [part]}) == wanted
    with pytest.raises(InvalidRequest, match="of the type"):
        read("user", content=[part])
    block, _ = validate(InputMessage, {"role": "assistant", "content": [part, TEXT]}).content
    assert (block.type, block.thinking) == ("thinking", "Hm.")


@pytest.mark.parametrize(
    "part", [{"text": "Hm.", "thought": True}, {"reasoningContent": {"reasoningText": {"text": "Hm."}}}]
)
def test_reasoning_without_a_type(part):
    message = read("assistant", content=[{"type": "redacted-reasoning", "data": "c2ln"}, part, TEXT])
    assert (message["content"], message["reasoning_content"]) == ("A quince.", "Hm.")


def test_other_spellings_of_text_and_reasoning():
    message = read("assistant", content=["A ", {"type": "output_text", "text": "fig."}], reasoning="Hm.")
    assert (message["content"], message["reasoning_content"]) == ("A fig.", "Hm.")


def test_a_call_among_the_parts_is_skipped_only_beside_tool_calls():
    parts = [TEXT, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    assert (
        read("assistant", content=parts, tool_calls=[{"function": {"name": "f"}}])["content"] == "A quince."
    )
    with pytest.raises(InvalidRequest, match="tool_use"):
        read("assistant", content=parts)


@pytest.mark.parametrize(
    "result",
    [
        *(None, 0, 3.8, False, [], {}, ["é", "b"], [[1], None], {"high": "06:40"}),
        [{"type": "file", "name": "a.txt"}, {"type": "image", "name": "b.png"}],
        [TEXT | {"author": "Ada"}],
        [TEXT, 7],
        {"type": ["text"]},
    ],
)
def test_a_result_that_is_data_is_shown_whole_as_json(result):
    assert read("tool", content=result)["content"] == json.dumps(result, ensure_ascii=False)


def test_a_result_in_parts_stays_text_and_images():
    assert read("tool", content=[TEXT])["content"] == read("tool", content=TEXT)["content"] == "A quince."
    assert read("tool", content=[{"a": 1}, IMAGE])["content"] == '{"a": 1}' + IMAGE_MARK
    with pytest.raises(InvalidRequest, match="'audio'"):
        read("tool", content=[{"type": "audio", "data": "AAAA"}])


@pytest.mark.parametrize(
    ("text", "arguments"), [(r'{"a": "\ud83d"}', {"a": "\ufffd"}), ("null", {}), ("", {}), ('{"a', '{"a')]
)
def test_past_arguments_are_an_object_where_they_can_be(text, arguments):
    (call,) = read("assistant", tool_calls=[{"function": {"name": "f", "arguments": text}}])["tool_calls"]
    assert call["function"]["arguments"] == arguments
