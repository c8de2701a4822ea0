"""A field is acted on, refused by name, or harmless."""

import itertools
import string

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from text_generation_router.api.openai.completions import CompletionBody
from text_generation_router.api.openai.messages import ChatBody
from text_generation_router.api.tgi.generate import GenerateBody
from text_generation_router.api.tgi.vertex import VertexBody
from text_generation_router.errors import InvalidRequest
from text_generation_router.frontend.unsupported import OPTIONS
from text_generation_router.http.validation import validate

USER, ASSISTANT = ({"role": role, "content": "Hi"} for role in ("user", "assistant"))
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def native(**fields):
    return validate(GenerateBody, {"inputs": "Hi", "parameters": fields}).parameters


def chat(**fields):
    return validate(ChatBody, {"messages": [USER]} | fields)


def completion(**fields):
    return validate(CompletionBody, {"prompt": "Hi"} | fields)


def beside_inputs(**fields):
    return validate(GenerateBody, {"inputs": "Hi"} | fields)


def refusal(route, **fields):
    with pytest.raises(InvalidRequest) as raised:
        route(**fields)
    return str(raised.value)


def grammar(kind, value, **options):
    return {"grammar": {"type": kind, "value": value, **options}}


EVERY_ROUTE = pytest.mark.parametrize("route", [native, chat, completion])


@EVERY_ROUTE
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"regex": "a+"}, grammar("regex", "a+")),
        ({"ebnf": 'root ::= "a"'}, grammar("ebnf", 'root ::= "a"')),
        ({"grammar": 'root ::= "a"'}, grammar("ebnf", 'root ::= "a"')),
        ({"json_schema": SCHEMA, "grammar": ""}, grammar("json", SCHEMA)),
        ({"json_schema": {}}, grammar("json", {})),
        ({"grammar": {"type": "lark", "value": "a"}}, grammar("ebnf", "a", syntax="lark")),
        *(
            ({"response_format": theirs}, {"response_format": {"value": "a"} | ours})
            for theirs, ours in [
                ({"type": "grammar", "grammar": "a"}, {"type": "ebnf"}),
                ({"type": "grammar", "value": "a", "on_length": "cut"}, {"type": "ebnf", "on_length": "cut"}),
                ({"type": "grammar", "grammar": {"syntax": "regex", "definition": "a"}}, {"type": "regex"}),
                ({"type": "regex", "pattern": "a"}, {"type": "regex"}),
            ]
        ),
        ({"max_new_tokens": -1, "max_tokens": -1, "thinking_budget": -1, "seed": 1}, {"seed": 1}),
        ({"stop": ["", None], "stop_sequences": ["", "a"]}, {"stop": ["a"]}),
        ({"format": "json"}, grammar("json", {"type": "object"})),
        ({"format": SCHEMA}, grammar("json", SCHEMA)),
        ({"guided_choice": ["a"]}, grammar("choice", ["a"])),
        ({"structured_outputs": {"regex": "a", "json": None}}, grammar("regex", "a")),
        (
            {"structured_outputs": {"json_object": True, "disable_any_whitespace": True}},
            grammar("json", {"type": "object"}, whitespace="compact"),
        ),
        (
            {"guided_json": SCHEMA, "guided_whitespace_pattern": ""},
            grammar("json", SCHEMA, whitespace="compact"),
        ),
        ({"guided_json": SCHEMA, "guided_whitespace_pattern": r"[\n\t ]*"}, grammar("json", SCHEMA)),
        (
            {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ?", "disable_fallback": True}},
            grammar("json", SCHEMA),
        ),
        ({"repeat_penalty": 1.1, "min_tokens": 2}, {"repetition_penalty": 1.1, "min_new_tokens": 2}),
        ({"options": {"temperature": 0, "num_predict": 3}}, {"temperature": 0, "max_tokens": 3}),
        ({"n_predict": 3, "max_tokens": 3}, {"max_tokens": 3}),
        ({"stop_sequences": ["a", ""], "stop": []}, {"stop": "a"}),
        ({"think": False}, {"thinking_budget": 0}),
        ({"bad_words": ["a"]}, {"warpers": [{"name": "banned_phrases", "params": {"phrases": ["a"]}}]}),
        (
            {"dry_multiplier": 1, "dry_base": 2, "dry_penalty_last_n": -1},
            {"warpers": [{"name": "dry", "params": {"multiplier": 1, "base": 2}}]},
        ),
    ],
)
def test_other_servers_spellings_mean_our_fields(route, theirs, ours):
    assert route(**theirs).model_dump() == route(**ours).model_dump() != route().model_dump()


def test_a_spelling_becomes_the_routes_own_field():
    assert native(n_predict=3).max_new_tokens == chat(n_predict=3).max_tokens == 3
    assert native(n_probs=2).top_n_tokens == completion(n_probs=2).logprobs == 2
    assert chat(n_probs=2) == chat(logprobs=True, top_logprobs=2)
    assert native(echo=True).return_full_text and completion(return_full_text=True).echo
    assert chat(think=True).chat_template_kwargs == {"enable_thinking": True}
    assert chat(thinking={"type": "enabled", "budget_tokens": 9}).thinking_budget == 9


def test_the_reasoning_object():
    assert chat(reasoning={"effort": "none", "summary": "auto"}) == chat(reasoning_effort="none") != chat()
    assert chat(reasoning={"max_tokens": 9, "exclude": False, "effort": None}) == chat(thinking_budget=9)
    assert native(reasoning={"enabled": False}).thinking_budget == 0
    for key, value in [("effort", "some"), ("effort", 1), ("exclude", True), ("efort", "low")]:
        assert f"`reasoning.{key}`" in refusal(chat, reasoning={key: value})
    assert "not both" in refusal(chat, reasoning={"effort": "low"}, reasoning_effort="high")


def test_an_empty_list_of_choices_is_no_free_text():
    assert chat(guided_choice=[]) == chat(**grammar("choice", []))


def test_template_variables_that_the_server_would_replace_are_refused():
    for name, value in [("documents", [{"text": "a"}]), ("tools", [{}]), ("add_generation_prompt", False)]:
        assert f"{name}`" in refusal(chat, chat_template_kwargs={name: value})
    chat(chat_template_kwargs={"add_generation_prompt": True, "documents": None, "enable_thinking": False})


def test_an_instance_is_read_as_its_own_kind_only():
    instances = [
        {"inputs": "Hi", "add_special_tokens": True, "parameters": {"top_k": 1}},
        {"messages": [USER], "add_special_tokens": False, "top_k": 1},
    ]
    read = validate(VertexBody, {"instances": instances}).instances
    assert read == [beside_inputs(parameters={"top_k": 1}), chat(top_k=1)]


@pytest.mark.parametrize(
    ("model", "body", "name"),
    [
        (ChatBody, {"messages": [7] * 3}, "messages"),
        (GenerateBody, {"inputs": "Hi", "parameters": {"tools": [7] * 3}}, "tools"),
        (VertexBody, {"instances": [{"messages": [USER], "options": {"tools": [7] * 3}}]}, "tools"),
        (VertexBody, {"instances": [7] * 3}, "instances"),
    ],
)
def test_a_list_is_counted_before_its_items_are_read(model, body, name):
    with pytest.raises(InvalidRequest, match=rf"`{name}` is 3, and the limit is 2 \(--flag\)"):
        validate(model, body, {name: (2, "--flag")})


@EVERY_ROUTE
@pytest.mark.parametrize(
    "fields",
    [
        {"extra_body": {"top_k": 1}},
        {"sampling_params": {"top_k": 1}},
        {"allowed_token_ids": [1]},
        {"logits_processors": ["a.B"]},
        {"prompt_logprobs": 0},
        {"lora": [{"id": 0, "scale": 1}]},
        {"mirostat": 2},
        {"skip_special_tokens": False},
        {"length_penalty": 0},
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"format": "yaml"},
        {"guided_whitespace_pattern": r"[\n\t]*"},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"options": {"mirostat": 1}},
        {"n_predict": "3"},
        {"bad_words": "a"},
        {"regex": "a", "ebnf": 'root ::= "a"'},
        {"regex": "a", "response_format": {"type": "json_object"}},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
    ],
    ids=str,
)
def test_what_is_not_done_is_refused_in_the_callers_words(route, fields):
    message = refusal(route, **fields)
    assert all(f"`{name}" in message for name in fields)


def test_fields_of_another_route_or_level_are_refused():
    for fields in ({"grammar": {"type": "regex"}}, {"temperature": 0}, {"regex": "a"}, {"max_tokens": 3}):
        assert "put it into `parameters`" in refusal(beside_inputs, **fields)
    assert "`options`" in refusal(beside_inputs, options={"temperature": 0})
    assert "`parameters`" in refusal(chat, parameters={"top_k": 1})
    assert "`repeat_last_n`" in refusal(native, repeat_last_n=8, repeat_penalty=1.1)
    assert "`n`" in refusal(native, n=2)
    assert "`echo`" in refusal(chat, echo=True)
    assert "`images`" in refusal(chat, messages=[USER | {"images": ["aGk="]}])
    with pytest.raises(InvalidRequest, match="each of the `instances`"):
        validate(VertexBody, {"instances": [{"inputs": "Hi"}], "parameters": {"top_k": 1}})


@EVERY_ROUTE
@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("grammer", "grammar"),
        ("Grammar", "grammar"),
        ("temprature", "temperature"),
        ("topP", "top_p"),
        ("maxTokens", "max_tokens"),
        ("max_new_token", "max_new_tokens"),
        ("repitition_penality", "repetition_penalty"),
        ("response-format", "response_format"),
        ("stpo", "stop"),
        ("regexp", "regex"),
    ],
)
def test_a_near_miss_is_refused_with_the_likely_word(route, slip, meant):
    assert refusal(route, **{slip: 0}) == f"`{slip}` is not a field; did you mean `{meant}`?"
    assert route(**{slip: None}) == route()


def test_near_misses_at_other_levels():
    assert "`parameters`?" in refusal(beside_inputs, paramaters={"top_k": 1})
    assert "`include_usage`?" in refusal(chat, stream_options={"includeUsage": True})
    assert "`tool_calls`?" in refusal(chat, messages=[ASSISTANT | {"toolCalls": [{}]}])


@EVERY_ROUTE
def test_harmless_extras_and_other_servers_defaults_pass(route):
    extras = {"user": "a", "store": True, "metadata": {"grammer": 1}, "service_tier": "auto", "trace_id": "a"}
    vllm = {"use_beam_search": False, "length_penalty": 1.0, "skip_special_tokens": True, "min_tokens": 0}
    vllm |= {"bad_words": [], "priority": 0, "spaces_between_special_tokens": True, "request_id": "a"}
    llama_cpp = {"n_predict": -1, "seed": -1, "mirostat": 0, "mirostat_tau": 5.0, "dry_multiplier": 0.0}
    llama_cpp |= {"dry_base": 1.75, "repeat_last_n": 0, "n_probs": 0, "lora": [], "xtc_threshold": 0.1}
    others = {"no_stop_trim": False, "separate_reasoning": True, "format": "", "keep_alive": "5m"}
    others |= {"logit_bias": [], "truncate": False}
    nulls = dict.fromkeys(OPTIONS.keys() - {"prompt", "messages"})
    assert route(**nulls | extras | vllm | llama_cpp | others) == route()


def test_settings_that_describe_what_happens_anyway_pass():
    chat(messages=[USER, ASSISTANT], continue_final_message=True, add_generation_prompt=False)
    chat(add_generation_prompt=True, add_special_tokens=False)
    completion(add_special_tokens=True, raw=True)
    assert beside_inputs(options={"wait_for_model": True}, n_predict=-1, details=False) == beside_inputs()


def test_no_field_of_openai_is_taken_for_a_slip():
    for name in CompletionCreateParamsBase.__annotations__.keys() - {*ChatBody.model_fields, *OPTIONS}:
        assert chat(**{name: "a"}) == chat()


def test_only_so_many_unknown_words_are_compared():
    numbered = {f"key{number}": 1 for number in range(5000)}
    assert "`grammar`?" in refusal(chat, **numbered, grammer=1)
    words = ["qq" + "".join(each) for each in itertools.product(string.ascii_lowercase, repeat=3)]
    assert "2000 unknown fields" in refusal(chat, messages=[USER | {word: 1} for word in words])


@pytest.mark.parametrize(
    "tool",
    [
        {"function": {"name": "f", "input_schema": SCHEMA, "parameters": None, "strict": True}},
        {"function": {"name": "f", "arguments": SCHEMA, "output_schema": {"properties": {}}}},
        {"name": "f", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
        {"name": "f", "inputSchema": SCHEMA},
        {"type": "function", "name": "f", "parameters": SCHEMA},
    ],
)
def test_a_tools_schema_is_found_under_other_apis_keys(tool):
    assert chat(tools=[tool]) == chat(tools=[{"function": {"name": "f", "parameters": SCHEMA}}])


@pytest.mark.parametrize(
    ("tool", "named"),
    [
        ({"function": {"name": "f", "paramaters": {"type": "object"}}}, "`paramaters`"),
        ({"function": {"name": "f", "args": SCHEMA}}, "`args`"),
        ({"function": {"name": "f", "parameters": SCHEMA, "required": ["a"]}}, "`required`"),
        ({"function": {"name": "f", "parameters": SCHEMA, "input_schema": {"type": "object"}}}, "both"),
        ({"function": {"name": "f"}, "parameters": SCHEMA}, "`function.parameters`"),
    ],
)
def test_a_tools_schema_is_never_dropped(tool, named):
    assert named in refusal(native, tools=[tool])
