"""The same workloads through `transformers.generate`, with no server in the way."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import Workload


def tokens_per_second(
    name: str, dtype: str, workload: Workload, prompts: list[str], device: str = "cpu"
) -> float:
    """Concurrent clients become one batch, which needs no padding: the best case for `generate`."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)

    def generate(texts: list[str], tokens: int) -> None:
        inputs = tokenizer(texts, return_tensors="pt").to(device)
        model.generate(**inputs, do_sample=False, max_new_tokens=tokens, min_new_tokens=tokens).cpu()

    generate(["Warming up"], 8)
    start = time.perf_counter()
    for first in range(0, len(prompts), workload.clients):
        generate(prompts[first : first + workload.clients], workload.new_tokens)
    return len(prompts) * workload.new_tokens / (time.perf_counter() - start)
