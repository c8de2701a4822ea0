"""The settings that a model's authors want it sampled with."""

import json
import logging
from pathlib import Path
from typing import Any

from text_generation_server.models.gguf.config import sampling_settings
from text_generation_server.models.gguf.file import is_gguf, open_gguf

logger = logging.getLogger(__name__)

# What a request may give for each.
_RANGES = {
    "temperature": (0, 1e30),
    "top_k": (-1, 2**32 - 1),
    "top_p": (1e-30, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-30, 1e30),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Older models keep these settings in config.json."""
    if is_gguf(folder):
        return sampling_settings(open_gguf(folder))
    if (own := folder / "generation_config.json").exists():
        return dict(json.loads(own.read_bytes()))
    config = dict(json.loads((folder / "config.json").read_bytes()))
    if config.get("eos_token_id") is None:
        config["eos_token_id"] = (config.get("text_config") or {}).get("eos_token_id")
    return config


def sampling_defaults(folder: Path) -> dict[str, float]:
    """Only those that the file states: transformers' own `top_k` of 50 is not the model's."""
    config, defaults = read_generation_config(folder), {}
    for name, (least, most) in _RANGES.items():
        if type(value := config.get(name)) in (int, float) and least <= config[name] <= most:
            defaults[name] = config[name]
        elif value is not None:
            logger.warning("The model's default `%s` of %r is not valid, and is not used", name, value)
    if defaults:
        logger.info("The model's defaults for sampled requests are %s", json.dumps(defaults))
    return defaults


def suppressed_tokens(folder: Path, width: int) -> list[int]:
    """Gemma 4 12B would otherwise write the tokens that end an image or a sound into its text."""
    stated = read_generation_config(folder).get("suppress_tokens") or []
    if not (isinstance(stated, list) and all(type(token) is int for token in stated)):
        logger.warning("The model's `suppress_tokens` is not a list of token ids, and is not used")
        return []
    if tokens := sorted({token for token in stated if 0 <= token < width}):
        logger.info("The model's `suppress_tokens` keeps %d token(s) out of answers", len(tokens))
    return tokens
