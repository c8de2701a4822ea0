"""The architectures that attend in every layer."""

from functools import partial

from text_generation_server.models.gguf import rope
from text_generation_server.models.gguf.families.family import (
    Family,
    Settings,
    experts,
    granite_scales,
    qwen_experts,
    without_window,
)
from text_generation_server.models.gguf.hyperparameters import Hyperparameters

_PATTERN, _GROWTH = "attention.sliding_window_pattern", "attention.temperature_scale"


def _window(stated: Hyperparameters) -> int | None:
    """That all layers have."""
    window = stated.get("attention.sliding_window", int) or None
    if window and stated.keys(_PATTERN):
        raise stated.refusal(_PATTERN, "gives a window to only some layers, which is not supported")
    return window


def _some_windows(stated: Hyperparameters, period: int) -> Settings:
    """Unless the file says otherwise, the last of each `period` layers has no window."""
    window, pattern = stated.get("attention.sliding_window", int), stated.get(_PATTERN, object)
    if pattern is None or isinstance(pattern, int):
        slides = [(layer + 1) % (pattern or period) for layer in stated.layers]
    else:
        slides = stated.each(_PATTERN)
    return {
        "sliding_window": window or stated.need("context_length", int),
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
    }


def _llama(stated: Hyperparameters, usual: Settings) -> Settings:
    """Mistral and Mixtral are converted as this too."""
    if stated.get(_GROWTH, float):
        raise stated.refusal(_GROWTH, "is not supported")
    window = _window(stated)
    if stated.get("expert_count", int):
        return {"model_type": "mixtral", "sliding_window": window, **experts(stated)}
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _mistral3(stated: Hyperparameters, usual: Settings) -> Settings:
    if not (beta := stated.get(_GROWTH, float)) or usual["rope_parameters"]["rope_type"] != "yarn":
        return _llama(stated, usual)
    return {
        "model_type": "ministral3",
        "sliding_window": _window(stated),
        "rope_parameters": usual["rope_parameters"] | {"llama_4_scaling_beta": beta},
    }


def _smollm3(stated: Hyperparameters, usual: Settings) -> Settings:
    key = "attention.rope_pattern"
    turned = {"no_rope_layers": list(map(int, stated.each(key)))} if stated.keys(key) else {}
    return without_window(stated, usual) | turned


def _qwen(stated: Hyperparameters, usual: Settings) -> Settings:
    window = _window(stated)
    return {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0} if window else {}


def _qwen2_moe(stated: Hyperparameters, usual: Settings) -> Settings:
    return without_window(stated, usual) | qwen_experts(stated) | {"qkv_bias": usual["attention_bias"]}


def _qwen3_moe(stated: Hyperparameters, usual: Settings) -> Settings:
    return _qwen(stated, usual) | experts(stated) | {"norm_topk_prob": True}


def _granite(stated: Hyperparameters, usual: Settings) -> Settings:
    if stated.get(key := "rope.scaling.finetuned", bool) is False:
        raise stated.refusal(key, "turns RoPE off, which is not supported")
    own = without_window(stated, usual) | granite_scales(stated, usual)
    if stated.get("expert_count", int):
        own |= experts(stated) | {"model_type": "granitemoe"}
    if stated.having("ffn_down_shexp.weight"):
        own |= {"model_type": "granitemoeshared", "shared_intermediate_size": stated.inputs("ffn_down_shexp")}
    return own


def _olmo(stated: Hyperparameters, usual: Settings) -> Settings:
    return without_window(stated, usual) | {"clip_qkv": stated.get("attention.clamp_kqv", float) or None}


def _olmo2(stated: Hyperparameters, usual: Settings) -> Settings:
    is_third = stated.get("attention.sliding_window", int)
    return {"model_type": "olmo3", **_some_windows(stated, 4)} if is_third else {}


def _olmoe(stated: Hyperparameters, usual: Settings) -> Settings:
    return _olmo(stated, usual) | experts(stated, "num_experts")


def _phi3(stated: Hyperparameters, usual: Settings) -> Settings:
    original = rope.original_length(stated)
    return {"original_max_position_embeddings": original, "sliding_window": _window(stated)}


def _gpt_oss(stated: Hyperparameters, usual: Settings) -> Settings:
    # Its YaRN is not truncated, which older files don't say.
    untruncated = {"truncate": False} if usual["rope_parameters"]["rope_type"] == "yarn" else {}
    own = {"rope_parameters": untruncated | usual["rope_parameters"]}
    return own | _some_windows(stated, 2) | experts(stated)


def _gemma(stated: Hyperparameters, usual: Settings, period: int, layers_of_27b: int) -> Settings:
    # The file does not say how queries are scaled. As llama.cpp does, we know the 27B by its depth.
    is_27b = len(stated.layers) == layers_of_27b
    scalar = usual["hidden_size"] // usual["num_attention_heads"] if is_27b else usual["head_dim"]
    return _some_windows(stated, period) | {
        "query_pre_attn_scalar": scalar,
        "attn_logit_softcapping": stated.get("attn_logit_softcapping", float) or None,
        "final_logit_softcapping": stated.get("final_logit_softcapping", float) or None,
    }


def _gemma4(stated: Hyperparameters, usual: Settings) -> Settings:
    own, widths = _some_windows(stated, 6), stated.each("feed_forward_length")
    kv_heads = dict(zip(own["layer_types"], stated.each("attention.head_count_kv"), strict=True))
    if (kinds := own["layer_types"])[-1] != "full_attention":
        raise stated.refusal(_PATTERN, "gives the last layer a window, which is not supported")
    if (shared := stated.get(key := "attention.shared_kv_layers", int) or 0) >= len(kinds):
        raise stated.refusal(key, f"is {shared}, and it has {len(kinds)} layers")
    first_full = kinds.index("full_attention")
    has_layer_inputs = stated.having("proj.weight")
    own |= {
        "head_dim": stated.size("attention.key_length_swa"),
        "global_head_dim": usual["head_dim"],
        "num_key_value_heads": kv_heads.get("sliding_attention", usual["num_key_value_heads"]),
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": first_full
        in {*stated.having("attn_k.weight")} - {*stated.having("attn_v.weight")},
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": stated.inputs("proj") if has_layer_inputs else 0,
        "vocab_size_per_layer_input": usual["vocab_size"],
        "final_logit_softcapping": stated.get("final_logit_softcapping", float) or None,
    }
    if stated.get("expert_count", int):
        own |= experts(stated, "num_experts")
        own |= {"enable_moe_block": True, "top_k_experts": own.pop("num_experts_per_tok")}
    return own


FAMILIES = {
    "gemma2": Family("gemma2", partial(_gemma, period=2, layers_of_27b=46), norm_shift=1),
    "gemma3": Family(
        "gemma3_text", partial(_gemma, period=6, layers_of_27b=62), rope.by_window, norm_shift=1
    ),
    "gemma4": Family("gemma4_text", _gemma4, rope.gemma4, uneven=True),
    "gpt-oss": Family("gpt_oss", _gpt_oss),
    # Granite 4 without Mamba layers is converted as these, and states its KV heads layer by layer.
    **dict.fromkeys(("granite", "granitemoe"), Family("granite", _granite, uneven=True, interleaved=True)),
    "llama": Family("llama", _llama, interleaved=True),
    "mistral3": Family(
        "llama", _mistral3, partial(rope.usual, keys=["scaling.yarn_log_multiplier"]), interleaved=True
    ),
    "olmo": Family("olmo", _olmo, epsilon="attention.layer_norm_epsilon", interleaved=True),
    "olmo2": Family("olmo2", _olmo2, rope.olmo),
    "olmoe": Family("olmoe", _olmoe),
    "phi3": Family("phi3", _phi3, rope.phi3),
    "qwen2": Family("qwen2", _qwen),
    "qwen2moe": Family("qwen2_moe", _qwen2_moe),
    "qwen3": Family("qwen3", _qwen),
    "qwen3moe": Family("qwen3_moe", _qwen3_moe),
    "smollm3": Family("smollm3", _smollm3, interleaved=True),
}
