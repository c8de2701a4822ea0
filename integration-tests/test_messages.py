"""Anthropic's Messages API. The chat route is the oracle for what the model reads and writes."""

import decimal
import json
import re

import anthropic
import jsonschema
import pydantic
import pytest
from agent_routes import MESSAGES, SCHEMA, TOOL, create_message, prompt_tokens
from openai_routes import CHAT, ask, user

QUESTION = "What is the capital of France?"
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"unit": "C"}}
CALLED = [
    *user("A"),
    {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"unit": "C"}}}]},
]
NOTES = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Cold"}}


class Unit(pydantic.BaseModel):
    metric: bool


def said(role, content):
    return {"role": role, "content": content}


def fleeting(content):
    return said("system", content) | {"clear_at": "next_user_message"}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def used(*after, **result):
    thought = {"type": "redacted_thinking", "data": "opaque"}
    block = {"type": "tool_result", "tool_use_id": "toolu_1", **result}
    return [*user("A"), said("assistant", [thought, USE]), *user([block, *after])]


def count(server, messages, **body):
    response = server.http.post(f"{MESSAGES}/count_tokens", json={"messages": messages, **body})
    return anthropic.types.MessageTokensCount.model_validate(response.json(), strict=True).input_tokens


@pytest.mark.parametrize(
    ("body", "messages"),
    [
        ({"messages": user(QUESTION), "system": "Be brief."}, [said("system", "Be brief."), *user(QUESTION)]),
        (
            {
                "system": [text("x-anthropic-billing-header: cc_version=1;"), text("A"), text("B")],
                "messages": [*user([NOTES, text("C")]), said("system", [text("D")])],
            },
            [said("system", "A\nB"), *user("Notes\nCold\nC\n\nD")],
        ),
        (
            {"messages": [*user(QUESTION), said("assistant", [text("It is")])]},
            [*user(QUESTION), said("assistant", "It is")],
        ),
        (
            {"messages": [*user("A"), fleeting("B"), said("assistant", "C"), *user("D"), fleeting("E")]},
            [*user("A"), said("assistant", "C"), *user("D\n\nE")],
        ),
        ({"messages": [*user("A"), {"role": "system", "output_config": {"effort": "low"}}]}, user("A")),
        ({"messages": used(text("And?"), content=[text("9")])}, [*CALLED, said("tool", "9"), *user("And?")]),
        ({"messages": used(content="No sky", is_error=True)}, [*CALLED, said("tool", "Error:\nNo sky")]),
        ({"messages": used(content={"é": [1]})}, [*CALLED, said("tool", '{"é": [1]}')]),
        (
            {"messages": used(content=[{"type": "document"}])},
            [*CALLED, said("tool", '[{"type": "document"}]')],
        ),
        ({"messages": used()}, [*CALLED, said("tool", "")]),
    ],
)
def test_blocks_make_the_prompt_of_the_same_chat(server, body, messages):
    reply, expected = create_message(server, **body, max_tokens=4), ask(server, CHAT, messages=messages)
    assert count(server, **body) == prompt_tokens(reply) == expected["usage"]["prompt_tokens"]
    assert reply["content"] == [{"type": "text", "text": expected["choices"][0]["message"]["content"]}]


def test_the_official_client_goes_through_a_tool_loop_to_a_typed_answer(server):
    asked = {"model": "any", "max_tokens": 40, "extra_body": {"temperature": 0}}
    messages = user("Is it cold?")
    with anthropic.Anthropic(
        base_url=server.url, api_key="unused", _strict_response_validation=True
    ) as client:
        choice = {"type": "tool", "name": "weather"}
        first = client.messages.create(messages=messages, tools=[TOOL], tool_choice=choice, **asked)
        (call,) = first.content
        jsonschema.validate(call.input, SCHEMA)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "metric"}
        messages += [said("assistant", first.content), *user([result])]
        second = client.messages.parse(messages=messages, output_format=Unit, **asked)
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    assert isinstance(second.parsed_output, Unit)


def test_a_request_like_claude_codes_runs(server):
    reply = create_message(
        server,
        "Is it cold?",
        tools=[
            TOOL | {"cache_control": {"type": "ephemeral"}},
            TOOL | {"name": "later", "defer_loading": True},
        ],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 31999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "a"},
        output_config={"effort": "medium"},
        max_tokens=128_000,
    )
    assert (reply["stop_reason"], [block["name"] for block in reply["content"]]) == ("tool_use", ["weather"])


def test_a_deferred_tool_is_shown_once_something_refers_to_it(server):
    deferred, found = (
        TOOL | {"defer_loading": True},
        used(content=[{"type": "tool_reference", "tool_name": "weather"}]),
    )
    assert count(server, user("A"), tools=[deferred]) == count(server, user("A"))
    assert count(server, found, tools=[deferred]) == count(server, found, tools=[TOOL]) > count(server, found)
    shown, search = count(server, user("A"), tools=[TOOL]), {"type": "tool_search_tool_regex_20251119"}
    assert count(server, user("A"), tools=[deferred, search]) == shown
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    assert count(server, [*user("A"), said("system", [added])]) == shown
    assert count(server, [*user("A"), said("system", [added])], tools=[{"name": "weather"}]) == shown
    assert count(server, [*user("A"), said("system", [added, removed])]) == count(server, user("A"))


def test_the_model_sees_a_tools_examples(server):
    described = TOOL | {"description": 'Finds it\nExample input: {"unit": "C"}'}
    shown = count(server, user("A"), tools=[TOOL | {"input_examples": [{"unit": "C"}]}])
    assert shown == count(server, user("A"), tools=[described]) > count(server, user("A"), tools=[TOOL])


def test_formats_and_the_chat_routes_further_fields_are_enforced(server):
    form = {"type": "json_schema", "schema": SCHEMA}
    for fields in ({"output_config": {"format": form}}, {"output_format": form}):
        jsonschema.validate(
            json.loads(create_message(server, "Unit?", **fields)["content"][0]["text"]), SCHEMA
        )
    reply = create_message(
        server, "Hi", grammar={"type": "regex", "value": r"\d{3}"}, cache_salt="of messages"
    )
    assert (
        re.fullmatch(r"\d{3}", reply["content"][0]["text"]) and reply["usage"]["cache_read_input_tokens"] == 0
    )
    sampled = {"messages": user("Hi"), "max_tokens": 4, "best_of": 3, "seed": 1, "temperature": 1}
    best = server.http.post(MESSAGES, json=sampled).json()["content"][0]["text"]
    assert best == ask(server, CHAT, **sampled)["choices"][0]["message"]["content"]


def test_the_reply_says_why_it_ended(server):
    whole = create_message(server, QUESTION)
    stopped = create_message(server, QUESTION, stop_sequences=["Rome", "Paris"])
    assert (whole["stop_reason"], whole["stop_sequence"]) == ("end_turn", None)
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "Paris")
    assert stopped["content"][0]["text"] == whole["content"][0]["text"].partition("Paris")[0]
    assert create_message(server, QUESTION, stop_sequences=["The"])["content"] == [
        {"type": "text", "text": ""}
    ]


def test_a_call_that_is_cut_off_has_no_input(server):
    tool = TOOL | {
        "input_schema": {"properties": {"a": {"type": "string", "minLength": 900}}, "required": ["a"]}
    }
    reply = create_message(server, "Hi", tools=[tool], tool_choice={"type": "any"})
    assert (reply["stop_reason"], reply["content"][0]["input"]) == ("max_tokens", {})


def test_a_number_in_a_call_keeps_all_its_digits(server):
    schema = {
        "properties": {"a": {"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 2}},
        "required": ["a"],
    }
    body = {"messages": user("Hi"), "max_tokens": 80, "temperature": 0, "logit_bias": {"39": 100}}
    body |= {"tools": [TOOL | {"input_schema": schema}], "parallel_tool_calls": False}
    reply = server.http.post(MESSAGES, json=body | {"tool_choice": {"type": "any"}})
    (call,) = ask(server, CHAT, **body, tool_choice="required")["choices"][0]["message"]["tool_calls"]
    written = json.loads(call["function"]["arguments"], parse_float=decimal.Decimal)
    assert reply.json(parse_float=decimal.Decimal)["content"][0]["input"] == written
    assert str(written["a"]) != str(float(written["a"]))


def test_a_prompt_that_is_too_long_is_counted_but_not_answered(server):
    body = {"messages": user("a " * 3000)}
    assert count(server, **body) > 3000
    assert "prompt is too long" in server.http.post(MESSAGES, json=body | {"max_tokens": 1}).text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "`max_tokens`"),
        ({"messages": [said("tool", "9")]}, "`messages.0.role`"),
        ({"messages": user([{"type": "server_tool_use"}])}, "`messages.0.content.0`: the type"),
        (
            {"messages": user([NOTES | {"source": {"type": "url", "url": "a"}}])},
            "`messages.0.content.0.source`",
        ),
        (
            {"messages": used(content=[{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}])},
            "`messages.2.content.0.content.0`: the type",
        ),
        ({"system": [USE]}, "`system.0`"),
        ({"stop_sequences": ["a"] * 65}, "`stop_sequences` is 65"),
        (
            {"tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}]},
            "`tools.1` is of the type",
        ),
        ({"tools": [TOOL | {"name": "a\n"}]}, "`tools.0.name`"),
        ({"tools": [TOOL | {"input_schema": {"type": "thing"}}]}, "`input_schema`"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "`tool_choice` names 'other'"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "`output_config.format.schema` is missing"),
        ({"tool_choice": {"type": "any"}}, '`tool_choice` is "any"'),
        ({"tools": [TOOL | {"allowed_callers": ["code_execution_20260120"]}]}, "`tools.0.allowed_callers`"),
        ({"messages": [{"role": "user"}]}, "`messages.0.content` is missing"),
        ({"messages": CALLED}, "`tool_calls` is not supported"),
        (
            {"messages": [*user("A"), {"role": "system", "output_config": {"effort": "some"}}]},
            "`messages.1.output_config.effort`",
        ),
        (
            {"output_config": {"task_budget": {"type": "tokens", "total": 9}}},
            "`task_budget` is not supported",
        ),
        (
            {"output_format": {"type": "json_object"}, "output_config": {"format": {"type": "regex"}}},
            "`output_config.format` or `output_format`",
        ),
        ({"top_n_tokens": 2}, "`top_n_tokens` is not supported"),
        ({"sytem": "Be brief."}, "did you mean `system`"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers` is not supported"),
    ],
)
def test_a_refusal_names_the_callers_own_field(server, body, words):
    response = server.http.post(
        MESSAGES, json={"messages": user("Hi"), "max_tokens": 1, "stream": True} | body
    )
    error = anthropic.types.ErrorResponse.model_validate(response.json(), strict=True).error
    assert (response.status_code, error.type) == (400, "invalid_request_error") and words in error.message


@pytest.mark.parametrize(
    ("path", "content", "status", "kind"),
    [
        ("/batches", b"{}", 404, "not_found_error"),
        ("", b"{", 400, "invalid_request_error"),
        ("/count_tokens", b" " * 1_000_001, 413, "invalid_request_error"),
    ],
    ids=["route", "json", "size"],
)
def test_errors_from_before_the_route_have_its_shape(server, path, content, status, kind):
    response = server.http.post(MESSAGES + path, content=content)
    error = anthropic.types.ErrorResponse.model_validate(response.json(), strict=True).error
    assert (response.status_code, error.type) == (status, kind)
