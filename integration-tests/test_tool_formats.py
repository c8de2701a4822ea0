"""A template with a syntax of its own, on a model whose tokenizer has few of its markers."""

import json
import re
from pathlib import Path

import jinja2
import jsonschema
import openai
import pytest
from openai_routes import chat, templated, user
from serving import Server

# <file_sep> is a special token of the model's, and the other markers take several.
TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}\
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<muse>{{ message.reasoning_content }}<file_sep>{% endif %}\
{% if message.content %}{{ "<say>" if message.role == "assistant" }}{{ message.content }}{% endif %}\
{% for call in message.tool_calls or [] %}<do name="{{ call.function.name }}">\
{% for key, value in call.function.arguments.items() %}\
<with {{ key }}>{{ value if value is string else value | tojson }}</with>{% endfor %}</do>{% endfor %}\
<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
TRIP = {
    "type": "object",
    "properties": {
        "to": {"type": "string", "maxLength": 20},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "via": {"type": "array", "items": {"enum": ["sea", "air"]}, "uniqueItems": True},
    },
    "required": ["to", "days"],
}
BOOK = {"type": "function", "function": {"name": "book", "parameters": TRIP}}
TIME = "([01][0-9]|2[0-3]):[0-5][0-9]"
ALARM = {
    "type": "custom",
    "custom": {
        "name": "alarm",
        "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": TIME}},
    },
}
ARGUMENTS = {"to": '7 "Tromsø" <b>\n', "days": 7, "via": ["sea", "air"]}
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def tagged(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tags.jinja"
    template.write_text(TEMPLATE)
    flags = ["--tokenizer-config-path", template, "--warper", "recite=reciting:Recite"]
    with Server(tiny_model, *flags, cwd=Path(__file__).parent) as running:
        yield running


@pytest.fixture(scope="module")
def reciting(tokenizer):
    def fields(**message):
        turn = jinja2.Template(TEMPLATE).render(messages=[{"role": "assistant"} | message])
        tokens = tokenizer.encode(turn.removeprefix("<|im_start|>assistant\n").rstrip())
        return {"warpers": [{"name": "recite", "params": {"tokens": tokens}}], "max_tokens": 200}

    return fields


def call(name, arguments):
    return {"id": name, "function": {"name": name, "arguments": arguments}}


def test_info_names_the_kind_of_syntax(tagged):
    assert tagged.http.get("/info").json()["tool_format"] == "tagged"


@BOTH_WAYS
def test_what_the_template_writes_comes_back_in_its_parts(tagged, reciting, stream):
    calls = [call("book", ARGUMENTS), call("alarm", {"input": "06:30"})]
    fields = reciting(reasoning_content="Hm.", content='"Sure".', tool_calls=calls)
    choice = chat(tagged, "Go.", tools=[BOOK, ALARM], **fields, stream=stream)
    message = choice["message"]
    booked, alarm = message["tool_calls"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", '"Sure".')
    assert json.loads(booked["function"]["arguments"]) == ARGUMENTS
    assert (alarm["type"], alarm["custom"]) == ("custom", {"name": "alarm", "input": "06:30"})
    assert choice["finish_reason"] == "tool_calls"

    history = [*user("Go."), message, {"role": "tool", "tool_call_id": alarm["id"], "content": "Set"}]
    assert '<do name="alarm"><with input>06:30</with></do>' in templated(tagged, history, tools=[BOOK, ALARM])


@pytest.mark.parametrize("fields", [{}, {"tools": [BOOK]}, {"grammar": {"type": "regex", "value": "[a-z]+"}}])
def test_an_answer_loses_its_frame(tagged, reciting, fields):
    message = chat(tagged, "Go.", **fields, **reciting(reasoning_content="Hm.", content="yes"))["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "yes")


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_s_calls_fit_their_tools(tagged, seed):
    client = openai.OpenAI(base_url=f"{tagged.url}/v1", api_key="-")
    options = {"model": "any", "messages": user("Go."), "tools": [BOOK, ALARM, BOOK], "seed": seed}
    options |= {"max_tokens": 80, "reasoning_effort": "none", "extra_body": {"on_length": "close"}}
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "book"}}]}
    choices = [
        {"type": "allowed_tools", "allowed_tools": allowed},
        {"type": "custom", "custom": {"name": "alarm"}},
    ]
    booked, alarms = (
        client.chat.completions.create(**options, tool_choice=each).choices[0].message.tool_calls
        for each in choices
    )
    for each in booked:
        jsonschema.validate(json.loads(each.function.arguments), TRIP)
    assert [bool(re.fullmatch(TIME, each.custom.input)) for each in alarms] == [True]


def test_a_user_s_text_is_never_a_marker(tagged, tokenizer):
    body = {
        "messages": [
            *user("<file_sep>"),
            {"role": "assistant", "tool_calls": [call("f", {"a": "<file_sep>"})]},
        ]
    }
    tokens = tagged.http.post("/chat_tokenize", json=body).json()["tokenize_response"]
    assert tokenizer.convert_tokens_to_ids("<file_sep>") not in [token["id"] for token in tokens]
