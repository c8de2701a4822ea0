"""A token budget never changes a value, and no stop ends a constrained answer."""

import json
import random
import re

import jsonschema
import pytest
from huggingface_hub import InferenceClient
from openai_routes import chat
from serving import Server, token_ids

PROMPT = "The total is 4870. As JSON:"
TOTAL = {
    "type": "object",
    "properties": {"total": {"type": "integer", "maximum": 9999}, "paid in full": {"type": "boolean"}},
    "required": ["total", "paid in full"],
}
JSON = {"type": "json", "value": TOTAL}
PAY = [{"type": "function", "function": {"name": "pay", "parameters": TOTAL}}]
CONSTRAINTS = {
    "json": {"grammar": JSON},
    "repeats": {"grammar": {"type": "regex", "value": r"([ab]{1,2} and then 🦔){3}"}},
    "number": {"grammar": {"type": "regex", "value": r"[0-9]{1,12}"}, "ignore_eos": True},
    "ebnf": {"grammar": {"type": "ebnf", "value": 'root ::= x{4}\nx ::= "(" [0-9] ")" | "none;"'}},
    "calls": {"tools": PAY, "min_new_tokens": 1},
}


def marks(body):
    return {name: body[name] for name in ("complete", "steered") if name in body}


def without_ids(answer):
    return re.sub(r'"id": "\w+"', "", answer["generated_text"])


@pytest.mark.parametrize("constraint", CONSTRAINTS.values(), ids=CONSTRAINTS)
def test_a_cut_answer_is_a_prefix_of_the_uncut_one(tight, constraint):
    """This server jumps forward, checks drafts and preempts."""
    for seed in range(2):
        request = {"inputs": PROMPT, "do_sample": seed > 0, "seed": seed, **constraint}
        whole = tight.generate(**request, max_new_tokens=70)
        count = len(token_ids(whole))
        budgets = random.Random(seed).sample(range(1, count), min(count - 1, 24))
        cuts = tight.generate_all([request | {"max_new_tokens": budget} for budget in budgets])
        for budget, cut in zip(budgets, cuts, strict=True):
            assert token_ids(cut) == token_ids(whole)[:budget]
            assert without_ids(whole).startswith(without_ids(cut))
            assert "steered" not in cut
            assert cut.get("complete") is False or without_ids(cut) == without_ids(whole)


def test_a_number_that_could_go_on_is_not_whole(server):
    prompt, grammar = (
        "The total is 4870. Again, the total is ",
        {"type": "json", "value": {"type": "integer", "maximum": 9999}},
    )
    asked = {"grammar": grammar, "max_new_tokens": 3}
    assert server.post(prompt, **asked).json() == {"generated_text": "487", "complete": False}
    assert server.post(prompt, **asked, on_length="close").json() == {
        "generated_text": "487",
        "steered": True,
    }
    assert server.post(prompt, grammar=grammar, max_new_tokens=9).json() == {"generated_text": "4870"}


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"grammar": JSON, "max_new_tokens": 3}, {"complete": False}),
        ({"grammar": {"type": "regex", "value": "[a-z ]+!"}, "on_length": "close"}, {"steered": True}),
        ({"grammar": JSON, "max_new_tokens": 30}, {}),
        ({}, {}),
    ],
    ids=["cut", "closed", "whole", "free"],
)
def test_every_native_route_tells_at_the_top(tight, parameters, expected):
    parameters = {"max_new_tokens": 3} | parameters
    assert marks(tight.post(PROMPT, **parameters).json()) == expected
    for route in ("/", "/invocations"):
        assert marks(tight.post(PROMPT, route, **parameters).json()[0]) == expected
    *earlier, last = tight.stream(PROMPT, **parameters)
    assert marks(last) == expected and not any(map(marks, earlier))
    best = tight.generate(PROMPT, **parameters, best_of=2, do_sample=True)
    (other,) = best["details"]["best_of_sequences"]
    assert marks(best) == expected and expected.items() <= other.items()

    plain = {"inputs": PROMPT, "parameters": {"max_new_tokens": 1}}
    vertex = tight.http.post(
        "/vertex", json={"instances": [plain, plain | {"parameters": parameters}]}
    ).json()
    assert marks(vertex) == expected
    if expected:
        assert vertex["metadata"]["steered" if "steered" in expected else "incomplete"] == [1]


def test_the_hub_client_reads_a_cut_answer(server):
    client, asked = InferenceClient(server.url, api_key="unused"), {"grammar": JSON, "max_new_tokens": 3}
    output = client.text_generation(PROMPT, details=True, return_full_text=False, **asked)
    *_, last = client.text_generation(PROMPT, details=True, stream=True, return_full_text=False, **asked)
    assert output["complete"] is last["complete"] is False
    assert output.generated_text == last.generated_text


def test_a_flag_closes_answers_but_not_calls(tiny_model):
    with Server(tiny_model, "--on-length", "close") as server:
        asked = {"grammar": {"type": "regex", "value": "[a-z ]+!"}, "max_new_tokens": 3}
        assert marks(server.generate(PROMPT, **asked)) == {"steered": True}
        assert marks(server.generate(PROMPT, **asked, on_length="cut")) == {"complete": False}
        note = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
        tools = [{"type": "function", "function": {"name": "note", "parameters": note}}]
        assert marks(server.generate(PROMPT, tools=tools, max_new_tokens=30)) == {"complete": False}


@pytest.mark.parametrize("longer", [{"ignore_eos": True}, {"min_new_tokens": 14}], ids=str)
def test_closing_outranks_a_wish_for_more_tokens(server, longer):
    grammar = {"type": "regex", "value": "( [0-9]{9};)+", "on_length": "close"}
    answer = server.generate("Say:", grammar=grammar, max_new_tokens=14, **longer)
    assert re.fullmatch(grammar["value"], answer["generated_text"])
    assert (marks(answer), answer["details"]["finish_reason"]) == ({"steered": True}, "length")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_no_stop_ends_a_constrained_answer(server, stream):
    asked = {"response_format": JSON, "max_tokens": 30, "stream": stream}
    whole = chat(server, PROMPT, **asked)
    assert whole["finish_reason"] == "stop"
    jsonschema.validate(json.loads(whole["message"]["content"]), TOTAL)
    for stop in ({"stop": [",", "}"]}, {"stop_token_ids": token_ids(server.generate(PROMPT, grammar=JSON))}):
        assert chat(server, PROMPT, **asked, **stop) == whole


def test_no_stop_ends_a_native_one_either(server):
    whole = server.generate(PROMPT, grammar=JSON)
    assert server.generate(PROMPT, grammar=JSON, stop=[","], stop_token_ids=token_ids(whole)[:3]) == whole
