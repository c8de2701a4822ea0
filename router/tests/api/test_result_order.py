"""A model knows which call a result answers only by its place."""

import pytest

from text_generation_router.api.openai.messages import ChatBody, image_sources, to_conversation
from text_generation_router.api.translation.history import History, ImagePart
from text_generation_router.chat.content_parts import IMAGE_MARK
from text_generation_router.frontend.structure import OutputSpec
from text_generation_router.http.validation import validate


def called(*ids):
    return {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": "f"}} for each in ids]}


def result(call_id, content=None):
    return {"role": "tool", "tool_call_id": call_id, "content": content or call_id}


def texts(body):
    return [message["content"] for message in to_conversation(body, OutputSpec()).messages]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([called("a", "b", "c"), result("c"), result("a"), result("b")], ["", "a", "b", "c"]),
        ([called("a"), {"role": "developer", "content": "Approved"}, result("a")], ["", "a", "Approved"]),
        (
            [called("a", "b"), result("b"), result("a"), called("b", "a"), result("a"), result("b")],
            ["", "a", "b", "", "b", "a"],
        ),
        ([called("a", "b", "a"), result("a"), result("b"), result("a")], ["", "a", "b", "a"]),
        ([called("a", "b"), result("x"), result("a")], ["", "x", "a"]),
        (
            [called("a", "b"), result("b", [{"type": "image_url", "image_url": "b"}]), result("a")],
            ["", IMAGE_MARK, "a"],
        ),
    ],
)
def test_results_follow_their_calls_where_ids_tell_them(messages, expected):
    assert texts(validate(ChatBody, {"messages": messages})) == expected


def test_the_images_of_results_follow_in_the_same_order():
    history = History()
    for name in "ab":
        history.add_call(name, "f", {}, "input")
    for name in "ba":
        history.add_result(name, [name, ImagePart(name, "input.0")], "input")
    body = validate(ChatBody, {"messages": history.finish()})
    assert texts(body) == ["", "a", "b", IMAGE_MARK * 2]
    assert [source.url for source in image_sources(body)] == ["a", "b"]
