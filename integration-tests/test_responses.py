"""OpenAI's Responses API. The chat route is the oracle for what the model reads and writes."""

import json
import re

import jsonschema
import openai
import pydantic
import pytest
from agent_routes import FUNCTION, RESPONSES, SCHEMA, respond, response_events, text_of
from openai.types.responses import ResponseItemList
from openai_routes import CHAT, ask, user

QUESTION = "What is the capital of France?"
CALL = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"unit": "C"}'}
CHAT_CALL = {"id": "call_1", "function": {"name": "weather", "arguments": '{"unit": "C"}'}}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark"}}
PATCH["format"]["definition"] = 'start: "*** Begin\\n" /[+-]"[a-z]{1,3}"/ "\\n*** End"'
ALICE, BOB = (f"the-long-secret-key-of-{name}" for name in ("alice", "bob"))


class Unit(pydantic.BaseModel):
    metric: bool


def client_of(server, key="unused"):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
    )


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def result(output):
    return {"type": "function_call_output", "call_id": "call_1", "output": output}


def assert_as_chat(server, body, messages, **fields):
    response = respond(server, **body, max_output_tokens=4)
    expected = ask(server, CHAT, messages=messages, **fields)
    assert response["usage"]["input_tokens"] == expected["usage"]["prompt_tokens"]
    assert text_of(response["output"][0]) == expected["choices"][0]["message"]["content"]
    counted = server.http.post(f"{RESPONSES}/input_tokens", json=body).json()
    assert counted["input_tokens"] == expected["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("body", "messages"),
    [
        ({"input": QUESTION, "instructions": "Be brief."}, [said("system", "Be brief."), *user(QUESTION)]),
        (
            {"instructions": "A", "input": [said("developer", "B"), *user("C"), said("developer", "D")]},
            [said("system", "A\n\nB"), *user("C\n\nD")],
        ),
        ({"input": user([{"type": "input_text", "text": text} for text in "AB"])}, user("A\nB")),
        (
            {"input": [*user(QUESTION), said("assistant", "It is")]},
            [*user(QUESTION), said("assistant", "It is")],
        ),
        (
            {
                "input": [
                    *user("A"),
                    said("assistant", [{"type": "output_text", "text": "B"}], status="completed"),
                ]
            },
            [*user("A"), said("assistant", "B"), said("assistant", "")],
        ),
        (
            {
                "input": [
                    *user("A"),
                    {"type": "reasoning", "summary": []},
                    said("assistant", "B"),
                    CALL,
                    result("9"),
                ]
            },
            [*user("A"), said("assistant", "B", tool_calls=[CHAT_CALL]), said("tool", "9")],
        ),
        (
            {
                "input": [
                    *user("A"),
                    said("assistant", [{"type": "thinking", "thinking": "Hm"}, "B"]),
                    *user("C"),
                ]
            },
            [*user("A"), said("assistant", "B"), *user("C")],
        ),
        (
            {"input": [*user("A"), CALL, said("developer", "B"), result("9")]},
            [*user("A"), said("assistant", "", tool_calls=[CHAT_CALL]), said("tool", "9"), *user("B")],
        ),
        *(
            (
                {"input": [*user("A"), CALL, result(output)]},
                [*user("A"), said("assistant", "", tool_calls=[CHAT_CALL]), said("tool", text)],
            )
            for output, text in [
                ([{"type": "input_text", "text": "9", "prompt_cache_breakpoint": None}], "9"),
                ([{"type": "rain", "é": 1}], '[{"type": "rain", "é": 1}]'),
                (None, "null"),
            ]
        ),
    ],
)
def test_items_make_the_prompt_of_the_same_chat(server, body, messages):
    assert_as_chat(server, body, messages)


def test_the_official_client_goes_through_a_tool_loop_to_a_typed_answer(server):
    asked = {"model": "any", "temperature": 0, "max_output_tokens": 40}
    tools = [openai.pydantic_function_tool(Unit, name="weather")]
    with client_of(server) as client:
        choice = {"type": "function", "name": "weather"}
        with client.responses.stream(input="Is it cold?", tools=tools, tool_choice=choice, **asked) as stream:
            first = stream.get_final_response()
        (call,) = first.output
        assert isinstance(call.parsed_arguments, Unit)
        answered = [result("metric") | {"call_id": call.call_id}]
        kept = client.responses.parse(
            previous_response_id=first.id, input=answered, text_format=Unit, **asked
        )
        replayed = client.responses.parse(
            input=[*user("Is it cold?"), call, *answered], text_format=Unit, **asked
        )
    assert isinstance(kept.output_parsed, Unit) and kept.output_text == replayed.output_text
    assert kept.usage.input_tokens == replayed.usage.input_tokens


def test_formats_and_the_chat_routes_further_fields_are_enforced(server):
    form = {"type": "json_schema", "name": "unit", "schema": SCHEMA, "strict": True, "whitespace": "compact"}
    response = respond(server, input="Unit?", text={"format": form})
    assert re.fullmatch(r'\{"unit":"[CF]"\}', text_of(response["output"][0]))
    assert response["text"]["format"] == form
    digits = {"type": "regex", "value": r"\d{3}"}
    for fields in ({"grammar": digits}, {"text": {"format": digits}}, {"guided_regex": r"\d{3}"}):
        assert re.fullmatch(r"\d{3}", text_of(respond(server, input="Hi", **fields)["output"][0]))
    closed = respond(server, input="Tell all", text={"format": {"type": "json_object"}}, on_length="close")
    assert isinstance(json.loads(text_of(closed["output"][0])), dict)
    banned = respond(
        server, input=QUESTION, warpers=[{"name": "banned_phrases", "params": {"phrases": ["Paris"]}}]
    )
    assert "Paris" in text_of(respond(server, input=QUESTION)["output"][0])
    assert "Paris" not in text_of(banned["output"][0])
    salted = respond(server, input=QUESTION, cache_salt="of responses", max_output_tokens=1)
    assert salted["usage"]["input_tokens_details"]["cached_tokens"] == 0


def test_logprobs_spell_the_text(server):
    (part,) = respond(server, input=QUESTION, top_logprobs=2)["output"][0]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"]
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_a_call_that_is_cut_off_is_incomplete(server):
    tool = FUNCTION | {
        "parameters": {"properties": {"a": {"type": "string", "minLength": 900}}, "required": ["a"]}
    }
    response = respond(server, input="Hi", tools=[tool], tool_choice="required")
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [(item["type"], item["status"]) for item in response["output"]] == [
        ("function_call", "incomplete")
    ]


def test_a_custom_call_that_is_cut_off_is_never_done(server):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[a-z]{900}"}}
    body = {
        "input": "Hi",
        "tools": [tool],
        "tool_choice": "required",
        "max_output_tokens": 24,
        "stream": True,
    }
    *events, last = response_events(server.http.post(RESPONSES, json=body))
    assert not [event for event in events if event["type"].endswith(".done")]
    assert [(item["type"], item["status"]) for item in last["response"]["output"]] == [
        ("custom_tool_call", "incomplete")
    ]


def test_a_request_like_codexs_runs_without_its_built_in_tools(server):
    space = {"type": "namespace", "name": "sky", "description": "All about it", "tools": [FUNCTION]}
    response = respond(
        server,
        input=[said("developer", "Be good.", id="msg_1", type="message"), *user("Is it cold?")],
        tools=[{"type": "web_search", "external_web_access": False}, space, {"type": "tool_search"}],
        tool_choice="required",
        parallel_tool_calls=False,
        reasoning={"effort": "medium", "summary": "auto", "context": "all_turns"},
        text={"verbosity": "low"},
        include=["reasoning.encrypted_content"],
        store=False,
        prompt_cache_key="a",
        client_metadata={"a": "b"},
        max_output_tokens=40,
    )
    (call,) = response["output"]
    assert (response["tools"], call["namespace"], call["name"]) == ([space], "sky", "weather")
    jsonschema.validate(json.loads(call["arguments"]), SCHEMA)
    assert not response["store"] and server.http.get(f"{RESPONSES}/{response['id']}").status_code == 404


def test_a_custom_tools_input_fits_its_grammar_and_comes_back_as_history(server):
    given = [{"type": "additional_tools", "role": "developer", "tools": [PATCH]}, *user("Mend it")]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "patch"}]}
    for choice in (allowed, allowed["tools"][0]):
        asked = {"tools": [FUNCTION], "tool_choice": choice, "parallel_tool_calls": False}
        response = respond(server, input=given, **asked, max_output_tokens=60)
        (call,) = response["output"]
        assert (call["type"], call["name"]) == ("custom_tool_call", "patch")
        assert re.fullmatch(r'\*\*\* Begin\n[+-]"[a-z]{1,3}"\n\*\*\* End', call["input"])
    done = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "Done"}
    past = {"id": "a", "type": "custom", "custom": {"name": "patch", "input": call["input"]}}
    messages = [*user("Mend it"), said("assistant", "", tool_calls=[past]), said("tool", "Done")]
    body = {"previous_response_id": response["id"], "input": [done], "tool_choice": "none"}
    assert_as_chat(server, body, messages)


def test_a_stored_response_is_continued_without_its_instructions(server):
    first = respond(server, input="Hi", instructions="Be rude.", max_output_tokens=3)
    (item,) = first["output"]
    messages = [*user("Hi"), said("assistant", text_of(item)), *user(QUESTION)]
    assert_as_chat(server, {"previous_response_id": first["id"], "input": QUESTION}, messages)
    for reference in ({"type": "item_reference", "id": item["id"]}, {"id": item["id"]}):
        assert_as_chat(server, {"input": [*user("Hi"), reference, *user(QUESTION)]}, messages)


def test_a_prefill_and_its_continuation_are_one_message_later(server):
    first = respond(server, input=[*user(QUESTION), said("assistant", "It is")], max_output_tokens=2)
    messages = [*user(QUESTION), said("assistant", "It is" + text_of(first["output"][0])), *user("Why?")]
    assert_as_chat(server, {"previous_response_id": first["id"], "input": "Why?"}, messages)


def test_only_its_caller_reads_continues_or_deletes_a_response(server):
    with client_of(server, ALICE) as alice, client_of(server, BOB) as bob:
        made = alice.responses.create(model="any", input="Hi", max_output_tokens=2, metadata={"a": "b"})
        reference = [{"type": "item_reference", "id": made.output[0].id}]

        def assert_unknown_to(client):
            for attempt in (
                lambda: client.responses.retrieve(made.id),
                lambda: client.responses.input_items.list(made.id),
                lambda: client.responses.create(model="any", input="Hi", previous_response_id=made.id),
                lambda: client.responses.create(model="any", input=reference),
                lambda: client.responses.delete(made.id),
            ):
                with pytest.raises(openai.NotFoundError, match="was not found"):
                    attempt()

        assert_unknown_to(bob)
        assert alice.responses.retrieve(made.id) == made and made.metadata == {"a": "b"}
        alice.responses.delete(made.id)
        assert_unknown_to(alice)


def test_input_items_are_listed_in_pages(server):
    given = [
        *user("A"),
        said("assistant", "B"),
        CALL,
        result([{"type": "input_text", "text": "9"}]),
        *user("C"),
    ]
    key = {"x-api-key": ALICE}
    made = server.http.post(RESPONSES, json={"input": given, "max_output_tokens": 1}, headers=key).json()[
        "id"
    ]
    page = ResponseItemList.model_validate(
        server.http.get(f"{RESPONSES}/{made}/input_items", headers=key).json(), strict=True
    )
    assert [item.type for item in page.data[::-1]] == [item.get("type", "message") for item in given]
    with client_of(server, ALICE) as client:
        paged = list(client.responses.input_items.list(made, order="asc", limit=2))
    assert [item.id for item in paged] == [item.id for item in page.data[::-1]]


def test_references_count_towards_the_size_of_a_body(server):
    made = respond(server, input=[{"type": "reasoning", "encrypted_content": "a" * 300_000}, *user("Hi")])
    listed = server.http.get(f"{RESPONSES}/{made['id']}/input_items").json()
    response = server.http.post(RESPONSES, json={"input": [{"id": listed["last_id"]}] * 4})
    assert response.status_code == 413 and "--payload-limit" in response.text


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"input": []}, "input", "at least 1"),
        ({"input": [{"role": "user"}]}, "input.0.content", "missing"),
        ({"input": [{"type": "web_search_call"}]}, "input.0", "not supported"),
        ({"input": [CALL | {"call_id": None}]}, "input.0", "needs `call_id`"),
        ({"input": user([{"type": "input_file", "file_id": "a"}])}, "input.0.content.0", "input_file"),
        *(
            ({"input": [CALL, result([part])]}, "input.1.output.0", "not supported")
            for part in (
                {"type": "input_audio", "audio_url": "data:audio/wav;base64,AAAA"},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
            )
        ),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater than"),
        ({"input": "a " * 1500, "max_output_tokens": 1000}, "max_output_tokens", "context_length_exceeded"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "`text.format.schema` is missing"),
        ({"text": {"fromat": {"type": "json_object"}}}, "fromat", "did you mean `format`"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "'low'"),
        ({"tools": [{"type": "web_search"}, FUNCTION | {"name": "a\n"}]}, "tools.1.name", "pattern"),
        (
            {"tools": [PATCH | {"format": {"type": "grammar", "syntax": "peg"}}]},
            "tools.0.format.syntax",
            "'lark'",
        ),
        ({"tools": [{"type": "namespace", "name": "a" * 257}]}, "tools.0.name", "the limit is 256"),
        ({"tools": [FUNCTION | {"type": "functoin"}]}, "tools.0", "use 'function'"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tools", "can run here"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
            "can't run",
        ),
        ({"instuctions": "Be brief."}, "instuctions", "did you mean `instructions`"),
        ({"grammer": "a"}, "grammer", "did you mean `grammar`"),
        ({"background": True}, "background", "`stream`"),
        ({"n": 2}, "n", "one answer"),
        ({"options": {"n": 2}}, "options", "fields of their own"),
        ({"n_probs": 2}, "n_probs", "`top_logprobs`"),
        ({"prompt_cache_options": {"ttl": "30m", "prewarm": True}}, "prewarm", "`max_output_tokens`"),
        ({"input": [said("assistant", None, tool_calls=[CHAT_CALL])]}, "input.0", "`function_call`"),
        ({"tools": [FUNCTION | {"allowed_callers": ["programmatic"]}]}, "tools.0.allowed_callers", "direct"),
        (
            {"tools": [FUNCTION], "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": []}}},
            "tool_choice",
            "needs `tools`",
        ),
    ],
)
def test_a_refusal_names_the_callers_own_field(server, body, field, words):
    response = server.http.post(RESPONSES, json={"input": "Hi", "stream": True} | body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert f"`{field}`" in error["message"] and words in error["message"]
