"""TGI's native routes."""

import json

import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from serving import SMOLLM, token_ids

from text_generation_server.kernels import available_isas

PROMPT = "The three largest cities of France are"
CHAT = "<|im_start|>user\nWhat is 2+2? Be brief.<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("which", ["server", "sharded"])
def test_greedy_tokens_and_logprobs_agree_with_transformers(request, which, model, tokenizer):
    inputs = "Rivers carry silt to the sea, where it settles and slowly builds new land. " * 3 + PROMPT
    answer = request.getfixturevalue(which).generate(inputs, max_new_tokens=24)
    prompt, output = tokenizer.encode(inputs), token_ids(answer)
    with torch.no_grad():
        expected = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    for row, token in zip(expected, answer["details"]["tokens"], strict=True):
        assert token["logprob"] == pytest.approx(row[token["id"]].item(), abs=0.15)
        assert row[token["id"]] > row.max() - 0.15
    assert answer["generated_text"] == tokenizer.decode(output, skip_special_tokens=True)


def test_the_shape_of_an_answer(server):
    response = server.post(PROMPT, max_new_tokens=3)
    assert list(response.json()) == ["generated_text"]
    assert (response.headers["x-prompt-tokens"], response.headers["x-generated-tokens"]) == ("7", "3")
    details = server.generate(PROMPT, max_new_tokens=3)["details"]
    assert [set(token) for token in details.pop("tokens")] == [{"id", "text", "logprob", "special"}] * 3
    assert details == {"finish_reason": "length", "generated_tokens": 3, "seed": None, "prefill": []}


def test_a_stream_has_the_same_tokens(server):
    parameters = {"max_new_tokens": 12, "temperature": 0.8, "seed": 0, "details": True}
    answer = server.generate(PROMPT, **parameters)
    *middle, last = events = list(server.stream(PROMPT, **parameters))
    assert [event["index"] for event in events] == list(range(1, 13))
    assert [event["token"] for event in events] == answer["details"]["tokens"]
    assert all(event["generated_text"] is event["details"] is None for event in middle)
    assert last["generated_text"] == answer["generated_text"]
    assert last["details"] == {
        "finish_reason": "length",
        "generated_tokens": 12,
        "seed": 0,
        "input_length": 7,
    }


def test_the_root_route_gives_a_list_with_the_prompt(server):
    text = server.generate(PROMPT, max_new_tokens=3)["generated_text"]
    assert server.post(PROMPT, "/", max_new_tokens=3).json() == [{"generated_text": PROMPT + text}]
    assert server.post(PROMPT, "/", max_new_tokens=3, return_full_text=False).json() == [
        {"generated_text": text}
    ]


def test_the_hub_client_works(server):
    client = InferenceClient(server.url, api_key="unused")
    options = {"max_new_tokens": 16, "grammar": {"type": "regex", "value": " (Paris|Lyon)"}}
    output = client.text_generation(PROMPT, details=True, return_full_text=False, **options)
    assert (output.generated_text, output.details.finish_reason) == (" Paris", "eos_token")
    assert "".join(client.text_generation(PROMPT, stream=True, **options)) == " Paris<|im_end|>"
    with pytest.raises(ValidationError, match="top_k"):
        client.text_generation(PROMPT, top_k=-2)


def test_eos_ends_an_answer_unless_it_is_ignored(server):
    answer = server.generate(CHAT)
    *_, last = answer["details"]["tokens"]
    assert (last["text"], last["special"], answer["details"]["finish_reason"]) == (
        "<|im_end|>",
        True,
        "eos_token",
    )
    assert "<|im_end|>" not in answer["generated_text"]

    count = answer["details"]["generated_tokens"]
    assert server.generate(CHAT, max_new_tokens=count) == answer
    assert server.generate(CHAT, max_new_tokens=2**32 - 1) == answer
    longer = server.generate(CHAT, max_new_tokens=count + 3, ignore_eos=True)
    assert (token_ids(longer)[:-3], longer["details"]["finish_reason"]) == (token_ids(answer), "length")


def test_a_stop_string_may_span_tokens_and_end_inside_one(server):
    answer = server.generate(
        "Paris, Lyon and Marseille. " * 5 + "Paris, Lyon and Marseille.",
        stop=["never", "is, Ly"],
    )
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == (" Paris, Ly", "stop_sequence")
    assert "".join(token["text"] for token in answer["details"]["tokens"]) == " Paris, Ly"


def test_characters_split_over_tokens(server):
    grammar = {"type": "regex", "value": "ok🦔鱻"}
    events = list(server.stream("Say:", grammar=grammar))
    texts = [event["token"]["text"] for event in events[:-1]]
    assert "".join(texts) == events[-1]["generated_text"] == "ok🦔鱻"
    assert "" in texts
    cut = server.generate("Say:", grammar=grammar, max_new_tokens=texts.index("") + 1)
    assert cut["generated_text"] == "ok"
    lead_byte = next(event["token"]["id"] for event in events if not event["token"]["text"])
    assert (
        server.generate("Say:", logit_bias={lead_byte: 100}, max_new_tokens=1)["generated_text"] == "\ufffd"
    )


def test_truncate_keeps_the_end_of_the_prompt(server):
    long = "word " * 100_000 + "\n" + PROMPT
    assert server.generate(long, truncate=7, max_new_tokens=4) == server.generate(PROMPT, max_new_tokens=4)


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({"seed": 1, "repetition_penalty": 1.2}, False),
        ({"temperature": 1.0, "top_p": 1.0}, False),
        ({"temperature": 0, "top_p": 0.5, "do_sample": True}, False),
        ({"watermark": True, "presence_penalty": 1, "typical_p": 1, "min_p": 0}, False),
        ({"do_sample": True}, True),
        ({"min_p": 0.1}, True),
        ({"typical_p": 0.5}, True),
        ({"do_sample": False, "top_k": 10**9}, True),
        ({"temperature": 1e-300}, True),
        ({"temperature": 1e300, "top_p": 1e-300}, True),
    ],
)
def test_what_turns_sampling_on(server, parameters, samples):
    assert (server.generate(PROMPT, max_new_tokens=2, **parameters)["details"]["seed"] is not None) == samples


def test_a_reported_seed_repeats_the_answer(server):
    first = server.generate(PROMPT, max_new_tokens=12, temperature=1.5)
    assert server.generate(PROMPT, max_new_tokens=12, temperature=1.5, seed=first["details"]["seed"]) == first
    assert token_ids(server.generate(PROMPT, max_new_tokens=12, temperature=1.5)) != token_ids(first)


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
@pytest.mark.parametrize(
    ("inputs", "parameters", "named"),
    [
        ("", {}, "inputs"),
        (["a"], {}, "inputs"),
        pytest.param("word " * 3000, {}, "--max-input-tokens", id="long"),
        pytest.param("word " * 150_000, {}, "--max-input-tokens", id="huge"),
        pytest.param("word " * 2000, {"max_new_tokens": 100}, "--max-total-tokens", id="no-room"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"max_new_tokens": "3"}, "max_new_tokens"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"seed": 2**64}, "seed"),
        ("a", {"stop": [7]}, "stop"),
        ("a", {"stop": ["x"] * 65}, "--max-stop-sequences"),
        ("a", {"truncate": 2048}, "truncate"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"typical_p": 0}, "typical_p"),
        ("a", {"frequency_penalty": 2.5}, "frequency_penalty"),
        ("a", {"logit_bias": {"49152": 1}}, "logit_bias"),
        ("a", {"logit_bias": {"the": 1}}, "logit_bias"),
        ("a", {"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens"),
        ("a", {"top_n_tokens": 65}, "--max-top-n-tokens"),
        ("a", {"best_of": 129, "do_sample": True}, "--max-best-of"),
        ("a", {"best_of": 2}, "best_of"),
        ("a", {"best_of": 2, "do_sample": True, "seed": 1}, "best_of"),
        ("a", {"adapter_id": "mine"}, "adapter_id"),
        ("a", {"grammar": {}}, "type"),
        ("a", {"grammar": {"type": "regex", "value": "(a"}}, "grammar"),
        ("a", {"grammar": {"type": "ebnf", "value": "root ::= flavour"}}, "flavour"),
        ("a", {"grammar": {"type": "json", "value": {"properties": {"colour": "string"}}}}, "colour"),
    ],
)
def test_a_bad_request_gets_a_422_that_names_the_fault(server, route, inputs, parameters, named):
    response = server.post(inputs, route, **parameters)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert named in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 422),
        (b'{"inputs": "a", "parameters": {"temperature": NaN}}', 422),
        pytest.param(b"[" * 100_000, 400, id="deep"),
        pytest.param(json.dumps({"inputs": "a" * 1_000_000}).encode(), 413, id="large"),
    ],
)
def test_a_bad_body_gets_a_json_error(server, body, status):
    response = server.http.post("/generate", content=body)
    assert (response.status_code, response.json()["error_type"]) == (status, "validation")


def test_nulls_and_unknown_fields_are_ignored(server):
    extras = {"best_of": None, "watermark": False, "top_k": None, "grammar": None, "shoe_size": 44}
    assert server.generate(PROMPT, max_new_tokens=2, **extras) == server.generate(PROMPT, max_new_tokens=2)


def test_health_and_info(server, sharded):
    assert [server.http.get(route).status_code for route in ("/health", "/")] == [200, 200]
    info = server.http.get("/info").json()
    assert (info["model_id"], len(info["model_sha"]), info["kernels"]) == (SMOLLM, 40, available_isas()[0])
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (2047, 2048)
    info = sharded.http.get("/info").json()
    assert (info["num_shard"], info["max_total_tokens"]) == (2, 512)


def test_no_key_is_checked_and_no_origin_allowed_by_default(server):
    key = {"authorization": "Bearer anything"}
    assert server.http.post("/tokenize", json={"inputs": "a"}, headers=key).status_code == 200
    page = key | {"origin": "https://app.example"}
    preflight = server.http.options("/tokenize", headers=page | {"access-control-request-method": "POST"})
    answer = server.http.post("/tokenize", json={"inputs": "a"}, headers=page)
    assert (preflight.status_code, answer.status_code) == (403, 403)
    assert not [name for name in (*preflight.headers, *answer.headers) if name.startswith("access-control")]


def test_detokenize_undoes_tokenize(server):
    def joined(tokens, **fields):
        return server.http.post("/detokenize", json={"tokens": tokens, **fields})

    text = " Grüße,  😀<|im_end|>\n"
    ids = [token["id"] for token in server.post(text, "/tokenize").json()]
    assert joined(ids).json() == {"prompt": text}
    assert joined(ids, skip_special_tokens=True).json() == {"prompt": text.replace("<|im_end|>", "")}
    assert [joined(tokens).status_code for tokens in ([], [49152], [-1], "a")] == [200, 422, 422, 422]


def test_an_answer_may_not_repeat_a_large_prompt_for_each_choice(server):
    given = {"truncate": 4, "best_of": 128, "do_sample": True, "return_full_text": True, "details": True}
    refused = server.http.post("/generate", json={"inputs": "a" * 600_000, "parameters": given})
    assert refused.status_code == 422 and "repeat for `return_full_text`" in refused.text
    body = {"prompt": [("-" * 64 + "\n") * 1020] * 8, "echo": True, "n": 128, "max_tokens": 1}
    refused = server.http.post("/v1/completions", json=body)
    assert refused.status_code == 400 and "repeat for `echo`" in refused.text
