"""Requests as real clients send them, most after faults that users have reported in other servers."""

import json
import re
from pathlib import Path

import jsonschema
import pytest


def expand(value):
    return value["repeat"][0] * value["repeat"][1] if value.keys() == {"repeat"} else value


CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("field_cases*.json"))
    for case in json.loads(path.read_text("utf-8"), object_hook=expand)
]


def assert_valid(schema, text):
    jsonschema.validate(
        json.loads(text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )


def assert_calls(choice, tools, expect):
    calls = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], len(calls)) == ("tool_calls", expect["tool_calls"]["min"])
    described = {tool[tool["type"]]["name"]: tool[tool["type"]] for tool in tools}
    for call in (each[each["type"]] for each in calls):
        assert call["name"] in expect["tool_calls"]["names"]
        if "input" in expect:
            assert re.fullmatch(expect["input"], call["input"])
        else:
            assert_valid(expect.get("arguments") or described[call["name"]]["parameters"], call["arguments"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_field_cases(server, case):
    body, expect, is_chat = json.dumps(case["body"]), case["expect"], case["route"].startswith("/v1/")
    response, status = server.http.post(case["route"], content=body), expect.get("status", 200)
    assert response.status_code == (400 if is_chat and status == 422 else status), response.text
    answer = response.json()
    for text in expect.get("prompt_has", ()):
        assert text in server.http.post("/chat_tokenize", content=body).json()["templated_text"]
    if "mentions" in expect:
        assert expect["mentions"] in (answer["error"]["message"] if is_chat else answer["error"])
    elif "tool_calls" in expect:
        (choice,) = answer["choices"]
        assert_calls(choice, case["body"]["tools"], expect)
    else:
        text = answer["choices"][0]["message"]["content"] if is_chat else answer["generated_text"]
        if "regex" in expect:
            assert re.fullmatch(expect["regex"], text)
        elif "ok" in expect:
            assert text
        else:
            assert_valid(expect["json_schema"], text)
