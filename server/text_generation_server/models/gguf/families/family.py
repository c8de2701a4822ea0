"""An architecture's entry in the table, and the settings that several of them share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from text_generation_server.models.gguf.hyperparameters import Hyperparameters
from text_generation_server.models.gguf.rope import Rope, usual

Settings = dict[str, Any]


class Family(NamedTuple):
    model_type: str
    settings: Callable[[Hyperparameters, Settings], Settings]  # its own, given those that all families have
    rope: Callable[[Hyperparameters, int], Rope] | None = usual  # given the width of a head
    epsilon: str = "attention.layer_norm_rms_epsilon"
    uneven: bool = False  # whether layers may differ in their KV heads and the width of their MLP
    # llama.cpp interleaves the halves of each head of queries and keys, where its RoPE pairs neighbours.
    interleaved: bool = False
    # It takes the first value head of each key head of a delta-net, then the second of each, and so on.
    tiled: bool = False
    norm_shift: float = 0  # that it adds to the weights of norms


def experts(stated: Hyperparameters, count_as: str = "num_local_experts") -> Settings:
    stack = stated.first("ffn_down_exps.weight")
    count, used = stated.need("expert_count", int), stated.need("expert_used_count", int)
    stated.file.tensor(stack.name, (count, *stack.shape[-2:]))
    if not 0 < used <= count:
        raise stated.file.refusal(f"each token is to use {used} of its {count} experts")
    return {count_as: count, "num_experts_per_tok": used, "moe_intermediate_size": stack.shape[-1]}


def qwen_experts(stated: Hyperparameters) -> Settings:
    return experts(stated, "num_experts") | {
        "shared_expert_intermediate_size": stated.inputs("ffn_down_shexp")
    }


def granite_scales(stated: Hyperparameters, usual: Settings) -> Settings:
    return {
        "attention_multiplier": stated.get("attention.scale", float) or usual["head_dim"] ** -0.5,
        "embedding_multiplier": stated.get("embedding_scale", float) or 1.0,
        "residual_multiplier": stated.get("residual_scale", float) or 1.0,
        "logits_scaling": stated.need("logit_scale", float),
    }


def without_window(stated: Hyperparameters, usual: Settings) -> Settings:
    if stated.get(key := "attention.sliding_window", int):
        raise stated.refusal(key, "is not supported")
    return {}
