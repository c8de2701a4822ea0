"""A GGUF file's hyperparameters, as the config.json that it was converted from would have them."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES

from text_generation_server.models.gguf.file import GgufFile

logger = logging.getLogger(__name__)

ROPE_FACTORS = "rope_freqs.weight"
_LONG_ROPE_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROPE_TENSORS = frozenset((ROPE_FACTORS, *_LONG_ROPE_FACTORS.values()))

_Settings = dict[str, Any]


class Family(NamedTuple):
    model_type: str
    # Its own settings, from the file, the prefix of its keys, and the settings that all families have.
    settings: Callable[[GgufFile, str, _Settings], _Settings]
    # llama.cpp interleaves the halves of each head of queries and keys, where its RoPE pairs neighbours.
    interleaved: bool = False
    norm_shift: float = 0  # that the converter adds to the weights of norms
    rope_keys: tuple[str, ...] = ()  # that it may have beside the usual ones


_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_truncate": "truncate"}
_ROPE_KEYS = {"dimension_count", "freq_base", "scale_linear"} | {
    f"scaling.{key}"
    for key in ("type", "factor", "original_context_length", "finetuned", "yarn_attn_factor", *_YARN_KEYS)
}
_SOME_WINDOWS = "a sliding window in only some layers is read from GGUF only for Gemma"
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_settings(file: GgufFile) -> _Settings:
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
    for key in ("attention.value_length", *(() if family == "phi3" else ("rope.dimension_count",))):
        if size(key, head_dim) != head_dim:
            raise file.refusal(f"its {family}.{key} differs from the width of a head, {head_dim}")
    experts, kv_heads = file.get(f"{family}.expert_count", int), size("attention.head_count_kv", heads)
    inner = size("expert_feed_forward_length" if family == "qwen3moe" else "feed_forward_length")
    # A wild size would exhaust the memory as the model is laid out, before its tensors are checked.
    rows: dict[str, tuple[int, ...]] = {"attn_q": (heads * head_dim,), "attn_k": (kv_heads * head_dim,)}
    rows |= {"ffn_up_exps": (experts, inner)} if experts else {"ffn_up": (inner,)}
    if family == "phi3":
        rows = {"attn_qkv": ((heads + 2 * kv_heads) * head_dim,), "ffn_up": (2 * inner,)}
    for name, shape in rows.items():
        file.tensor(f"blk.0.{name}.weight", (*shape, hidden))
    usual = {
        "model_type": FAMILIES[family].model_type,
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
    }
    return usual | FAMILIES[family].settings(file, family, usual)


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
    if (family := file.need("general.architecture", str)) == "clip":
        raise file.refusal("it is a vision tower (mmproj); choose the language model's file")
    if family not in FAMILIES:
        raise file.refusal(
            f"its architecture is {family!r}, and GGUF files are read for {', '.join(FAMILIES)}; "
            "choose the model's safetensors"
        )
    if file.get(f"{family}.expert_count", int) and family not in ("llama", "qwen3moe"):
        raise file.refusal(f"a {family} mixture of experts is not read from GGUF; choose its safetensors")
    if file.get(f"{family}.attention.causal", bool) is False:
        raise file.refusal("its attention is not causal")
    return family


def _llama(file: GgufFile, family: str, usual: _Settings) -> _Settings:
    """Mistral and Mixtral are converted as this too."""
    if file.get(key := f"{family}.attention.temperature_scale", float):
        raise file.refusal(f"its {key} is not supported")
    window = _window(file, family)
    if file.get(f"{family}.expert_count", int):
        return {"model_type": "mixtral", "sliding_window": window, **_experts(file, family)}
    return {"model_type": "mistral", "sliding_window": window} if window else {}


def _qwen(file: GgufFile, family: str, usual: _Settings) -> _Settings:
    window = _window(file, family)
    return {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 0} if window else {}


def _qwen3_moe(file: GgufFile, family: str, usual: _Settings) -> _Settings:
    own = {"moe_intermediate_size": usual["intermediate_size"], "norm_topk_prob": True}
    return _qwen(file, family, usual) | _experts(file, family) | own


def _without_window(file: GgufFile, family: str, usual: _Settings) -> _Settings:
    if _window(file, family):
        raise file.refusal(_SOME_WINDOWS)
    return {}


def _granite(file: GgufFile, family: str, usual: _Settings) -> _Settings:
    if file.get(key := f"{family}.rope.scaling.finetuned", bool) is False:
        raise file.refusal(f"its {key} turns RoPE off, which is not supported")
    return _without_window(file, family, usual) | {
        "attention_multiplier": file.get(f"{family}.attention.scale", float) or usual["head_dim"] ** -0.5,
        "embedding_multiplier": file.get(f"{family}.embedding_scale", float) or 1.0,
        "residual_multiplier": file.get(f"{family}.residual_scale", float) or 1.0,
        "logits_scaling": file.need(f"{family}.logit_scale", float),
    }


def _gemma(file: GgufFile, family: str, usual: _Settings) -> _Settings:
    layers, is_second = usual["num_hidden_layers"], family == "gemma2"
    window = file.get(f"{family}.attention.sliding_window", int)
    period = file.get(f"{family}.attention.sliding_window_pattern", int) or (2 if is_second else 6)
    # The file does not say how queries are scaled. As llama.cpp does, we know the 27B by its depth.
    is_27b = layers == (46 if is_second else 62)
    own = {
        "query_pre_attn_scalar": usual["hidden_size"] // usual["num_attention_heads"]
        if is_27b
        else usual["head_dim"],
        "sliding_window": window or usual["max_position_embeddings"],
        "layer_types": [
            "sliding_attention" if window and (i + 1) % period else "full_attention" for i in range(layers)
        ],
        "attn_logit_softcapping": file.get(f"{family}.attn_logit_softcapping", float) or None,
        "final_logit_softcapping": file.get(f"{family}.final_logit_softcapping", float) or None,
    }
    if is_second:
        return own
    near = {"rope_type": "default", "rope_theta": file.get(f"{family}.rope.freq_base_swa", float) or 1e4}
    return own | {"rope_parameters": {"full_attention": usual["rope_parameters"], "sliding_attention": near}}


def _phi3(file: GgufFile, family: str, usual: _Settings) -> _Settings:
    head_dim, rope = usual["head_dim"], usual["rope_parameters"]
    rotated = file.get(key := f"{family}.rope.dimension_count", int) or head_dim
    if rotated > head_dim or rotated % 2:
        raise file.refusal(f"its {key} is {rotated}, and a head is {head_dim} wide")
    original = (
        file.get(f"{family}.rope.scaling.original_context_length", int) or usual["max_position_embeddings"]
    )
    rope = rope | {"partial_rotary_factor": rotated / head_dim}
    if file.tensors.keys() & _LONG_ROPE_FACTORS.values():
        rope |= {
            key: file.tensor(name, (rotated // 2,)).vector().tolist()
            for key, name in _LONG_ROPE_FACTORS.items()
        }
        rope |= {
            "rope_type": "longrope",
            "attention_factor": file.get(f"{family}.rope.scaling.attn_factor", float) or 1.0,
            "original_max_position_embeddings": original,
        }
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": _window(file, family),
    }


# By the value of general.architecture.
FAMILIES = {
    "gemma2": Family("gemma2", _gemma, norm_shift=1),
    "gemma3": Family("gemma3_text", _gemma, norm_shift=1, rope_keys=("freq_base_swa",)),
    "granite": Family("granite", _granite, interleaved=True),
    "llama": Family("llama", _llama, interleaved=True),
    "mistral3": Family("llama", _llama, interleaved=True),
    "olmo2": Family("olmo2", _without_window),
    "phi3": Family("phi3", _phi3, rope_keys=("scaling.attn_factor",)),
    "qwen2": Family("qwen2", _qwen),
    "qwen3": Family("qwen3", _qwen),
    "qwen3moe": Family("qwen3_moe", _qwen3_moe),
    "smollm3": Family("smollm3", _without_window, interleaved=True),
}


def _window(file: GgufFile, family: str) -> int | None:
    """That all layers have."""
    window = file.get(f"{family}.attention.sliding_window", int) or None
    if window and f"{family}.attention.sliding_window_pattern" in file.metadata:
        raise file.refusal(_SOME_WINDOWS)
    return window


def _experts(file: GgufFile, family: str) -> _Settings:
    count, used = (file.need(f"{family}.{key}", int) for key in ("expert_count", "expert_used_count"))
    if not 0 < used <= count:
        raise file.refusal(f"each token is to use {used} of its {count} experts")
    return {"num_local_experts": count, "num_experts_per_tok": used}


def _rope(file: GgufFile, family: str, positions: int, head_dim: int) -> dict[str, Any]:
    prefix = f"{family}.rope."
    for key in file.metadata:
        if key.startswith(prefix) and key.removeprefix(prefix) not in (
            *_ROPE_KEYS,
            *FAMILIES[family].rope_keys,
        ):
            raise file.refusal(f"its {key} is not supported")
    rope = {"rope_type": "default", "rope_theta": file.get(f"{prefix}freq_base", float) or 1e4}
    kind = file.get(f"{prefix}scaling.type", str) or "linear"
    factor = file.get(f"{prefix}scaling.factor", float) or file.get(f"{prefix}scale_linear", float) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise file.refusal(f"its scaling of RoPE, {kind!r}, is not supported")
    scaled = kind != "none" and factor != 1
    if family != "phi3" and (unused := file.tensors.keys() & _LONG_ROPE_FACTORS.values()):
        raise file.refusal(f"it has the tensor {min(unused)}, for which a {family} model has no place")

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
