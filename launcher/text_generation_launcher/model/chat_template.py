"""Reads the file that --tokenizer-config-path names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from text_generation_proto.launch import StartupError


@dataclass(frozen=True)
class ChatTemplates:
    by_name: dict[str, str] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict)  # such as bos_token


def read_chat_templates(path: str) -> ChatTemplates:
    """From a tokenizer_config.json, or from a bare template if the name ends in .jinja."""
    try:
        text = _decode(Path(path).expanduser().read_bytes())
        config = {"chat_template": text} if path.lower().endswith(".jinja") else _json_object(text)
        return ChatTemplates(_templates(config.get("chat_template")), _tokens(config))
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot use --tokenizer-config-path {path!r}: {reason}") from error


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))  # by the BOM, or else by where the zero bytes are
    except UnicodeError:
        raise ValueError("it is not text in UTF-8 or UTF-16") from None
    return text.replace("\r\n", "\n")


def _json_object(text: str) -> dict[str, object]:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error}); a bare template's name must end in .jinja") from None
    if not isinstance(config, dict):
        raise ValueError("it does not hold a JSON object")
    return config


def _templates(value: object) -> dict[str, str]:
    entries = value if isinstance(value, list) else [{"name": "default", "template": value or ""}]
    templates = {}
    for entry in entries:
        match entry:
            case {"name": str(name), "template": str(template)}:
                if template.strip():
                    templates[name] = template
            case _:
                raise ValueError("its chat_template is neither a string nor a list of {name, template}")
    if not templates:
        raise ValueError("it has no chat template")
    return templates


def _tokens(config: Mapping[str, object]) -> dict[str, str]:
    tokens = {}
    for name, value in config.items():
        match value:
            case str(token) | {"content": str(token)} if name.endswith("_token"):
                tokens[name] = token
    return tokens
