"""Jump-forward, drafts and the prefix cache, beside a server that has none of them."""

import json
import random

import jsonschema
import pytest
from serving import SMOLLM, Server, token_ids

TEXT = "Grace Brewster Hopper of New York City wrote the first compiler for the Remington Rand company."
SCHEMA = {
    "type": "object",
    "properties": {"full name": {"type": "string"}, "is alive": {"type": "boolean"}, "year": {"const": 1952}},
    "required": ["full name", "is alive", "year"],
}
JSON = {"inputs": f"{TEXT} As JSON:", "grammar": {"type": "json", "value": SCHEMA}, "max_new_tokens": 60}


@pytest.fixture(scope="module")
def plain():
    with Server(SMOLLM, "--speculate", 0, "--disable-jump-forward", "--prefix-caching", "false") as running:
        yield running


def cached_tokens(server, **body):
    answer = server.http.post("/v1/completions", json={"max_tokens": 1, "temperature": 0} | body).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_drafts_and_cached_prefixes_change_no_bit(server, plain):
    settings = [
        {},
        {"temperature": 0.4, "seed": 1},
        {"repetition_penalty": 1.05, "top_n_tokens": 2},
        {"stop": ["pil"]},
    ]
    requests = [{"inputs": f"{TEXT}\n" * 3 + "Grace", "max_new_tokens": 30} | each for each in settings]
    expected = plain.generate_all(requests)
    assert server.generate_all(requests) == expected
    assert [server.generate(**request) for request in requests] == expected


@pytest.mark.slow
def test_jumps_drafts_and_sharing_survive_preemption_in_a_crowd(tiny_model, tight):
    rng = random.Random(0)
    schema = {"type": "array", "items": SCHEMA, "minItems": 2}
    options = {
        "grammar": [{"type": "json", "value": schema}, {"type": "regex", "value": r"([ab] is a name; )+"}],
        "temperature": [0.3, 1.5],
        "repetition_penalty": [0.2, 1.2],
        "frequency_penalty": [0.5],
        "top_n_tokens": [2],
        "decoder_input_details": [True],
        "stop": [["alive"]],
        "on_length": ["close"],
    }
    requests = [
        {"inputs": TEXT * rng.randint(1, 3), "max_new_tokens": rng.randint(60, 90), "seed": seed}
        | {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.5}
        for seed in range(24)
    ]
    with Server(tiny_model, "--num-shard", 2, "--speculate", 0, "--prefix-caching", "false") as calm:
        expected = [calm.generate(**request) for request in requests]
    preemptions = tight.log.count("preempted")
    assert tight.generate_all(requests) == expected
    assert tight.log.count("preempted") > preemptions and "draft model has failed" not in tight.log


@pytest.mark.slow
def test_an_8_bit_cache_gives_a_crowd_with_shortcuts_the_bits_of_a_plain_server(tiny_model, tight):
    requests = [
        {"inputs": TEXT * count, "max_new_tokens": 40, "repetition_penalty": penalty}
        for count in (1, 2, 3)
        for penalty in (0.2, 1.2)
    ]
    flags = ["--kv-cache-dtype", "int8", "--num-shard", 2]
    with Server(tiny_model, *flags, "--speculate", 0, "--prefix-caching", "false") as calm:
        expected = [calm.generate(**request) for request in requests]
    with Server(tiny_model, *flags, "--max-batch-prefill-tokens", 24) as busy:
        assert busy.generate_all(requests) == expected
    assert tight.generate_all(requests) != expected


def test_forced_tokens_are_the_tokenizers_own_and_are_counted(server, plain, tokenizer):
    answer = server.generate(**JSON)
    text, ids = answer["generated_text"], token_ids(answer)
    jsonschema.validate(json.loads(text), SCHEMA)
    rest = text.removeprefix(tokenizer.decode(ids[0]))  # the first token is the model's choice
    assert ids[1:] == [*tokenizer.encode(rest), tokenizer.eos_token_id]
    assert answer["details"]["generated_tokens"] == len(ids)
    assert [token["logprob"] for token in answer["details"]["tokens"][1:4]] == [0] * 3
    assert sum(token["logprob"] for token in plain.generate(**JSON)["details"]["tokens"][1:4]) < 0


def test_details_streams_and_stop_strings_leave_a_jumped_text_as_it_is(server):
    text = server.post(**JSON).json()["generated_text"]
    detailed = server.generate(**JSON, top_n_tokens=3, decoder_input_details=True)
    assert detailed["generated_text"] == text
    assert max(token["logprob"] for token in detailed["details"]["prefill"][1:]) < 0
    events = list(server.stream(**JSON))
    assert [event["index"] for event in events] == list(range(1, len(token_ids(detailed)) + 1))
    assert "".join(event["token"]["text"] for event in events[:-1]) == text
    stopped = server.generate(**JSON, stop=["full", "is al"])
    assert (stopped["generated_text"], stopped["details"]["finish_reason"]) == (text, "eos_token")


@pytest.mark.slow
def test_int8_on_two_shards_gives_the_same_plain_answer(server):
    request = {"inputs": "The capital of France is", "max_new_tokens": 2}
    with Server(SMOLLM, "--quantize", "int8", "--num-shard", 2) as quantized:
        assert quantized.http.get("/info").json()["model_dtype"] == "int8"
        rough, exact = (each.generate(**request)["details"]["tokens"][0] for each in (quantized, server))
    assert rough["text"] == exact["text"] == " Paris"
    assert 0 < abs(rough["logprob"] - exact["logprob"]) < 0.2


def test_usage_reports_cached_prompts_and_outputs(server, plain, tokenizer):
    prompt = "Zebras and yaks, in the order of their first appearance in the annals of the zoo of Kyiv, were"
    ids = tokenizer.encode(prompt)
    assert 16 < len(ids) <= 32 and cached_tokens(server, prompt=prompt) == 0
    ids += token_ids(server.generate(prompt, max_new_tokens=50 - len(ids), ignore_eos=True))
    assert cached_tokens(server, prompt=ids) == 48
    assert cached_tokens(server, prompt=[ids[1], *ids[1:]]) == 0
    assert cached_tokens(server, prompt=[[9, *ids]] * 3) == 2 * 48
    assert cached_tokens(plain, prompt=[ids, ids]) == 0
