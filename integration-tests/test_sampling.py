"""The built-in sampling parameters, from the request to the answer."""

from statistics import fmean

import pytest
import torch
import transformers
from serving import token_ids

PROMPT = "The three largest cities of France are"


@pytest.mark.parametrize("which", ["server", "sharded"])
def test_prompt_logprobs_agree_with_transformers_and_change_nothing(request, which, model, tokenizer):
    server = request.getfixturevalue(which)
    inputs = "A hedgehog 🦔 sleeps all winter under leaves, and wakes in April. " * 9
    prompt = tokenizer.encode(inputs)
    assert len(prompt) > 128
    scoring = {"inputs": inputs, "max_new_tokens": 3, "decoder_input_details": True, "details": False}
    answer, twin, plain = server.generate_all([scoring, scoring, {"inputs": inputs, "max_new_tokens": 3}])
    assert answer == twin
    assert answer["details"]["tokens"] == plain["details"]["tokens"]

    prefill = answer["details"]["prefill"]
    assert [token["id"] for token in prefill] == prompt
    assert "".join(token["text"] for token in prefill) == inputs
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert prefill[0]["logprob"] is None
    assert [token["logprob"] for token in prefill[1:]] == pytest.approx(expected.tolist(), abs=0.3)


def test_top_tokens(server):
    details = server.generate(PROMPT, max_new_tokens=4, top_n_tokens=3)["details"]
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    for top in details["top_tokens"]:
        assert top[0]["logprob"] > top[1]["logprob"] > top[2]["logprob"]
    events = server.stream(PROMPT, max_new_tokens=4, top_n_tokens=3)
    assert [event["top_tokens"] for event in events] == details["top_tokens"]

    details = server.generate(PROMPT, grammar={"type": "regex", "value": "[37]"}, top_n_tokens=5)["details"]
    assert [{token["text"] for token in top} for top in details["top_tokens"]] == [{"3", "7"}, {"<|im_end|>"}]


def test_best_of_returns_the_likeliest_and_lists_the_rest(server):
    options = {"max_new_tokens": 8, "temperature": 1.2, "grammar": {"type": "regex", "value": "[a-zA-Z ,]+"}}
    answer = server.generate(PROMPT, best_of=4, **options)
    others = answer["details"].pop("best_of_sequences")
    candidates = [{"generated_text": answer["generated_text"], **answer["details"]}, *others]
    means = [fmean(token["logprob"] for token in each["tokens"]) for each in candidates]
    assert means == sorted(means, reverse=True)
    assert len({each["seed"] for each in candidates}) == 4
    for each in candidates:
        again = server.generate(PROMPT, seed=each["seed"], **options)
        assert {"generated_text": again["generated_text"], **again["details"]} == each


def test_bias_penalties_and_min_new_tokens(server):
    favourite = {"logit_bias": {"1000": 100}, "max_new_tokens": 3}
    assert token_ids(server.generate(PROMPT, **favourite)) == [1000] * 3
    eager = server.generate(PROMPT, logit_bias={"2": 100}, min_new_tokens=4)
    assert (token_ids(eager).index(2), eager["details"]["finish_reason"]) == (4, "eos_token")

    def variety(**penalty):
        return len(set(token_ids(server.generate("no no no, no no no, no", max_new_tokens=24, **penalty))))

    assert variety(frequency_penalty=2) > variety() >= variety(presence_penalty=-2)


def test_transformers_detects_the_watermark(server, model):
    config = transformers.WatermarkingConfig(greenlist_ratio=0.5, bias=2.0)
    detector = transformers.WatermarkDetector(model.config, "cpu", config)
    options = {"inputs": PROMPT, "max_new_tokens": 100, "temperature": 1.2, "seed": 1, "ignore_eos": True}
    answers = server.generate_all([options | {"watermark": True}, options])
    assert [detector(torch.tensor([token_ids(answer)]))[0] for answer in answers] == [True, False]


def test_prompt_details_are_refused_on_a_stream(server):
    response = server.post(PROMPT, "/generate_stream", decoder_input_details=True)
    assert response.status_code == 422
    assert "decoder_input_details" in response.json()["error"]
