"""transformers as the judge of logits.

Random weights give many near ties, so no two runs in bfloat16 choose the same tokens for long. The oracle is
therefore given our tokens. The truth is its float32, and its own bfloat16 shows what rounding may cost.
"""

from typing import NamedTuple

import torch
from harness import DEVICE
from transformers import AutoModelForCausalLM


class Logits(NamedTuple):
    exact: torch.Tensor
    rounded: torch.Tensor


class Oracle:
    def __init__(self, folder):
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, device_map=DEVICE, **plain
        ).requires_grad_(False)
        self._dtype = torch.bfloat16
        for module in self._model.modules():  # one is wide at a time, as all would take twice the memory
            module.register_forward_pre_hook(lambda module, _: _convert(module, self._dtype))
            module.register_forward_hook(lambda module, *_: _convert(module, torch.bfloat16))

    def logits(self, tokens, rows):
        """After each of the last `rows` tokens."""
        ids, both = torch.tensor([tokens], device=DEVICE), []
        for self._dtype in (torch.float32, torch.bfloat16):
            both.append(self._model(input_ids=ids, use_cache=False, logits_to_keep=rows).logits[0].float())
        return Logits(*both)


def relative_errors(logits, exact):
    """Of each row, as a share of its spread."""
    return (logits - exact).square().mean(-1).sqrt() / exact.std(-1)


def _convert(module, dtype):
    for weights in module.parameters(recurse=False):
        weights.data = weights.data.to(dtype)
