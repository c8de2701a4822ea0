"""What only a real GPU can show. `make test-gpu` runs this; `make test` does not."""

import json
import os
import random
import warnings

import pytest
import torch
from choosing import chooser_for
from serving import SMOLLM, Server, token_ids
from test_chooser import random_state
from test_cuda_decoder import assert_equals_transformers
from transformers import AutoTokenizer
from triton_tools import make_heads, make_step

from benchmarks.tiny_configs import save_tiny
from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.config import read_config
from text_generation_server.models.gpu import Gpu
from text_generation_server.models.hf import paged, paged_triton
from text_generation_server.models.hf.cuda import CudaDecoder
from text_generation_server.models.hf.paged_triton import Plan

DEVICE = "cuda"
PROMPTS = ["The capital of France is", "1, 2, 3, 4, 1, 2, 3, 4, 1,", "Once upon a time " * 40]
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}


@pytest.fixture(scope="module", autouse=True)
def a_gpu():
    if not torch.cuda.is_available():
        pytest.exit(f"make test-gpu needs a GPU, and torch {torch.__version__} finds none", 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "options",
    [
        {"queries": 32, "keys": 8, "key_size": 128},
        {"queries": 9, "keys": 3, "key_size": 64, "window": 100, "sinks": True},
        {"queries": 8, "keys": 4, "key_size": 256, "softcap": 5.0},
        {"queries": 4, "keys": 4, "key_size": 192, "value_size": 128},
        {"queries": 71, "keys": 1, "key_size": 72},
    ],
)
def test_the_kernel_equals_the_reference(options, dtype):
    shapes = [(3000, 1), (0, 700), (15, 1), (1000, 130), (0, 1), (77, 5)]
    step = make_step(make_heads(**options, device=DEVICE), dtype, shapes, DEVICE)
    expected = paged.paged_attention(*step)
    tolerance = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}[dtype]
    for plan in (None, Plan(False, 1), Plan(False, 32), Plan(True, 1), Plan(True, 5)):
        result = paged_triton.paged_attention(*step, plan)
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "phi3", "mixtral"])
def test_steps_with_graphs_equal_transformers(tmp_path, family):
    folder = save_tiny(tmp_path, family)
    options = {"dtype": torch.float32, "step_tokens": 64, "cache_tokens": 192, "graph_sizes": [1, 4, 8]}
    decoder = CudaDecoder(read_config(folder), Gpu(0, 1), RankGroup(0, 1, tmp_path), **options)
    assert decoder.kernels == "triton"
    assert decoder.graphs.sizes == [1, 4, 8] or family == "mixtral"  # whose experts may wait for the GPU
    assert_equals_transformers(folder, decoder)


def test_sampling_equals_the_cpus_and_waits_once():
    size = 50_000
    scores, chooser = 5 * torch.randn(32, size, generator=torch.manual_seed(0)), chooser_for("torch", size)
    here, there = ([random_state(random.Random(seed), size) for seed in range(32)] for _ in range(2))
    on_device = scores.to(DEVICE)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            picks = chooser(on_device, there)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1
    for pick, expected in zip(picks, chooser(scores, here), strict=True):
        assert (pick.token, pick.top_ids) == (expected.token, expected.top_ids)
        assert pick.logprob == pytest.approx(expected.logprob, abs=1e-3)


def test_the_server_answers_as_on_the_cpu():
    requests = [{"inputs": prompt, "max_new_tokens": 24} for prompt in PROMPTS]
    with Server(SMOLLM, "--dtype", "float32", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as server:
        expected = list(map(token_ids, server.generate_all(requests)))
    with Server(SMOLLM, "--dtype", "float32", "--num-shard", 1, "--cuda-memory-fraction", 0.5) as server:
        assert list(map(token_ids, server.generate_all(requests))) == expected
        grammar, warpers = {"type": "json", "value": COLOUR}, [{"name": "dry"}]
        answer = server.generate("The sky:", grammar=grammar, warpers=warpers, top_p=0.9, max_new_tokens=30)
        assert json.loads(answer["generated_text"])["colour"] in ("red", "blue")
        assert server.http.get("/info").json()["model_device_type"] == DEVICE
        assert "CUDA graphs: 1, 2, 4, 8, 16, 32" in server.log


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
def test_two_gpus_answer_as_one(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.save_pretrained(folder := save_tiny(tmp_path, "llama", vocab_size=len(tokenizer)))
    requests, answers = [{"inputs": prompt, "max_new_tokens": 24} for prompt in PROMPTS], []
    for shards in (1, 2):
        flags = ["--dtype", "float32", "--num-shard", shards, "--max-batch-total-tokens", 4096]
        with Server(folder, *flags) as server:
            answers.append(list(map(token_ids, server.generate_all(requests))))
            assert "CUDA graphs: 1, 2, 4, 8, 16, 32" in server.log
    assert answers[0] == answers[1]
