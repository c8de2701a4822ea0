"""The written model repository in a real Triton, in front of the real launcher."""

import json
import re
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from callers import fresh_chat
from cases import CASES
from manual import commands, curl
from serving import SMOLLM, Server
from triton_serving import ROOT, Triton, wait_until

from text_generation_server.integrations.triton._command import main

KEY = "open-sesame"
PROMPT = "One, two, one, two, one,"
ENDLESS = {"max_new_tokens": 8000, "ignore_eos": True}  # minutes
DIGITS = json.dumps({"type": "regex", "value": r"\d{5}"})
SAMPLED = {"do_sample": True, "seed": 2**64 - 1, "temperature": 2.5}
SUFFIXES = ["", "_bls", "_ensemble"]


@pytest.fixture(scope="module")
def server():
    with Server(SMOLLM, "--api-key", KEY, "--payload-limit", 1_000_000) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def triton(server, tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("models"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert main([folder, "--url", server.url]) == 0
        small = [folder, "--bls-instances", "2", "--name"]
        assert main([*small, "narrow", "--url", server.url, "--max-concurrent-requests", "1"]) == 0
        assert main([*small, "trusting", "--url", server.url, "--share-cache"]) == 0
        assert main([*small, "lost", "--url", f"http://127.0.0.1:{deaf.getsockname()[1]}"]) == 0
        with Triton(folder, TEXT_GENERATION_API_KEY=KEY) as running:
            yield running


@pytest.fixture(params=SUFFIXES, ids=["front", "bls", "ensemble"])
def suffix(request):
    return request.param


@pytest.fixture
def model(suffix):
    return f"text_generation{suffix}"


def metric(server, name):
    return float(re.search(rf"^{name} (\S+)$", server.http.get("/metrics").text, re.MULTILINE)[1])


def running(server):
    return metric(server, "tgi_batch_current_size")


def joined(events):
    return "".join(event["text_output"] for event in events)


def as_inputs(parameters):
    holds_json = ("grammar", "response_format", "tools", "warpers", "logit_bias")
    return {
        name: json.dumps(value, ensure_ascii=False)
        if name in holds_json or isinstance(value, dict)
        else value
        for name, value in parameters.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_outputs_pass_their_oracles_on_every_route(triton, model, case):
    grammar, check = CASES[case]
    constraint = {"tools": grammar, "on_length": "close"} if case == "tools" else {"grammar": grammar}
    inputs = as_inputs(constraint) | {"max_new_tokens": 64, "do_sample": True}
    for events in (
        [triton.generate(model, PROMPT, seed=1, **inputs)],
        list(triton.events(model, PROMPT, seed=2, stream=True, **inputs)),
        triton.grpc(model, PROMPT, seed=3, stream=True, **inputs),
    ):
        details = json.loads(events[-1]["details"])
        assert details["complete"]
        if case == "tools":
            calls = [each["function"] for each in json.loads(details.get("generated_text", joined(events)))]
            assert calls
            for call in calls:
                check(json.dumps({"tool": call["name"], "arguments": call["arguments"]}))
        else:
            check(joined(events))


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, SAMPLED),
        (SAMPLED, {"top_k": 2}),
        (SAMPLED, {"top_p": 1e-9}),
        (SAMPLED, {"min_p": 0.5}),
        (SAMPLED, {"typical_p": 0.1}),
        ({}, {"repetition_penalty": 3, "frequency_penalty": 1.5, "presence_penalty": -0.5}),
        ({}, {"logit_bias": {"827": -100}}),
        ({}, {"warpers": [{"name": "banned_phrases", "params": {"phrases": ["two"]}}]}),
        ({}, {"stop": ["né", "on"]}),
        ({}, {"stop_token_ids": [5, 827]}),
        ({}, {"truncate": 1}),
        ({}, {"response_format": {"type": "json_object"}}),
    ],
    ids=lambda parameters: "+".join(parameters),
)
def test_a_parameter_does_what_it_does_on_the_server(server, triton, base, change):
    base = {"max_new_tokens": 6, **base}
    expected = server.generate(PROMPT, **base | change)
    assert expected["generated_text"] != server.generate(PROMPT, **base)["generated_text"]
    for suffix in SUFFIXES:
        model, inputs = f"text_generation{suffix}", as_inputs(base | change)
        answer = triton.generate(model, PROMPT, parameters=inputs)
        assert answer["text_output"] == expected["generated_text"]
        assert json.loads(answer["details"]) == {
            name: value for name, value in expected["details"].items() if name not in ("prefill", "tokens")
        }
        assert joined(triton.events(model, PROMPT, stream=True, **inputs)) == expected["generated_text"]


def test_requests_reuse_work_only_under_one_salt_or_with_the_flag(server, triton, suffix):
    def second_reuses(name, first, second):
        prompt = fresh_chat()["messages"][0]["content"]
        triton.generate(name + suffix, prompt, max_new_tokens=1, **first)
        before = metric(server, "tgi_prefix_cache_hit_tokens")
        triton.generate(name + suffix, prompt, max_new_tokens=1, **second)
        return metric(server, "tgi_prefix_cache_hit_tokens") > before

    red, green = {"cache_salt": "red"}, {"cache_salt": "green"}
    assert not second_reuses("text_generation", {}, {})
    assert second_reuses("text_generation", red, red)
    assert not second_reuses("text_generation", red, green)
    assert second_reuses("trusting", {}, {})
    assert not second_reuses("trusting", red, {})


def test_started_as_documented_it_refuses_what_a_web_page_can_send(server, tmp_path):
    ((_, _, words),) = commands("tritonserver", page="triton.md")
    (flag,) = (word for word in words if word.startswith("--http-restricted-api"))
    name, value = flag.partition(":")[2].split("=")
    assert main([str(tmp_path), "--url", server.url, "--bls-instances", "1"]) == 0
    body = json.dumps({"text_input": PROMPT, "max_new_tokens": 1})
    page = {"origin": "https://other.example", "content-type": "text/plain"}
    with Triton(tmp_path, flag, TEXT_GENERATION_API_KEY=KEY) as guarded:
        for suffix in SUFFIXES:
            model = f"/v2/models/text_generation{suffix}"
            for route in ("generate", "generate_stream", "infer"):
                assert guarded.http.post(f"{model}/{route}", content=body, headers=page).status_code == 403
            assert guarded.http.post(f"{model}/generate", content=body, headers={name: value}).is_success


def test_best_of_reaches_the_server(server, triton, model):
    before = metric(server, "tgi_request_generated_tokens_count")
    triton.generate(model, PROMPT, best_of=3, do_sample=True, max_new_tokens=2)
    wait_until(lambda: metric(server, "tgi_request_generated_tokens_count") == before + 3)


@pytest.mark.parametrize("choice", ["rest", {"type": "function", "function": {"name": "rest"}}])
def test_a_tool_is_chosen_by_name(triton, model, choice):
    tools = [{"type": "function", "function": {"name": name}} for name in ("count", "rest")]
    answer = triton.generate(model, PROMPT, **as_inputs({"tools": tools, "tool_choice": choice}))
    assert [call["function"]["name"] for call in json.loads(answer["text_output"])] == ["rest"]


@pytest.mark.parametrize("protocol", ["events", "grpc"])
def test_a_stream_has_a_response_for_each_token_and_details_in_the_last(server, triton, model, protocol):
    expected = server.generate(PROMPT, max_new_tokens=5, **SAMPLED)
    events = list(getattr(triton, protocol)(model, PROMPT, stream=True, max_new_tokens=5, **SAMPLED))
    assert [event["text_output"] for event in events] == [
        each["text"] for each in expected["details"]["tokens"]
    ]
    summary = {"finish_reason": "length", "generated_tokens": 5, "seed": SAMPLED["seed"]}
    last = summary | {"generated_text": expected["generated_text"]}
    assert [json.loads(event["details"]) for event in events] == [None] * 4 + [last]


def test_text_stays_text(server, triton, model):
    text = 'a", "parameters": {}}\\\n\ndata: {"error": "é"}\u2028😀'
    grammar = {"type": "choice", "value": [text]}
    assert joined(triton.events(model, text, stream=True, grammar=json.dumps(grammar))) == text
    expected = server.generate(text, max_new_tokens=3)["generated_text"]
    assert triton.generate(model, text, max_new_tokens=3)["text_output"] == expected


@pytest.mark.parametrize(
    "parameters",
    [
        {"grammar": {"type": "regex", "value": "(é"}},
        {"warpers": [{"name": "nobody"}]},
        {"temperature": -1},
        {"max_new_tokens": 2**32 + 1},
    ],
    ids=lambda parameters: "+".join(parameters),
)
def test_the_servers_refusal_reaches_the_client(server, triton, model, parameters):
    refusal, inputs = server.post(PROMPT, **parameters).json()["error"], as_inputs(parameters)
    response = triton.post(model, PROMPT, **inputs)
    assert response.status_code == 400 and refusal in response.json()["error"]
    (event,) = triton.events(model, PROMPT, stream=True, **inputs)
    assert refusal in event["error"]
    (event,) = triton.grpc(model, PROMPT, **inputs)
    assert refusal in event["error"]


def test_a_refusal_that_comes_before_the_whole_body_is_sent_reaches_the_client(triton, model):
    assert "--payload-limit" in triton.post(model, "a" * 20_000_000).json()["error"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"max_tokens": 5}, "unknown parameter `max_tokens`"),
        ({"parameters": {"gramar": DIGITS}}, "unknown parameter `gramar`"),
        ({"grammar": r"\d+"}, "`grammar` must be a string of JSON"),
        ({"grammar": 'null, "max_new_tokens": 1'}, "`grammar` must be a string of JSON"),
        ({"tools": "[" * 100_000}, "`tools` must be a string of JSON"),
    ],
)
def test_what_cannot_be_passed_on_is_refused(triton, model, inputs, message):
    response = triton.post(model, PROMPT, **inputs)
    assert response.status_code == 400 and message in response.json()["error"]


def test_grpc_refuses_request_parameters_and_broken_text(triton, model):
    assert "unknown parameter `max_tokens`" in triton.grpc(model, PROMPT, max_tokens=5)[0]["error"]
    assert "`text_input` is not UTF-8" in triton.grpc(model, "\udcff")[0]["error"]


def test_a_server_that_is_down_is_reported(triton, suffix):
    response = triton.post(f"lost{suffix}", PROMPT)
    assert response.status_code == 400 and "Connection refused" in response.json()["error"]


@pytest.mark.parametrize("stream", [True, False])
def test_cancelling_over_grpc_frees_every_slot(server, triton, suffix, stream):
    with triton.grpc_call(f"narrow{suffix}", PROMPT, stream=stream, **ENDLESS):
        wait_until(lambda: running(server) == 1, 30)
        refused = triton.post(f"narrow{suffix}", PROMPT, max_new_tokens=1)
        assert refused.status_code == 400 and "--max-concurrent-requests" in refused.json()["error"]
    wait_until(lambda: running(server) == 0)
    wait_until(lambda: triton.post(f"narrow{suffix}", PROMPT, max_new_tokens=1).is_success)


def test_hanging_up_on_a_stream_cancels_it_and_no_other(server, triton, model):
    with closing(triton.events(model, PROMPT, stream=True, **ENDLESS)) as staying:
        next(staying)
        with closing(triton.events(model, PROMPT, stream=True, **ENDLESS)) as leaving:
            next(leaving)
            wait_until(lambda: running(server) == 2)
        wait_until(lambda: running(server) == 1)
        assert next(staying)["text_output"]
    wait_until(lambda: running(server) == 0)


def test_the_server_batches_more_streams_than_triton_has_threads(server, triton, model):
    count = 16 if model.endswith("_bls") else 40  # its instances
    with ExitStack() as stack:
        streams = [triton.events(model, PROMPT, stream=True, **ENDLESS) for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            assert all(pool.map(next, [stack.enter_context(closing(stream)) for stream in streams]))
        assert running(server) == count
    wait_until(lambda: running(server) == 0, 30)


def test_each_of_a_crowd_gets_its_own_answer_or_refusal(triton, model):
    def ask(number):
        grammar = {"type": "regex", "value": f"{number}é" if number % 4 else "("}
        return triton.post(model, PROMPT, grammar=json.dumps(grammar)).json().get("text_output")

    with ThreadPoolExecutor(48) as pool:
        assert list(pool.map(ask, range(96))) == [f"{each}é" if each % 4 else None for each in range(96)]


def test_thousands_of_bls_calls_leave_the_process_whole(triton):
    """Arrays that are freed without the GIL would crash it within about as many."""
    with ThreadPoolExecutor(48) as pool:
        answers = pool.map(lambda _: triton.post("lost_bls", PROMPT).json()["error"], range(8000))
        assert all("Connection refused" in answer for answer in answers)


def test_a_caller_that_confirms_nothing_gets_joined_pieces_and_loses_none(server, triton):
    inputs = {"max_new_tokens": 30, "ignore_eos": True}
    responses = triton.grpc("text_generation", PROMPT, stream=True, outputs=["internal"], **inputs)
    texts = [json.loads(response["internal"])["chunk"][0] for response in responses]
    assert "".join(texts) == server.generate(PROMPT, **inputs)["generated_text"] and len(texts) <= 10


def test_without_the_key_the_refusal_says_where_it_goes(server, tmp_path):
    assert main([str(tmp_path), "--url", server.url]) == 0
    with Triton(tmp_path, TEXT_GENERATION_API_KEY="wrong-sesame") as triton:
        for suffix in SUFFIXES:
            error = triton.post(f"text_generation{suffix}", PROMPT).json()["error"]
            assert "TEXT_GENERATION_API_KEY" in error and "sesame" not in error + triton.log


def test_a_server_that_stops_ends_its_streams_with_an_error(tmp_path):
    with ExitStack() as serving:
        server = serving.enter_context(Server(SMOLLM))
        assert main([str(tmp_path), "--url", server.url]) == 0
        with Triton(tmp_path) as triton:
            streams = [
                triton.events(f"text_generation{each}", PROMPT, stream=True, **ENDLESS) for each in SUFFIXES
            ]
            assert all(next(stream)["text_output"] for stream in streams)
            serving.close()
            for stream in streams:
                assert "shutting down" in list(stream)[-1]["error"]


class FailingProxy(BaseHTTPRequestHandler):
    """Breaks a stream off within its second event, and answers the rest with a page of its own."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        stream = self.path == "/llm/generate_stream"
        self.send_response(200 if stream else 502)
        self.end_headers()
        events = b':\n\ndata: {"token": {"text": "one", "special": false}, "details": null}\n\ndata: {"tok'
        self.wfile.write(events if stream else f"<p>Nothing behind {self.path}".encode())


@pytest.fixture
def proxy(tmp_path):
    """Its port, and the certificate that it shows."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-out", certificate, "-keyout", key], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingProxy) as listener:
        listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        Thread(target=listener.serve_forever).start()
        yield listener.server_port, certificate
        listener.shutdown()


def test_a_proxy_is_reached_over_checked_tls_and_its_failures_are_reported(proxy, tmp_path):
    port, certificate = proxy
    folder = str(tmp_path / "models")
    assert main([folder, "--url", f"https://127.0.0.1:{port}/llm/"]) == 0
    assert main([folder, "--url", f"https://localhost:{port}", "--name", "misnamed"]) == 0
    with Triton(folder, SSL_CERT_FILE=str(certificate)) as triton:
        assert "certificate verify failed" in triton.post("misnamed", PROMPT).json()["error"]
        for suffix in SUFFIXES:
            response = triton.post(f"text_generation{suffix}", PROMPT)
            assert response.status_code == 400 and "502: <p>Nothing behind /llm/generate" in response.text
            piece, last = triton.events(f"text_generation{suffix}", PROMPT, stream=True)
            assert piece["text_output"] == "one" and "hung up mid-answer" in last["error"]


def test_the_manuals_request(triton):
    ((_, _, words),) = commands("curl", page="triton.md")
    assert re.fullmatch(" [0-9]{4}", json.loads(curl(triton.url, words))["text_output"])


def test_the_example_runs(triton):
    command = [sys.executable, ROOT / "examples/integrations/triton_client.py", "--url", triton.url]
    assert json.loads(subprocess.check_output(command, timeout=120)).keys() == {"name", "born"}
