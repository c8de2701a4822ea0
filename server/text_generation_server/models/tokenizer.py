"""Loads a model's tokenizer and finds its end-of-sequence tokens."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from text_generation_proto.launch import StartupError
from text_generation_server.grammar import Vocabulary


def load_tokenizer(folder: Path, width: int, trust_remote_code: bool) -> tuple[Any, Vocabulary]:
    """The transformers tokenizer, and its tokens as bytes for logits `width` wide."""
    try:
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise FileNotFoundError(f"{folder} has no tokenizer.json")
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        return tokenizer, Vocabulary.from_tokenizer(
            tokenizer, eos_token_ids=_eos_ids(folder, tokenizer), size=width
        )
    except Exception as error:  # the Rust tokenizer raises a bare Exception for a damaged file
        raise StartupError(f"cannot load the model's tokenizer: {error}") from error


def _eos_ids(folder: Path, tokenizer: Any) -> list[int]:
    """Chat models often name one end token in their generation config and another in their tokenizer."""
    config = folder / "generation_config.json"
    named = json.loads((config if config.exists() else folder / "config.json").read_bytes()).get(
        "eos_token_id"
    )
    ids = [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(ids) if token is not None]
