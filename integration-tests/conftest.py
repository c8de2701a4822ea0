import pytest
import torch
from serving import SMOLLM, Server
from tiny_server_model import save_server_model
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def server():
    with Server(SMOLLM, "--max-total-tokens", 2048, "--payload-limit", 1_000_000) as running:
        yield running


@pytest.fixture(scope="session")
def sharded():
    """Two shards, with steps and a cache so small that prompts are chunked and requests preempted."""
    budgets = ["--max-batch-prefill-tokens", 24, "--max-batch-total-tokens", 512]
    with Server(SMOLLM, "--num-shard", 2, *budgets) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_server_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tight(tiny_model):
    """Like `sharded`, with a smaller cache and a draft model, for crowds that need no trained weights."""
    budgets = ["--max-batch-prefill-tokens", 24, "--max-batch-total-tokens", 320]
    drafts = ["--speculate", 6, "--draft-model", tiny_model]
    with Server(tiny_model, "--num-shard", 2, *drafts, *budgets) as running:
        yield running


@pytest.fixture(scope="session")
def model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
