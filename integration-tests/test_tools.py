"""Calls of tools, in the generic format that a template without tools gets."""

import json
import re

import jsonschema
import pytest
from openai_routes import CHAT, chat, choices, templated, user

BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
ASK = "Turn on the hall lamp."


def tool(name, parameters=None):
    return {
        "type": "function",
        "function": {"name": name} | ({"parameters": parameters} if parameters else {}),
    }


def fields(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


LAMP = tool("lamp", fields(room={"enum": ["hall", "study"]}))
BLIND = tool("blind", fields(open={"type": "boolean"}))
NOTE = tool("note", fields(text={"type": "string", "pattern": "^[a-z ]+$"}))
TOOLS = [LAMP, BLIND]


def checked_names(calls, tools):
    schemas = {each["function"]["name"]: each["function"].get("parameters", fields()) for each in tools}
    assert len({call["id"] for call in calls}) == len(calls)
    for call in calls:
        assert re.fullmatch("[A-Za-z0-9]{9}", call["id"])
        assert call["type"] == "function"
        arguments, schema = call["function"]["arguments"], schemas[call["function"]["name"]]
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        jsonschema.validate(value, schema | {"additionalProperties": False})
    return [call["function"]["name"] for call in calls]


def called(server, tools, **body):
    choice = chat(server, ASK, tools=tools, **{"max_tokens": 60} | body)
    assert (choice["finish_reason"], choice["message"]["role"]) == ("tool_calls", "assistant")
    assert choice["message"]["content"] is None
    return checked_names(choice["message"]["tool_calls"], tools)


@pytest.fixture(scope="module")
def favour(tokenizer):
    """A `logit_bias` for these texts' tokens, each token less than the one before."""

    def biases(*texts):
        ids = [token for text in texts for token in tokenizer.encode(text)]
        return {token: 100 - 25 * place for place, token in enumerate(ids)}

    return biases


@pytest.mark.parametrize(
    ("choice", "stream"), [("blind", False), ({"type": "function", "function": {"name": "blind"}}, True)]
)
def test_a_named_tool_is_called_once_and_shown_alone(server, choice, stream):
    assert called(server, TOOLS, tool_choice=choice, min_new_tokens=40, stream=stream) == ["blind"]
    assert "study" not in templated(server, user(ASK), tools=TOOLS, tool_choice=choice)


@BOTH_WAYS
def test_several_calls_in_a_turn(server, tokenizer, stream):
    options = {"tool_choice": "required", "min_new_tokens": 24, "stream": stream}
    # One call is too short, and the bias ends the turn at the next chance.
    assert len(called(server, TOOLS, **options, logit_bias={tokenizer.eos_token_id: 100})) == 2


def test_parallel_calls_can_be_turned_off(server):
    assert (
        len(called(server, TOOLS, tool_choice="required", min_new_tokens=24, parallel_tool_calls=False)) == 1
    )


def test_none_is_a_plain_chat(server):
    assert chat(server, ASK, tools=TOOLS, tool_choice="none") == chat(server, ASK)
    assert chat(server, ASK, tools=[], tool_choice="auto") == chat(server, ASK)


@pytest.mark.parametrize(("choice", "stream"), [(None, False), ("auto", True)])
def test_auto_can_answer_in_words(server, favour, choice, stream):
    answer = chat(server, ASK, tools=TOOLS, tool_choice=choice, logit_bias=favour("ok"), stream=stream)
    assert answer["message"] == {"role": "assistant", "content": "ok" * 4}


@BOTH_WAYS
def test_auto_holds_a_call_to_its_schema(server, stream):
    """The model copies its past calls, whose room the schema doesn't allow."""
    call = {"id": "1", "function": {"name": "lamp", "arguments": {"room": "attic"}}}
    messages = [*user("Go."), {"role": "assistant", "tool_calls": [call]}] * 2 + user("Go.")
    choice = chat(server, messages, tools=[LAMP], parallel_tool_calls=False, max_tokens=30, stream=stream)
    assert checked_names(choice["message"]["tool_calls"], [LAMP]) == ["lamp"]


def test_each_choice_has_its_own_calls(server):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 40}
    both = choices(server, CHAT, messages=user(ASK), **options, n=2, temperature=2, seed=1, stream=True)
    assert len(checked_names([call for each in both for call in each["message"]["tool_calls"]], TOOLS)) == 2


@pytest.mark.parametrize("parameters", [None, fields()], ids=str)
def test_a_tool_without_parameters_gets_none(server, parameters):
    choice = chat(server, ASK, tools=[tool("ring", parameters)], tool_choice="ring", max_tokens=20)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "ring", "arguments": "{}"}


def test_each_tool_has_its_own_definitions(server, favour):
    tools = [
        tool(name, fields(to={"$ref": "#/$defs/Value"}) | {"$defs": {"Value": value}})
        for name, value in (("paint", {"const": "red"}), ("count", {"const": 7}))
    ]
    for name in ("paint", "count"):
        options = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": favour(name)}
        assert called(server, tools, **options) == [name]


def test_hundreds_of_tools(server):
    tools = [tool(f"t{number}", fields(key={"const": number})) for number in range(400)]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 3, "seed": 2}
    assert len(called(server, tools, **options, truncate=32)) == 1


def test_tools_beside_a_format_give_a_call_or_that_format(server, favour):
    options = {"response_format": {"type": "json", "value": fields(done={"const": True})}, "stream": True}
    assert called(server, TOOLS, **options, parallel_tool_calls=False, logit_bias=favour('{"', "tool"))
    answer = chat(server, ASK, tools=TOOLS, **options, logit_bias=favour('{"', "done"), max_tokens=12)
    assert (json.loads(answer["message"]["content"]), answer["finish_reason"]) == ({"done": True}, "stop")
    assert "tool_calls" not in answer["message"]


@BOTH_WAYS
def test_a_call_that_runs_out_of_tokens_stays_cut(server, favour, stream):
    options = {"tools": [NOTE], "tool_choice": "note", "max_tokens": 18, "logit_bias": favour(" cat")}
    cut = chat(server, ASK, **options, stream=stream)
    assert cut["finish_reason"] == "length"
    assert re.fullmatch(r'\{"text": "( cat)+', cut["message"]["tool_calls"][0]["function"]["arguments"])
    nameless = chat(server, ASK, **options | {"max_tokens": 2}, stream=stream)
    assert (nameless["finish_reason"], nameless["message"].get("tool_calls")) == ("length", None)
    assert not nameless["message"]["content"]


def test_a_call_is_closed_on_request(server, favour):
    closed = chat(
        server,
        ASK,
        tools=[NOTE],
        tool_choice="note",
        max_tokens=18,
        logit_bias=favour(" cat"),
        on_length="close",
    )
    assert closed["finish_reason"] == "length"
    assert checked_names(closed["message"]["tool_calls"], [NOTE]) == ["note"]


def test_stop_strings_leave_calls_alone(server):
    assert called(server, TOOLS, tool_choice="lamp", stop=['"', "room"]) == ["lamp"]


def test_tools_and_past_calls_are_written_into_the_prompt(server):
    call = {"id": "call_1", "type": "function", "function": {"name": "lamp", "arguments": '{"room":"hall"}'}}
    history = [
        *user(ASK),
        {"role": "assistant", "content": "At once.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "lit"},
    ]
    text = templated(server, history, tools=TOOLS, tool_prompt="Be careful.")
    for expected in (
        "hall|study",
        "Be careful.",
        'At once.\n{"tool": "lamp", "arguments": {"room": "hall"}}',
    ):
        assert expected in text
    assert re.search(r"user\nResult: lit\n[^<]+<\|im_end\|>\n<\|im_start\|>assistant\n$", text)


def test_auto_answers_from_a_result(server):
    search = tool("search", fields(query={"type": "string"}))
    search["function"]["description"] = "Searches the web"
    call = {"id": "1", "function": {"name": "search", "arguments": {"query": "author of Emma"}}}
    history = [
        *user("Who wrote Emma?"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Jane Austen"},
    ]
    choice = chat(server, history, tools=[search], max_tokens=20)
    assert choice["finish_reason"] == "stop"
    assert "Austen" in choice["message"]["content"]


def test_generate_gives_an_array_of_calls(server, tokenizer):
    options = {"tools": TOOLS, "min_new_tokens": 24, "max_new_tokens": 34, "on_length": "close"}
    answer = server.generate(ASK, **options, decoder_input_details=True)
    assert [token["id"] for token in answer["details"]["prefill"]] == tokenizer.encode(ASK)
    whole = json.loads(answer["generated_text"])
    streamed = json.loads(list(server.stream(ASK, **options))[-1]["generated_text"])
    assert len(checked_names(whole + streamed, TOOLS)) > 2
    assert [call["function"] for call in whole] == [call["function"] for call in streamed]
    assert all(isinstance(call["function"]["arguments"], dict) for call in whole)


@pytest.mark.parametrize("which", ["server", "sharded"])
def test_generate_does_not_loop_on_a_call(request, which):
    """The model ends the line after its call, and wants no other."""
    adopt = tool("adopt", fields(animal={"enum": ["cat", "dog"]}))
    answer = request.getfixturevalue(which).generate("Adopt a cat.", tools=[adopt], max_new_tokens=100)
    assert answer["details"]["finish_reason"] == "eos_token" and "complete" not in answer
    assert checked_names(json.loads(answer["generated_text"]), [adopt]) == ["adopt"]


def test_a_repeat_that_the_model_wants_stands_until_it_is_a_loop(server):
    call, options = '{"tool": "roll", "arguments": {}}\n', {"tools": [tool("roll")], "max_new_tokens": 200}
    twice = server.generate(f"Roll twice:\n{call * 2}Done.\n\n" * 4 + "Roll twice:\n", **options)
    assert len(json.loads(twice["generated_text"])) == 2
    assert "steered" not in twice
    for budget, counts in ((100, range(5, 10)), (400, [20])):
        loop = server.generate(call * 12, **options | {"max_new_tokens": budget})
        assert len(json.loads(loop["generated_text"])) in counts
        assert loop["steered"] and loop["details"]["finish_reason"] == "length" and "complete" not in loop


def test_generate_takes_every_tool_choice(server):
    plain = server.generate(ASK, max_new_tokens=3)["generated_text"]
    for choice in ("none", "auto"):
        assert (
            server.generate(ASK, tools=TOOLS, tool_choice=choice, max_new_tokens=3)["generated_text"] == plain
        )
    (named,) = server.post(ASK, "/", tools=TOOLS, tool_choice="blind", max_new_tokens=40).json()
    assert checked_names(json.loads(named["generated_text"]), TOOLS) == ["blind"]


def test_generate_must_call_beside_a_format_that_is_plain_text(server):
    options = {"response_format": {"type": "text"}, "parallel_tool_calls": False, "max_new_tokens": 30}
    assert checked_names(json.loads(server.generate(ASK, tools=TOOLS, **options)["generated_text"]), TOOLS)


def test_generate_leaves_the_array_open_if_a_later_call_is_cut_before_its_name(server):
    options = {"tools": [tool("ring")], "max_new_tokens": 30}
    one = server.generate(ASK, **options, parallel_tool_calls=False)["details"]["generated_tokens"]
    cut = server.generate(ASK, **options | {"max_new_tokens": one + 1}, ignore_eos=True)["generated_text"]
    assert len(json.loads(cut + "]")) == 1


@pytest.mark.parametrize("budget", [2, 18])
def test_generate_leaves_a_cut_call_unparsable(server, favour, budget):
    answer = server.generate(ASK, tools=[NOTE], logit_bias=favour(" cat"), max_new_tokens=budget)
    assert (answer["details"]["finish_reason"], answer["details"]["complete"]) == ("length", False)
    with pytest.raises(json.JSONDecodeError):
        json.loads(answer["generated_text"])


@pytest.mark.parametrize("as_tool", [False, True])
def test_a_request_may_have_misspelt_keywords_read_as_annotations(server, as_tool):
    schema = {"type": "object", "properties": {"n": {"enum": [7], "maximun": 3}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema}}]
    asked = {"tools": tools} if as_tool else {"grammar": {"type": "json", "value": schema}}
    asked |= {"max_new_tokens": 40, "parallel_tool_calls": False}
    refusal = server.post("Count.", **asked)
    assert refusal.status_code == 422 and "maximum" in refusal.text
    assert '{"n": 7}' in server.generate("Count.", **asked, check_keywords=False)["generated_text"]
