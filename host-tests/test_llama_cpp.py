"""The processor inside the real llama-cpp-python, in an environment that has no torch."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cases import CASES, check_regex
from llama_cpp import Llama, LogitsProcessorList
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from manual import snippets

from text_generation_server.grammar import GrammarError
from text_generation_server.integrations.llama_cpp import GrammarLogitsProcessor, _read_vocabulary

ROOT = Path(__file__).parents[1]
GGUF = str(Path(os.environ.get("HOSTS", ROOT / ".hosts")) / "llama_cpp/model-q8_0.gguf")
REGEX = CASES["regex"][0]
BUDGET = 70


@pytest.fixture(scope="module")
def llama():
    return Llama(GGUF, n_threads=1, n_threads_batch=1, verbose=False)


def complete(llama, *processors, prompt="Here it is:", **options):
    options = {"max_tokens": BUDGET, "temperature": 0} | options
    answer = llama(prompt, logits_processor=LogitsProcessorList(processors), **options)
    return answer["choices"][0]["text"]


def test_torch_is_not_needed():
    assert importlib.util.find_spec("torch") is None


@pytest.mark.parametrize(("grammar", "check"), CASES.values(), ids=CASES)
def test_answers_are_valid_with_one_reused_processor(llama, grammar, check):
    processor = GrammarLogitsProcessor(grammar, llama, max_tokens=BUDGET)
    first = complete(llama, processor)
    check(first)
    assert complete(llama, processor) == first
    for seed in range(3):
        check(complete(llama, processor, prompt=f"Try {seed}:", temperature=2.0, top_k=0, seed=seed))
    processor.raise_if_failed()


@pytest.mark.parametrize(("grammar", "check"), CASES.values(), ids=CASES)
def test_a_streamed_chat_is_valid(llama, grammar, check):
    processors = LogitsProcessorList([GrammarLogitsProcessor(grammar, llama, max_tokens=BUDGET)])
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    chunks = llama.create_chat_completion(
        messages, logits_processor=processors, max_tokens=BUDGET, stream=True, seed=0
    )
    check("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks))


def test_a_prompt_may_go_on_from_the_last(llama):
    processor = GrammarLogitsProcessor({"type": "choice", "value": ["7"]}, llama)
    for prompt in ("Good", "Good!", "Good!7", "Good!77<|im_end|>"):
        assert complete(llama, processor, prompt=prompt) == "7"
        processor.raise_if_failed()


def test_the_vocabulary_spells_what_the_tokenizer_read(llama):
    vocabulary = _read_vocabulary(llama)
    text = ("Größe 寿司 🍕\n\t" + "-" * 200 + " " * 100 + "#" * 100).encode()
    assert b"".join(vocabulary.token_bytes[token] for token in llama.tokenize(text, add_bos=False)) == text
    assert max(map(len, vocabulary.token_bytes)) > 64
    assert {b"<|im_end|>", b"<|endoftext|>"} <= {vocabulary.token_bytes[t] for t in vocabulary.eos_token_ids}
    assert llama.tokenize(b"<|im_start|>", add_bos=False, special=True)[0] in vocabulary.special_token_ids


def test_a_failure_ends_the_answer_and_is_kept(llama):
    def poison(input_ids, scores):
        return scores * float("nan") if len(input_ids) >= prompt + 2 else scores

    prompt = len(llama.tokenize(b"Here it is:"))
    processor = GrammarLogitsProcessor(REGEX, llama, max_tokens=BUDGET)
    assert complete(llama, poison, processor) in ("19", "20")
    with pytest.raises(ValueError, match="NaN"):
        processor.raise_if_failed()
    check_regex(complete(llama, processor))
    processor.raise_if_failed()


def test_a_later_processor_that_overrules_the_grammar_is_noticed(llama):
    def insist_once(input_ids, scores):
        if len(input_ids) == len(llama.tokenize(b"Here it is:")):
            scores[llama.tokenize(b"x", add_bos=False)] = 1000
        return scores

    processor = GrammarLogitsProcessor(REGEX, llama)
    assert complete(llama, processor, insist_once) == "x"
    with pytest.raises(ValueError, match="put this processor last"):
        processor.raise_if_failed()


def test_what_cannot_be_enforced_is_refused_at_once(llama, monkeypatch):
    with pytest.raises(GrammarError, match="missing"):
        GrammarLogitsProcessor({"type": "regex", "value": "("}, llama)
    monkeypatch.setattr(llama, "draft_model", LlamaPromptLookupDecoding())
    with pytest.raises(ValueError, match="draft_model"):
        GrammarLogitsProcessor(REGEX, llama)


def test_the_manuals_snippet():
    (snippet,) = [each for each in snippets("python", page="integrations.md") if "llama_cpp" in each.text]
    exec(snippet.text.replace("model.gguf", GGUF), names := {})
    assert re.fullmatch(r" \d{4}\.", names["answer"]["choices"][0]["text"])


def test_the_example_runs():
    example = [sys.executable, ROOT / "examples/integrations/with_llama_cpp.py", GGUF]
    assert subprocess.check_output(example, text=True).strip() in ("positive", "negative")
