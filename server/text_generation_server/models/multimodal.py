"""Which vision-language models take images here, and how each half of one is loaded alone.

In those that do, an image is only a run of input embeddings for an ordinary causal model. Nothing in a
config says whether that holds, so they are listed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging as transformers_logging

MODEL_TYPES = ("idefics3", "llava", "llava_next", "smolvlm")

_LLAVA_TOWERS = ("clip_vision_model", "siglip_vision_model")
# Others scale or cap their logits as a model of their own, and don't as a part of these.
_LANGUAGE_TYPES = ("gemma", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3")
_OBSTACLES = {
    ("gemma3", "paligemma"): "the tokens of an image attend to each other in both directions",
    ("qwen3_vl",): "an image has positions of its own, and is added to several layers",
    ("qwen2_vl", "qwen2_5_vl", "qwen3_5", "qwen4", "glm4v"): "an image has positions of its own",
    ("mllama", "idefics"): "images enter through cross-attention",
}


@contextmanager
def loading_half() -> Iterator[None]:
    """Keeps transformers from listing every tensor of the other half as unexpected."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def why_no_images(config: Any) -> str | None:
    """For the config of a whole model."""
    if not has_vision(config):
        return "this model reads only text"
    kind = config.model_type
    if kind not in MODEL_TYPES:
        known = (why for kinds, why in _OBSTACLES.items() if kind.removesuffix("_moe") in kinds)
        reason = next(known, "nothing shows that an image is only a run of embeddings")
        return f"in {kind} models {reason}; this server takes images for {', '.join(MODEL_TYPES)}"
    parts: list[tuple[str, str, Sequence[str]]] = [
        ("language model", config.text_config.model_type, _LANGUAGE_TYPES)
    ]
    if kind.startswith("llava"):  # which takes any tower
        parts.append(("vision tower", config.vision_config.model_type, _LLAVA_TOWERS))
    for part, found, served in parts:
        if found not in served:
            return f"this model's {part} is {found}; this server takes images with {', '.join(served)}"
    return None
