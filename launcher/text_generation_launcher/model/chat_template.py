"""Reads the file that --tokenizer-config-path names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from text_generation_proto.launch import StartupError

_NOT_UTF8 = "it is not UTF-8 text; save it again as UTF-8"


@dataclass(frozen=True)
class ChatTemplates:
    by_name: dict[str, str] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict)  # such as bos_token


def read_chat_templates(path: str) -> ChatTemplates:
    """From a tokenizer_config.json, or from a bare template if the name ends in .jinja."""
    try:
        file = Path(path).expanduser()
        config = _read_jinja(file) if path.lower().endswith(".jinja") else _read_json(file)
        return ChatTemplates(_templates(config.get("chat_template")), _tokens(config))
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot use --tokenizer-config-path {path!r}: {reason}") from error


def _read_jinja(file: Path) -> dict[str, object]:
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError(_NOT_UTF8) from None
    if "\0" in text:  # UTF-16 without a BOM may pass for UTF-8, and would end up in every prompt
        raise ValueError(f"it holds zero bytes, so {_NOT_UTF8}")
    return {"chat_template": text}


def _read_json(file: Path) -> dict[str, object]:
    try:
        config = json.loads(file.read_bytes())
    except UnicodeError:
        raise ValueError(_NOT_UTF8) from None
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
