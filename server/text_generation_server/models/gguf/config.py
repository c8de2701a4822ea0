"""A GGUF file's hyperparameters, as the config.json that it was converted from would have them."""

import logging
import math
from collections import Counter
from typing import Any

from gguf import GGML_QUANT_SIZES

from text_generation_server.models.gguf.file import GgufFile

logger = logging.getLogger(__name__)

# GGUF's names, which are transformers' too. Mistral is converted as llama.
ARCHITECTURES = ("llama", "qwen2", "qwen3", "smollm3")
ROPE_FACTORS = "rope_freqs.weight"

_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_ROPE_KEYS = {"dimension_count", "freq_base", "scale_linear"} | {
    f"scaling.{key}"
    for key in ("type", "factor", "original_context_length", "finetuned", "yarn_attn_factor", *_YARN_KEYS)
}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_settings(file: GgufFile) -> dict[str, Any]:
    family = _architecture(file)

    def size(key: str, default: int | None = None) -> int:
        value = file.get(f"{family}.{key}", int)
        if value is None:
            value = default or file.need(f"{family}.{key}", int)
        if value <= 0:
            raise file.refusal(f"its {family}.{key} is {value}")
        return value

    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise file.refusal("it has no token_embd.weight")
    if (layers := size("block_count")) > len(file.tensors):
        raise file.refusal(f"it has {len(file.tensors)} tensors for its {layers} layers")
    heads, hidden, positions = size("attention.head_count"), size("embedding_length"), size("context_length")
    head_dim = size("attention.key_length", hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if size(key, head_dim) != head_dim:
            raise file.refusal(f"its {family}.{key} differs from the width of a head, {head_dim}")
    inner, kv_heads = size("feed_forward_length"), size("attention.head_count_kv", heads)
    # A wild size would exhaust the memory as the model is laid out, before its tensors are checked.
    for name, rows in {"attn_q": heads * head_dim, "attn_k": kv_heads * head_dim, "ffn_up": inner}.items():
        file.tensor(f"blk.0.{name}.weight", (rows, hidden))
    return {
        "model_type": family,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": positions,
        "rms_norm_eps": file.need(f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rope(file, family, positions, head_dim),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has them
        **_window(file, family),
    }


def sampling_settings(file: GgufFile) -> dict[str, Any]:
    """As in generation_config.json."""
    return {name: file.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}


def quantized_types(file: GgufFile) -> list[str]:
    """Of its tensors, the one with the most weights first. What the file calls itself may be untrue."""
    weights: Counter[str] = Counter()
    for tensor in file.tensors.values():
        if GGML_QUANT_SIZES[tensor.type][0] > 1:
            weights[tensor.type.name] += math.prod(tensor.shape)
    return [name for name, _ in weights.most_common()]


def _architecture(file: GgufFile) -> str:
    if file.get("general.type", str) == "adapter":
        raise file.refusal("it is a LoRA adapter; merge it with llama-export-lora")
    if (family := file.need("general.architecture", str)) not in ARCHITECTURES:
        raise file.refusal(
            f"its architecture is {family!r}, and GGUF files are read for {', '.join(ARCHITECTURES)}; "
            "choose the model's safetensors"
        )
    if file.get(f"{family}.expert_count", int):
        raise file.refusal("a mixture of experts is not read from GGUF; choose the model's safetensors")
    if file.get(f"{family}.attention.causal", bool) is False:
        raise file.refusal("its attention is not causal")
    return family


def _window(file: GgufFile, family: str) -> dict[str, Any]:
    if not (window := file.get(f"{family}.attention.sliding_window", int)):
        return {}
    if family == "smollm3" or f"{family}.attention.sliding_window_pattern" in file.metadata:
        raise file.refusal("a sliding window in only some layers is not read from GGUF")
    if family == "llama":
        return {"model_type": "mistral", "sliding_window": window}
    return {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0}


def _rope(file: GgufFile, family: str, positions: int, head_dim: int) -> dict[str, Any]:
    prefix = f"{family}.rope."
    for key in file.metadata:
        if key.startswith(prefix) and key.removeprefix(prefix) not in _ROPE_KEYS:
            raise file.refusal(f"its {key} is not supported")
    rope = {"rope_type": "default", "rope_theta": file.get(f"{prefix}freq_base", float) or 1e4}
    kind = file.get(f"{prefix}scaling.type", str) or "linear"
    factor = file.get(f"{prefix}scaling.factor", float) or file.get(f"{prefix}scale_linear", float) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise file.refusal(f"its scaling of RoPE, {kind!r}, is not supported")
    scaled = kind != "none" and factor != 1

    if stored := file.tensors.get(ROPE_FACTORS):
        if scaled or stored.shape != (head_dim // 2,):
            raise file.refusal(f"its {ROPE_FACTORS} does not fit its other settings of RoPE")
        # Of Llama 3's scaling the file keeps only a divisor for each frequency, which is what LongRoPE takes.
        divisors = stored.vector().tolist()
        return rope | {
            "rope_type": "longrope",
            "short_factor": divisors,
            "long_factor": divisors,
            "factor": 1.0,
            "original_max_position_embeddings": positions,
        }
    if not scaled:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = file.get(f"{prefix}scaling.original_context_length", int)
        rope["original_max_position_embeddings"] = original or positions
        for key, name in _YARN_KEYS.items():
            if (value := file.metadata.get(f"{prefix}scaling.{key}")) is not None:
                rope[name] = value
        # The converter writes two settings of different meanings under this key.
        if (key := f"{prefix}scaling.yarn_attn_factor") in file.metadata:
            logger.warning("As in llama.cpp, the file's %s is not used", key)
    return rope
