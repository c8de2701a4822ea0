"""The launcher finds the GPUs by itself, and a tiny model in float32 answers as transformers does."""

import pytest
import torch
from harness import scaled
from launching import graph_sizes, launched
from random_models import GRAPH_SIZES, save_tokenizer
from serving import token_ids
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.tiny_configs import save_tiny

PROMPTS = ["The capital of France is", "1, 2, 3, 4, 1, 2, 3, 4, 1,", "Once upon a time " * 20]
TWO = pytest.param(2, marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs"))


@pytest.mark.parametrize("shards", [1, TWO])
def test_greedy_tokens_are_those_of_transformers(tmp_path, shards):
    save_tiny(tmp_path, "llama", vocab_size=128256, num_hidden_layers=2)
    save_tokenizer(tmp_path)
    requests = [{"inputs": each, "max_new_tokens": scaled(24, 4), "ignore_eos": True} for each in PROMPTS]
    flags = ["--dtype", "float32", "--num-shard", shards, "--max-batch-total-tokens", 4096]
    with launched(tmp_path, *flags) as (server, log):
        answers, info = server.generate_all(requests), server.http.get("/info").json()

    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    for prompt, tokens in zip(PROMPTS, map(token_ids, answers), strict=True):
        logits = model(torch.tensor([tokenizer.encode(prompt) + tokens[:-1]])).logits[0, -len(tokens) :]
        torch.testing.assert_close(logits[range(len(tokens)), tokens], logits.amax(-1), rtol=0, atol=1e-4)
    assert (info["model_device_type"], info["kernels"], graph_sizes(log)) == ("cuda", "triton", GRAPH_SIZES)
