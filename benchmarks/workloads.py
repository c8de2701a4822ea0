"""What the benchmarks ask for."""

import random
import re
from dataclasses import dataclass
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt_tokens: int = 128
    new_tokens: int = 128


WORKLOADS = {"single": Workload(clients=1, requests=3), "batch": Workload(clients=16, requests=32)}


def random_prompts(tokenizer: Any, workload: Workload) -> list[str]:
    """Common words of one token each, new on every call so that no cache can help."""
    early = tokenizer.batch_decode([[token] for token in range(min(8000, len(tokenizer)))])
    words = [
        word
        for word in early
        if re.fullmatch(r" [a-z]{4,}", word) and len(tokenizer.encode(word, add_special_tokens=False)) == 1
    ]
    return ["".join(random.choices(words, k=workload.prompt_tokens)) for _ in range(workload.requests)]
