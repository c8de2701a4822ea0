"""The calling conventions of TensorRT-LLM, played by a loop that draws from random logits."""

import inspect
import pickle

import pytest
import torch
from cases import CASES, check_regex
from transformers import AutoTokenizer

from text_generation_server.integrations import tensorrt_llm
from text_generation_server.integrations.tensorrt_llm import (
    BatchedGrammarLogitsProcessor,
    GrammarLogitsProcessor,
)

REGEX = CASES["regex"][0]
BUDGET, WIDTH, EOS = 32, 49152 + 64, 2


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def one_by_one(processor):
    def step(req_ids, logits, token_ids):
        for request in zip(req_ids, logits, token_ids, strict=True):
            assert processor(*request, None, None) is None

    return step


def run(step, tokenizer, requests=4, beams=1, dtype=torch.float32):
    """One request joins at each step. Beams swap places all the time."""
    generator = torch.Generator().manual_seed(0)
    waiting, running, texts = list(range(requests)), {}, []
    while waiting or running:
        if waiting:
            req_id = waiting.pop(0)
            running[req_id] = [[100] * (req_id + 1) for _ in range(beams)]
        padded = torch.randn(len(running), beams, 1, WIDTH + 8, generator=generator).to(dtype)
        logits = list(padded[..., :WIDTH])  # views, as the engine passes
        step(list(running), logits, list(running.values()))
        for (req_id, rows), scores in zip(list(running.items()), logits, strict=True):
            running[req_id] = rows = [[*row, int(s.argmax())] for row, s in zip(rows, scores, strict=True)][
                ::-1
            ]
            if len(rows[0]) - req_id - 1 == BUDGET or all(row[-1] == EOS for row in rows):
                outputs = [row[req_id + 1 :] for row in running.pop(req_id)]
                texts += tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert len(texts) == requests * beams
    return texts


@pytest.mark.parametrize(("grammar", "check"), CASES.values(), ids=CASES)
def test_both_signatures_give_the_same_valid_answers(tokenizer, grammar, check):
    if isinstance(grammar, list):  # random draws spell a call in small pieces
        grammar = {"type": "tools", "value": grammar, "on_length": "close"}
    single = GrammarLogitsProcessor(grammar, tokenizer, max_tokens=BUDGET)
    batched = BatchedGrammarLogitsProcessor(grammar, tokenizer, max_tokens=BUDGET)
    texts = run(one_by_one(single), tokenizer, 2, beams=2)
    assert texts == run(
        lambda ids, *rest: batched(ids, *rest, None, [None] * len(ids)), tokenizer, 2, beams=2
    )
    for text in texts:
        check(text)


def test_a_pickled_processor_edits_16_bit_logits_in_place(tokenizer):
    processor = pickle.loads(pickle.dumps(GrammarLogitsProcessor(REGEX, tokenizer, max_tokens=BUDGET)))
    assert len(inspect.signature(processor).parameters) == 5  # the engine counts them
    for text in run(one_by_one(processor), tokenizer, dtype=torch.float16):
        check_regex(text)


def test_what_is_kept_is_bounded_and_request_ids_may_come_again(tokenizer, monkeypatch):
    monkeypatch.setattr(tensorrt_llm, "_MAX_REQUESTS", 20)
    monkeypatch.setattr(tensorrt_llm, "_MAX_STATES", 3)
    processor = GrammarLogitsProcessor({"type": "regex", "value": "[0-9]{3}"}, tokenizer)
    for requests in (30, 30, 5, 5):
        assert all(
            len(text) == 3 and text.isdigit() for text in run(one_by_one(processor), tokenizer, requests)
        )
    assert (len(processor._requests), len(processor._cache._states)) == (20, 3)


def test_a_request_that_fails_ends_alone(tokenizer, caplog):
    processor = BatchedGrammarLogitsProcessor(REGEX, tokenizer)
    logits = torch.zeros(3, 1, 1, WIDTH)
    processor([0], [logits[0].clone()], [[[100]]], None)
    logits[1] = torch.nan
    processor([0, 1, 2], list(logits), [[[100]]] * 3, None)  # the first lags by a token
    allowed = [each.flatten().isfinite().nonzero().flatten().tolist() for each in logits]
    assert allowed == [[EOS], [EOS], tokenizer.encode("12")]
    assert "disable_overlap_scheduler" in caplog.text and "NaN" in caplog.text


def test_an_id_may_come_again_with_a_longer_prompt_but_not_with_a_forbidden_token(tokenizer, caplog):
    processor = GrammarLogitsProcessor(REGEX, tokenizer)

    def allowed(tokens):
        processor(0, logits := torch.zeros(1, 1, WIDTH), [tokens], None)
        return logits.flatten().isfinite().nonzero().flatten().tolist()

    assert allowed([100]) == allowed([200] * 9) == tokenizer.encode("12") and not caplog.text
    assert allowed([200] * 10) == [EOS] and "forbids" in caplog.text
