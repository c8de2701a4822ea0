"""Requests share steps and blocks, and never affect each other."""

import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import lark
import pytest
from serving import Server

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "year": {"type": "integer", "minimum": 1000, "maximum": 2030},
        "tags": {"type": "array", "items": {"enum": ["maths", "poésie"]}, "maxItems": 2},
    },
    "required": ["name", "year", "tags"],
    "additionalProperties": False,
}
PATTERN = r"[A-Z][a-z]{2,8} \d{2,4}(, [α-ω]{1,3})?"
LARK = """
start: term (" + " term)~0..2
term: DIGIT | "(" DIGIT " * " DIGIT ")"
DIGIT: /[0-9]/
"""
GBNF = """
root ::= term (" + " term){0,2}
term ::= [0-9] | "(" [0-9] " * " [0-9] ")"
"""
KINDS = [
    ({"type": "json", "value": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"type": "regex", "value": PATTERN}, lambda text: re.fullmatch(PATTERN, text)),
    ({"type": "ebnf", "value": LARK}, lark.Lark(LARK).parse),
    ({"type": "ebnf", "value": GBNF}, lark.Lark(LARK).parse),
    (None, None),
]
SETTINGS = [{}, {"temperature": 1.3}, {"top_p": 0.9, "top_k": 40, "repetition_penalty": 1.2}]


def mixed_requests(count):
    return [
        {
            "inputs": "Ada Lovelace was born in 1815. " * (1 + i % 4) + "In short:",
            "grammar": KINDS[i % 5][0],
            "max_new_tokens": 160 if KINDS[i % 5][0] else 40,
            "seed": i,
            **SETTINGS[i % 3],
        }
        for i in range(count)
    ]


@pytest.mark.parametrize("which", ["server", "tight"])
def test_32_mixed_requests_pass_their_oracles_beside_bad_ones(request, which, tokenizer):
    server = request.getfixturevalue(which)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(server.generate_all, mixed_requests(32))
        for i in range(8):
            assert server.post("a", grammar={"type": "regex", "value": f"({i}"}).status_code == 422
    for i, answer in enumerate(running.result()):
        grammar, oracle = KINDS[i % 5]
        ids = [token["id"] for token in answer["details"]["tokens"]]
        assert answer["generated_text"] == tokenizer.decode(ids, skip_special_tokens=True)
        if grammar:
            assert answer["details"]["finish_reason"] == "eos_token"
            assert oracle(answer["generated_text"])


def test_answers_are_bit_identical_alone_and_in_a_crowd(server):
    requests = mixed_requests(16)
    assert server.generate_all(requests) == [server.generate(**request) for request in requests]


def test_answers_are_bit_identical_when_chunked_and_preempted(tight):
    endless = {"grammar": {"type": "regex", "value": "[a-z]+( [a-z]+)*"}}
    requests = [
        request | {"ignore_eos": True, "max_new_tokens": 70} | (endless if i % 2 else {"grammar": None})
        for i, request in enumerate(mixed_requests(10))
    ]
    preemptions = tight.log.count("preempted")
    crowded = tight.generate_all(requests)
    assert tight.log.count("preempted") > preemptions
    assert crowded == [tight.generate(**request) for request in requests]


@pytest.mark.slow
def test_the_step_budget_does_not_change_an_answer(tiny_model, single_file):
    requests = mixed_requests(5)
    with Server(tiny_model, "--num-shard", 3, "--max-batch-prefill-tokens", 5) as chunked:
        assert chunked.generate_all(requests) == [single_file.generate(**request) for request in requests]


@pytest.fixture(scope="module")
def single_file(tiny_model):
    """Runs one request at a time and queues one more."""
    with Server(
        tiny_model, "--num-shard", 3, "--max-batch-size", 1, "--max-concurrent-requests", 2
    ) as server:
        yield server


def open_endless_request(server, route):
    body = json.dumps({"inputs": "a", "parameters": {"ignore_eos": True}})
    connection = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
    connection.sendall(
        f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def wait_for_status(server, status):
    """An invalid request gets a 422 when the server has a place, and a 429 when it has none."""
    for _ in range(600):
        if (response := server.post("")).status_code == status:
            return response
        time.sleep(0.05)
    pytest.fail(f"the server never answered {status}")


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
def test_hanging_up_cancels_running_and_queued_requests(single_file, route):
    with open_endless_request(single_file, route), open_endless_request(single_file, route):
        refusal = wait_for_status(single_file, 429)
        assert (refusal.json()["error_type"], refusal.headers["retry-after"]) == ("overloaded", "1")
        assert single_file.http.post("/v1/messages").json()["error"]["type"] == "rate_limit_error"
        assert single_file.http.get("/health").status_code == 200
    wait_for_status(single_file, 422)
    assert single_file.generate("a", max_new_tokens=2)["details"]["generated_tokens"] == 2
    assert "Traceback" not in single_file.log
