"""Thinking and a native tool format, with markers that are special tokens. The model is random."""

import json

import jsonschema
import pytest
from agent_routes import FUNCTION, TOOL, create_message, respond
from serving import SMOLLM, Server, token_ids
from tiny_models import save_tiny_model
from transformers import AutoTokenizer

MARKERS = ["<think>", "</think>", "[TOOL_CALLS]", "[ARGS]"]
OPEN, CLOSE, CALLS, ARGS = range(49152, 49156)
EOS, A, THE = 2, 81, 504
TEMPLATE = """\
{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}
{%- for call in message.tool_calls or [] -%}
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif open_block %}<think>{% endif %}"""
SCHEMA = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "unit", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
OPENED = {"open_block": True}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    assert tokenizer.convert_tokens_to_ids([*MARKERS, "a", "The"]) == [OPEN, CLOSE, CALLS, ARGS, A, THE]
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    save_tiny_model(folder, "llama2", vocab_size=49200, max_position_embeddings=1024, eos_token_id=EOS)
    with Server(folder, "--served-model-name", "thinker,ponderer") as running:
        yield running


def liking(*tokens):
    """Biases under which the model writes the first of these tokens that it may."""
    return {str(token): 100 - 20 * place for place, token in enumerate(tokens)}


def chat(server, *liked, **fields):
    """The message and the finish reason, after checking that a stream adds up to the same."""
    messages = [{"role": "user", "content": "Is it cold?"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 60, "logit_bias": liking(*liked)} | fields
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    message = choice["message"]

    lines = server.http.post("/v1/chat/completions", json=body | {"stream": True}).text.split("\n\n")
    chunks = [json.loads(line.removeprefix("data:"))["choices"][0] for line in lines if "choices" in line]
    deltas = [chunk["delta"] for chunk in chunks]
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == (message.get(key) or "")
    pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    for key in ("name", "arguments"):
        whole = "".join(call["function"][key] for call in message.get("tool_calls", ()))
        assert "".join(piece.get(key, "") for piece in pieces) == whole
    assert chunks[-1]["finish_reason"] == choice["finish_reason"]
    return message, choice["finish_reason"]


def test_the_model_opens_a_block_and_the_budget_closes_it(thinker):
    message, _ = chat(thinker, OPEN, thinking_budget=3, max_tokens=7)
    assert message["reasoning_content"] == "<think>" * 3
    assert message["content"] == "<think>" * 2


def test_a_block_opened_by_the_prompt_admits_no_eos(thinker):
    message, reason = chat(thinker, EOS, A, thinking_budget=5, chat_template_kwargs=OPENED)
    assert (message["reasoning_content"], message["content"], reason) == ("aaaaa", "", "stop")


def test_the_model_may_close_the_block_or_never_open_it(thinker):
    message, reason = chat(thinker, CLOSE, max_tokens=3, thinking_budget=9, chat_template_kwargs=OPENED)
    assert (message, reason) == ({"role": "assistant", "content": "</think>" * 2}, "length")
    assert chat(thinker, A, max_tokens=3)[0] == {"role": "assistant", "content": "aaa"}


def test_thinking_is_told_apart_without_a_budget_or_a_grammar(thinker):
    message, reason = chat(thinker, A, max_tokens=3, chat_template_kwargs=OPENED)
    assert (message["reasoning_content"], message["content"], reason) == ("aaa", "", "length")


def test_the_grammar_starts_after_the_block(thinker):
    message, reason = chat(thinker, A, thinking_budget=4, response_format=FORMAT, chat_template_kwargs=OPENED)
    assert (message["reasoning_content"], reason) == ("aaaa", "stop")
    jsonschema.validate(json.loads(message["content"]), SCHEMA)


def test_a_cut_reply_is_a_prefix_of_the_whole_one_in_thinking_too(thinker):
    grammar = {"type": "json", "value": SCHEMA}
    asked = {"grammar": grammar, "thinking_budget": 12, "do_sample": True, "seed": 4}
    whole = thinker.generate("Cold?<think>", **asked, max_new_tokens=60)
    assert "complete" not in whole and "steered" not in whole
    for budget in range(1, len(token_ids(whole)) - 1):
        cut = thinker.generate("Cold?<think>", **asked, max_new_tokens=budget)
        assert token_ids(cut) == token_ids(whole)[:budget]
        assert whole["generated_text"].startswith(cut["generated_text"])
        assert whole["reasoning_content"].startswith(cut.get("reasoning_content", ""))
        assert cut["complete"] is False and "steered" not in cut


def test_closing_ends_endless_thinking_in_time_for_the_answer(thinker):
    message, reason = chat(thinker, OPEN, response_format=FORMAT, max_tokens=30, on_length="close")
    assert message["reasoning_content"].startswith("<think>" * 10)
    assert reason == "length"
    jsonschema.validate(json.loads(message["content"]), SCHEMA)


@pytest.mark.parametrize(
    "off",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"thinking_budget": 0},
        {"reasoning_effort": "none"},
    ],
)
def test_thinking_can_be_turned_off(thinker, off):
    message, reason = chat(thinker, OPEN, response_format=FORMAT, **off)
    assert "reasoning_content" not in message and reason == "stop"
    jsonschema.validate(json.loads(message["content"]), SCHEMA)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_follows_the_thinking(thinker, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "thinking_budget": 2}
    message, reason = chat(thinker, CALLS, ARGS, chat_template_kwargs=OPENED, **fields)
    assert (message["reasoning_content"], message["content"], reason) == (
        "[TOOL_CALLS]" * 2,
        None,
        "tool_calls",
    )
    (call,) = message["tool_calls"]
    assert call["function"]["name"] == "weather"
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_calls_that_run_out_of_tokens_are_reported_as_length(thinker):
    message, reason = chat(thinker, CALLS, ARGS, tools=TOOLS, max_tokens=25)
    assert len(message["tool_calls"]) > 1 and reason == "length"


def test_a_loop_ends_with_whole_calls(thinker):
    message, reason = chat(thinker, CALLS, ARGS, tools=TOOLS, max_tokens=200)
    assert (len(message["tool_calls"]), reason) == (20, "length")


def test_generate_calls_through_the_special_tokens(thinker):
    answer = thinker.generate("Cold?", tools=TOOLS, logit_bias=liking(EOS, CALLS, ARGS), max_new_tokens=60)
    assert token_ids(answer)[0] == CALLS and ARGS in token_ids(answer)
    (call,) = json.loads(answer["generated_text"])
    jsonschema.validate(call["function"]["arguments"], SCHEMA)


def test_generate_waits_for_a_block_that_the_prompt_opens(thinker):
    grammar = {"type": "json", "value": SCHEMA}
    asked = {"grammar": grammar, "thinking_budget": 3, "logit_bias": liking(A), "max_new_tokens": 60}
    answer = thinker.generate("Cold?<think>\n", **asked)
    assert answer["reasoning_content"] == "aaa" and token_ids(answer)[:4] == [A, A, A, CLOSE]
    jsonschema.validate(json.loads(answer["generated_text"]), SCHEMA)
    *_, last = thinker.stream("Cold?<think>\n", **asked)
    assert (last["reasoning_content"], last["generated_text"]) == ("aaa", answer["generated_text"])


def test_plain_generate_hides_markers_as_it_does_other_special_tokens(thinker):
    answer = thinker.generate("Cold?<think>", logit_bias=liking(CLOSE), max_new_tokens=2)
    assert answer["generated_text"] == "" and "reasoning_content" not in answer
    assert token_ids(answer) == [CLOSE, CLOSE]


@pytest.mark.parametrize("variables", [{}, OPENED], ids=["model opens", "template opens"])
def test_the_lead_in_of_a_choice_follows_the_thinking_and_is_not_returned(thinker, variables):
    grammar = {"type": "choice", "value": ["cold", "warm"]}
    fields = {"grammar": grammar, "thinking_budget": 3, "chat_template_kwargs": variables}
    message, reason = chat(thinker, OPEN, A, **fields)
    assert "option" not in message["reasoning_content"] and reason == "stop"
    assert message["content"] in grammar["value"]
    body = {"messages": [{"role": "user", "content": "Hi"}], "logit_bias": liking(OPEN, A), "logprobs": True}
    (choice,) = thinker.http.post("/v1/chat/completions", json=body | fields).json()["choices"]
    written = "".join(entry["token"] for entry in choice["logprobs"]["content"])
    assert written.endswith(f'The best option is "{choice["message"]["content"]}')


THINKING = {"logit_bias": liking(A), "chat_template_kwargs": OPENED}


def test_usage_counts_the_thinking_with_its_end(thinker):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "thinking_budget": 4} | THINKING
    usage = thinker.http.post("/v1/chat/completions", json=body).json()["usage"]
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (9, {"reasoning_tokens": 5})


def test_a_reasoning_item_comes_before_the_call_and_back_into_the_prompt(thinker):
    asked = {"tools": [FUNCTION], "tool_choice": "required", "parallel_tool_calls": False} | THINKING
    response = respond(
        thinker,
        input="Hi",
        thinking_budget=4,
        include=["reasoning.encrypted_content"],
        max_output_tokens=60,
        **asked,
    )
    thought, call = response["output"]
    assert (thought["content"], call["name"]) == ([{"type": "reasoning_text", "text": "aaaa"}], "weather")
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 5}

    def tokens(*items):
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "9"}
        body = {"input": [{"role": "user", "content": "Hi"}, *items, call, result]}
        return thinker.http.post("/v1/responses/input_tokens", json=body).json()["input_tokens"]

    forms = [thought | {"content": None}, thought | {"encrypted_content": None}, {"id": thought["id"]}]
    assert {tokens(form) for form in forms} == {tokens(thought)}
    assert tokens(thought) > tokens() == tokens(thought | {"content": None, "encrypted_content": "gAAAA"})


def test_a_message_has_thinking_only_if_it_asks_and_may_omit_its_text(thinker):
    assert create_message(thinker, "Hi", max_tokens=2, **THINKING)["content"] == [
        {"type": "text", "text": "aa"}
    ]
    budgeted = create_message(thinker, "Hi", max_tokens=9, thinking_token_budget=2, **THINKING)
    assert budgeted["content"][0]["thinking"] == "aa"
    asked = {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 60} | THINKING
    enabled = {"type": "enabled", "budget_tokens": 4}
    shown, call = create_message(thinker, "Hi", thinking=enabled, **asked)["content"]
    omitted, _ = create_message(thinker, "Hi", thinking=enabled | {"display": "omitted"}, **asked)["content"]
    assert (shown["thinking"], omitted["thinking"], call["name"]) == ("aaaa", "", "weather")

    def tokens(*blocks):
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [*blocks, call]}]
        return thinker.http.post("/v1/messages/count_tokens", json={"messages": turns}).json()["input_tokens"]

    assert tokens(shown) == tokens(omitted) > tokens()


def test_the_model_goes_by_its_served_names(thinker):
    assert [model["id"] for model in thinker.http.get("/v1/models").json()["data"]] == ["thinker", "ponderer"]
    assert [thinker.http.get(f"/v1/models/{name}").json()["id"] for name in ("ponderer", "b")] == [
        "ponderer",
        "thinker",
    ]
    assert respond(thinker, input="Hi", max_output_tokens=1)["model"] == "thinker"
    assert 'model_name="thinker"' in thinker.http.get("/metrics").text


def test_a_model_that_wants_words_is_not_pushed_into_a_call(thinker):
    fields = {"tools": TOOLS, "response_format": FORMAT, "reasoning_effort": "none", "max_tokens": 300}
    message, reason = chat(thinker, A, CALLS, **fields)
    assert (json.loads(message["content"]).keys(), reason) == ({"unit"}, "stop")
    no_word = [{"name": "banned_phrases", "params": {"phrases": ["The"]}}]
    assert chat(thinker, THE, **fields, warpers=no_word)[1] in ("stop", "tool_calls")
