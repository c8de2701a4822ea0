"""The language half of a model that also sees or hears, as a model of its own.

Nothing in a config says whether a wrapper only hands text on to that half, so those that do are listed.
"""

from typing import Any

from transformers import AutoConfig

# From the names of a checkpoint's tensors to those that its language half has as a model of its own.
LANGUAGE_NAMES = {
    r"^model\.(?:text_model|language_model)\.(?:model\.)?": "model.",
    r"^language_model\.(?=lm_head\.)": "",
    r"^language_model\.(?:model\.)?": "model.",
}

# How language models adjust their logits, and the values with which they don't.
_PLAIN_HEAD = {
    "final_logit_softcapping": None,
    "lm_head_multiplier": 1.0,
    "logit_scale": 1.0,
    "logits_scaling": 1.0,
}
_WITH_PLAIN_HEADS = """
    cohere2_vision deepseek_vl deepseek_vl_hybrid exaone4_5 gemma3 glmasr got_ocr2 idefics2 idefics3
    internvl janus lfm2_vl lfm3_vl lighton_ocr llava llava_next_video llava_onevision minicpmv4_6
    minicpmv4_7 mistral3 qwen2_5_vl qwen2_audio qwen2_vl qwen3_5 qwen3_5_moe qwen3_asr qwen3_vl qwen3_vl_moe
    qwen4 qwen4_moe smolvlm video_llama_3 video_llava vipllava voxtral
"""
# Each with the adjustments that it makes too.
WRAPPERS: dict[str, tuple[str, ...]] = dict.fromkeys(_WITH_PLAIN_HEADS.split(), ()) | {
    "aya_vision": ("logit_scale",),
    "gemma4": ("final_logit_softcapping",),
    "gemma4_unified": ("final_logit_softcapping",),
    "granite_speech": ("logits_scaling",),
    "granite_speech_plus": ("logits_scaling",),
    "llama4": tuple(_PLAIN_HEAD),
    "llava_next": ("logits_scaling",),
}
# These add only M-RoPE, which is RoPE where a token has one position on all axes, as in text.
_WITHOUT_M_ROPE: dict[str, dict[str, Any]] = {
    "qwen2_5_vl_text": {"model_type": "qwen2"},
    "qwen2_vl_text": {"model_type": "qwen2"},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_vl_text": {"model_type": "qwen3"},
}


def language_config(whole: Any) -> Any:
    """That of a causal model which gives this wrapper's logits for text."""
    text = whole.text_config
    if changes := _WITHOUT_M_ROPE.get(text.model_type):
        rope = {key: value for key, value in text.rope_parameters.items() if "mrope" not in f"{key} {value}"}
        text = AutoConfig.for_model(**text.to_dict() | changes | {"rope_parameters": rope})
    for key, plain in _PLAIN_HEAD.items():
        if hasattr(text, key) and key not in WRAPPERS[whole.model_type]:
            setattr(text, key, plain)
    # Where a checkpoint has a head of its own all the same, that counts.
    text.tie_word_embeddings = any(getattr(part, "tie_word_embeddings", False) for part in (whole, text))
    return text
