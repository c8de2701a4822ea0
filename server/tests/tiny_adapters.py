"""Random LoRA adapters, which peft itself makes, saves and applies."""

import warnings

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def stock_model(folder, dtype=torch.float32):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **eager)


def save_adapter(model, folder, safe_serialization=True, **settings):
    """Of a model that this changes. Its numbers fit bfloat16, and are large enough to matter."""
    torch.manual_seed(len(repr(settings)))
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))
        for name, value in adapted.named_parameters():
            if "lora_" in name:
                spread = 0.3 if "embedding" in name else 0.5 / value.shape[-1] ** 0.5
                value.data.copy_(torch.randn(value.shape).mul(spread).bfloat16())
        adapted.save_pretrained(folder, safe_serialization)
    return folder


def peft_logits(model, folders, sequences, adapters):
    """For each sequence under its adapter, which counts `folders` from 1."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        results = [None] * len(sequences)
        for number in sorted(set(adapters)):
            adapted = PeftModel.from_pretrained(model, folders[number - 1]) if number else model
            for index in np.flatnonzero(np.array(adapters) == number):
                results[index] = adapted(torch.tensor([sequences[index]])).logits[0].float().numpy()
            model = adapted.unload() if number else model
    return results
