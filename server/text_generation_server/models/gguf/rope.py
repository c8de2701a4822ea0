"""A GGUF file's settings of RoPE, as transformers' `rope_parameters`."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from text_generation_server.models.gguf.hyperparameters import Hyperparameters

logger = logging.getLogger(__name__)

_DIVISORS = "rope_freqs.weight"
_LONG_ROPE_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}
ROPE_TENSORS = frozenset((_DIVISORS, *_LONG_ROPE_FACTORS.values()))

_YARN_KEYS = {"beta_fast": float, "beta_slow": float, "truncate": bool}
_KEYS = {"dimension_count", "freq_base", "scale_linear"}
_KEYS |= {f"scaling.{key}" for key in ("type", "factor", "original_context_length", "finetuned")}
_KEYS |= {f"scaling.yarn_{key}" for key in ("attn_factor", *_YARN_KEYS)}
_UNTURNED = 1e20  # a divisor that leaves nothing of a frequency

Rope = dict[str, Any]


def usual(stated: Hyperparameters, head_dim: int, keys: Collection[str] = (), partial: bool = False) -> Rope:
    """`keys` are those that the family may have beside the usual ones. If `partial`, it may turn a part."""
    if unused := stated.file.tensors.keys() & _LONG_ROPE_FACTORS.values():
        raise stated.file.unplaced(min(unused))
    rope = _scaled(stated, head_dim, keys, partial)
    if not (divisors := _divisors(stated, rope, head_dim)):
        return rope
    # Of Llama 3's scaling the file keeps only a divisor for each frequency, which is what LongRoPE takes.
    return rope | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "original_max_position_embeddings": stated.need("context_length", int),
    }


def by_window(stated: Hyperparameters, head_dim: int) -> Rope:
    """Layers with a window have a base of their own, and no scaling."""
    return _with_windows(stated, usual(stated, head_dim, ["freq_base_swa"]), 1e4)


def olmo(stated: Hyperparameters, head_dim: int) -> Rope:
    rope = usual(stated, head_dim, ["freq_base_swa"])
    is_third = stated.get("attention.sliding_window", int)
    return _with_windows(stated, rope, rope["rope_theta"]) if is_third else rope


def gemma4(stated: Hyperparameters, head_dim: int) -> Rope:
    """Layers without a window keep only their highest frequencies."""
    rope = _scaled(stated, head_dim, ["freq_base_swa", "dimension_count_swa"], partial=False)
    divisors = np.array(_divisors(stated, rope, head_dim))
    turned = int((divisors < _UNTURNED).sum())
    if not turned or (divisors[:turned] != 1).any():
        raise stated.file.refusal(f"its {_DIVISORS} is not that of Gemma 4")
    if (width := stated.size("attention.key_length_swa")) != stated.size("rope.dimension_count_swa", width):
        raise stated.refusal("rope.dimension_count_swa", f"differs from the width of a head, {width}")
    rope |= {"rope_type": "proportional", "partial_rotary_factor": _share(2 * turned, head_dim)}
    return _with_windows(stated, rope, 1e4)


def phi3(stated: Hyperparameters, head_dim: int) -> Rope:
    file, rope = stated.file, _scaled(stated, head_dim, ["scaling.attn_factor"], partial=True)
    if _DIVISORS in file.tensors:
        raise file.unplaced(_DIVISORS)
    if not file.tensors.keys() & _LONG_ROPE_FACTORS.values():
        return rope
    shape = (stated.size("rope.dimension_count", head_dim) // 2,)
    return rope | {
        **{key: file.tensor(name, shape).vector().tolist() for key, name in _LONG_ROPE_FACTORS.items()},
        "rope_type": "longrope",
        "attention_factor": stated.get("rope.scaling.attn_factor", float) or 1.0,
        "original_max_position_embeddings": original_length(stated),
    }


def original_length(stated: Hyperparameters) -> int:
    return stated.get("rope.scaling.original_context_length", int) or stated.need("context_length", int)


def _scaled(stated: Hyperparameters, head_dim: int, keys: Collection[str], partial: bool) -> Rope:
    for key in stated.keys("rope."):
        if key.removeprefix("rope.") not in (*_KEYS, *keys):
            raise stated.refusal(key, "is not supported")
    rope: Rope = {"rope_type": "default", "rope_theta": stated.get("rope.freq_base", float) or 1e4}
    turned = stated.size(key := "rope.dimension_count", head_dim)
    if partial:
        if turned > head_dim or turned % 2:
            raise stated.refusal(key, f"is {turned}, and a head is {head_dim} wide")
        rope["partial_rotary_factor"] = _share(turned, head_dim)
    elif turned != head_dim:
        raise stated.refusal(key, f"differs from the width of a head, {head_dim}")

    kind = stated.get("rope.scaling.type", str) or "linear"
    factor = stated.get("rope.scaling.factor", float) or stated.get("rope.scale_linear", float) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise stated.file.refusal(f"its scaling of RoPE, {kind!r}, is not supported")
    if kind == "none" or factor == 1:
        return rope
    return rope | {"rope_type": kind, "factor": factor} | (_yarn(stated) if kind == "yarn" else {})


def _yarn(stated: Hyperparameters) -> Rope:
    yarn: Rope = {"original_max_position_embeddings": original_length(stated)}
    for key, kind in _YARN_KEYS.items():
        if (value := stated.get(f"rope.scaling.yarn_{key}", kind)) is not None:
            yarn[key] = value
    if multiplier := stated.get("rope.scaling.yarn_log_multiplier", float):
        yarn |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    # The converter writes two settings of different meanings under this key.
    if stated.keys(key := "rope.scaling.yarn_attn_factor"):
        logger.warning("As in llama.cpp, the file's %s.%s is not used", stated.architecture, key)
    return yarn


def _divisors(stated: Hyperparameters, rope: Rope, head_dim: int) -> list[float]:
    if not (stored := stated.file.tensors.get(_DIVISORS)):
        return []
    if rope["rope_type"] != "default" or stored.shape != (head_dim // 2,):
        raise stated.file.refusal(f"its {_DIVISORS} does not fit its other settings of RoPE")
    return list(stored.vector().tolist())


def _with_windows(stated: Hyperparameters, full: Rope, usual_base: float) -> Rope:
    near = {"rope_type": "default", "rope_theta": stated.get("rope.freq_base_swa", float) or usual_base}
    return {"full_attention": full, "sliding_attention": near}


def _share(part: int, whole: int) -> float:
    """transformers multiplies it by the whole again, and rounds down."""
    share = part / whole
    return share if int(share * whole) == part else float(np.nextafter(share, 1))
