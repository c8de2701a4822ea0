"""What is wrong with a request is named in a JSON error, with a real status even if it asked for a stream."""

import codecs
import json

import pytest
from openai_routes import CHAT, COMPLETIONS, user

ROUTES = ["/generate", "/generate_stream", "/", CHAT, COMPLETIONS]
OTHER_ROUTES = ["/tokenize", "/chat_tokenize", "/invocations", "/vertex"]
EVERY_ROUTE = pytest.mark.parametrize("route", ROUTES)
RAW = "<raw>"  # stands for text that json.dumps would not write


def body_for(route, text="Hi", **options):
    options = {"max_new_tokens": 1} | options
    if route == CHAT:
        return {"messages": user(text), **options}
    return {"prompt": text, **options} if route == COMPLETIONS else {"inputs": text, "parameters": options}


def error_of(response, route, status=422):
    assert response.headers["content-type"] == "application/json"
    is_openai, answer = route.startswith("/v1/"), response.json()
    assert response.status_code == (400 if is_openai and status == 422 else status), answer
    if is_openai:
        assert answer["error"]["type"] == "invalid_request_error"
    else:
        assert answer["error_type"] in ("validation", "tool_error")
    message = answer["error"]["message"] if is_openai else answer["error"]
    assert len(message) < 1000
    return message


def refusal(server, route, body, status=422, raw=""):
    """The same, streamed or not."""
    texts = [json.dumps({"stream": stream} | body).replace(f'"{RAW}"', raw) for stream in (False, True)]
    texts[1] += " "  # as long as the first, since a refusal may give the size
    (message,) = {error_of(server.http.post(route, content=text), route, status) for text in texts}
    return message


def function(name="f", **rest):
    return {"type": "function", "function": {"name": name, **rest}}


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize("route", ROUTES + OTHER_ROUTES)
def test_bodies_that_are_no_json_object(server, route):
    for content in (b"", b"{", b'{"a": 1,}', b"{'a': 1}", b'{"a": 1} x', b"a=1"):
        assert "line 1" in error_of(server.http.post(route, content=content), route, 400)
    for content, cause in [(b'{"a": "\xff"}', "byte 0xff in position 7"), (b"\xff\xfe{", "truncated data")]:
        assert cause in error_of(server.http.post(route, content=content), route, 400)
    for content in (b"[]", b"null", b'"Hi"', b"7"):
        assert "object" in error_of(server.http.post(route, content=content), route)
    missing = error_of(server.http.post(route, content=b"{}"), route)
    assert any(f"`{name}`" in missing for name in ("inputs", "messages", "prompt", "instances"))


@EVERY_ROUTE
def test_wrong_types_and_ranges(server, route):
    for name, values in {
        "temperature": ["1", -1, True, [], float("nan"), float("inf"), 10**400],
        "top_p": [-0.1 if route.startswith("/v1/") else 0, 1.5, float("nan")],
        "top_k": [1.5, "3", 2**64, 10**400],
        "repetition_penalty": [0, 1e300, float("-inf")],
        "max_new_tokens": [0, -3, 2**32, 10**400],
        "min_new_tokens": [2],
        "seed": [2**64, -(2**64), 0.5, "7"],
        "stop": [7, [7], ["a"] * 1000, ["a" * 5000], {}],
        "logit_bias": [{"a": 1}, {"1": 101}, {"1": float("nan")}, {"99999999": 1}, {"9" * 5000: 1}, [1.0]],
        "best_of": [0, 2**32],
        "truncate": [0, 10**6],
        "ignore_eos": ["yes", 1],
        "on_length": ["trim"],
        "warpers": ["dry", [{}], [{"name": "dry", "parameters": {}}]],
        "grammar": ["a+", 7, {}, {"type": "regex"}, {"type": [], "value": 1}, {"type": "json", "value": 7}],
        "response_format": [
            "json",
            {},
            {"type": "yaml"},
            {"type": "json_schema"},
            {"type": "json_schema", "json_schema": []},
            {"type": "json_schema", "json_schema": {"type": "object"}},
            {"type": "json_object", "properties": {}},
            {"type": "json_object", "schema": {"const": float("nan")}},
        ],
        "adapter_id": ["mine"],
        "allowed_token_ids": [[1]],
        "repeat_penalty": [0, "1"],
    }.items():
        for value in values:
            assert name in refusal(server, route, body_for(route, **{name: value})), value


@EVERY_ROUTE
def test_values_that_break_parsers(server, route):
    huge = refusal(server, route, body_for(route, seed=RAW), 400, "9" * 50_000)
    assert "seed` is a number of more than" in huge
    assert "temperature" in refusal(server, route, body_for(route, temperature=RAW), raw="1e999")
    for depth in (250, 100_000):
        deep = "[" * depth + "]" * depth
        assert "200 levels" in refusal(server, route, body_for(route, grammar=RAW), 400, deep)


@pytest.mark.parametrize("route", ROUTES + OTHER_ROUTES)
def test_half_an_emoji_is_no_fault_anywhere(server, route):
    kind = CHAT if route == "/chat_tokenize" else route
    schema = {"properties": {"a\ud83d": {"const": "\udc00"}}, "description": "\ud83d"}
    tools = {} if route == COMPLETIONS else {"tools": [function(description="\ud83d", parameters=schema)]}
    body = body_for(kind, "Soup \ud83d", stop=["\udc00"], **tools)
    response = server.http.post(
        route, content=json.dumps({"instances": [body]} if route == "/vertex" else body)
    )
    assert response.status_code == 200 and '"error"' not in response.text, response.text


@pytest.mark.parametrize("route", ["/generate_stream", CHAT])
@pytest.mark.parametrize(
    ("schema", "mentions"),
    [
        ({"type": "number", "minimum": float("nan")}, "NaN"),
        ({"const": float("inf")}, "Infinity"),
        ({"$ref": "#/$defs/Missing"}, "Missing"),
        ({"type": "string", "minLength": "3"}, "minLength"),
        ({"type": "object", "properties": [], "required": 7}, "properties"),
        ({"type": [{}], "enum": 3, "$defs": 1}, "properties/x"),
        (nested(180), "deep"),
    ],
    ids=["nan", "infinity", "reference", "type", "properties", "types", "deep"],
)
def test_bad_schemas(server, route, schema, mentions):
    whole = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    assert mentions in refusal(server, route, body_for(route, grammar={"type": "json", "value": whole}))
    message = refusal(server, route, body_for(route, tools=[function("lookup", parameters=whole)]))
    assert mentions in message
    assert "tool" in message


@pytest.mark.parametrize("route", ["/generate", "/generate_stream", CHAT])
def test_bad_tools(server, route):
    for options, mentions in [
        ({"tools": function()}, "tools`"),
        ({"tools": [{"type": "function"}]}, "tools.0.function`"),
        ({"tools": [{"type": "retrieval", "custom": {"name": "f"}}]}, "tools.0.type`"),
        ({"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "grammar.syntax`"),
        ({"tools": [function('a"b')]}, "tools.0.function.name`"),
        ({"tools": [function(parameters="{}")]}, "tools.0.function.parameters`"),
        ({"tools": [function("lookup", parameters={"type": "string"})]}, "lookup"),
        ({"tools": [function(), function(parameters={"required": ["a"]})]}, "two tools named 'f'"),
        ({"tools": [function(f"f{number}") for number in range(1025)]}, "1024"),
        ({"tools": [function()], "tool_choice": "g"}, "`tool_choice` names 'g'"),
        ({"tools": [function()], "tool_choice": {"type": "function"}}, "tool_choice.function.name`"),
        ({"tool_choice": "required"}, "`tools` is empty"),
    ]:
        assert mentions in refusal(server, route, body_for(route, **options))


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "Hi"}, "messages"),
        (CHAT, {"messages": [{"content": "Hi"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0.content"),
        (CHAT, {"messages": user(7)}, "messages.0.content"),
        (CHAT, {"messages": user([{"type": "text", "text": 7}])}, "messages.0.content.0.text"),
        (
            CHAT,
            {"messages": user([{"type": "image_url", "image_url": {"url": "a.png"}}])},
            "messages.0.content",
        ),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"messages": user("a " * 1500), "max_completion_tokens": 900}, "max_completion_tokens"),
        (CHAT, {"messages": user("a " * 1500), "max_new_tokens": 900}, "max_new_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 1000}, "top_logprobs"),
        (CHAT, {"n": 10**6}, "n"),
        (CHAT, {"n": 2, "best_of": 1}, "best_of"),
        (CHAT, {"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", ""]}, "prompt.1"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt.1"),
        (COMPLETIONS, {"prompt": [[1], [2, "a"]]}, "prompt.1.1"),
        (COMPLETIONS, {"prompt": [10**6]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 5000}, "prompt"),
        (COMPLETIONS, {"logprobs": 1000}, "logprobs"),
        (COMPLETIONS, {"prompt": ["a"] * 1000, "logit_bias": dict.fromkeys(range(2000), 1)}, "logit_bias"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"tools": [function()]}, "tools"),
    ],
)
def test_openai_errors_give_the_param(server, route, body, param):
    body = body_for(route) | body
    assert f"`{param}" in refusal(server, route, body)
    assert server.http.post(route, json=body).json()["error"]["param"] == param


def test_vertex_and_sagemaker_name_a_field_of_the_kind_of_body_that_was_meant(server):
    for instance, field in [
        ({"inputs": "Hi", "parameters": {"top_p": 2}}, "instances.0.parameters.top_p"),
        ({"inputs": 7}, "instances.0.inputs"),
        ({"messages": user("Hi"), "top_p": 2}, "instances.0.top_p"),
        ({"messages": [{"content": "Hi"}]}, "instances.0.messages.0.role"),
    ]:
        assert f"`{field}`" in refusal(server, "/vertex", {"instances": [instance]})
    assert "--max-client-batch-size" in refusal(server, "/vertex", {"instances": [{"inputs": "Hi"}] * 5000})
    many = {"instances": [{"messages": user("Hi"), "n": 128}] * 9}
    assert "--max-concurrent-requests" in refusal(server, "/vertex", many)
    assert "`top_p`" in error_of(server.http.post("/invocations", json=body_for(CHAT, top_p=2)), CHAT)


def test_too_many_messages(server):
    body = {"messages": [{"role": "user", "content": ""}] * 20_000}
    assert "`messages` is 20000, and the limit is 16384 (--max-messages)" in refusal(server, CHAT, body)


@EVERY_ROUTE
def test_sizes_name_their_limits(server, route):
    assert "--payload-limit" in refusal(server, route, body_for(route, "a" * 1_000_001), 413)
    chunked = server.http.post(route, content=iter([b" " * 100_000] * 11))
    assert "--payload-limit" in error_of(chunked, route, 413)
    for text in ("a " * 3000, "a" * 900_000):
        assert "--max-input-tokens" in refusal(server, route, body_for(route, text))


@pytest.mark.parametrize("route", ["/generate", "/generate_stream", COMPLETIONS, CHAT])
def test_encodings_and_content_types_of_other_tools_work(server, route):
    text = json.dumps(body_for(route, "Café 🦔"), ensure_ascii=False)
    lengths = set()
    for content, headers in [
        (text.encode(), {"content-type": "application/x-www-form-urlencoded"}),
        (codecs.BOM_UTF8 + text.encode(), {"content-type": "text/plain"}),
        (text.encode("utf-16"), {}),
        (text.encode("utf-16-be"), {"content-type": "application/json; charset=utf-16"}),
    ]:
        response = server.http.post(route, content=content, headers=headers)
        assert response.status_code == 200, response.text
        lengths.add(response.headers["x-compute-characters"])
    assert len(lengths) == 1
