"""Finds the LoRA adapters that the flags name, and the base of one that --model-id names."""

import hashlib
import json
import os
import re
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from text_generation_launcher.model.download import ModelSource
from text_generation_proto.flags import ModelFlags
from text_generation_proto.launch import StartupError

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # the first of them that there is counts
_BASE = "base_model_name_or_path"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates")
_OVERRIDES = (*_TOKENIZER, *_TEMPLATES, "generation_config.json")  # an adapter's beat those of its base


@dataclass(frozen=True)
class Adapters:
    base: ModelSource
    folders: dict[str, str]  # by name
    own: Path | None = None  # the one that --model-id names, which has that name among `folders`

    @property
    def are_on_disk(self) -> bool:
        return all(any(Path(folder, name).is_file() for name in _WEIGHTS) for folder in self.folders.values())

    def digests(self) -> dict[str, str]:
        """For launchers on different hosts to compare."""
        return {name: _digest(Path(folder)) for name, folder in self.folders.items()}

    def model_folder(self, base: str, private: str) -> str:
        """What the shards load as the model: links to the base's files, and to those that `own` replaces.

        The adapter itself is left out, or transformers would load it too.
        """
        if self.own is None:
            return base
        theirs = {name: self.own / name for name in _OVERRIDES if (self.own / name).exists()}
        dropped = {_CONFIG, *_WEIGHTS}
        if theirs.keys() & _VOCABULARIES:
            dropped.update(_TOKENIZER)
        if theirs.keys() & _TEMPLATES or _read(self.own / "tokenizer_config.json").get("chat_template"):
            dropped.update(_TEMPLATES)
        links = {path.name: path for path in Path(base).iterdir() if path.name not in dropped} | theirs
        folder = Path(private) / "model"
        folder.mkdir(exist_ok=True)
        for name, target in links.items():
            (folder / name).unlink(missing_ok=True)
            (folder / name).symlink_to(target)
        return str(folder)


def find_adapters(flags: ModelFlags, with_weights: bool = True) -> Adapters:
    """Downloads those that aren't on disk, or only their configs, and nothing of the base."""
    model = ModelSource(flags.model_id, flags.revision, flags.huggingface_hub_cache, flags.trust_remote_code)
    folders = {name: str(_fetch(_source(text, model), with_weights)) for name, text in flags.lora_adapters}
    if not _holds_adapter(model):
        return Adapters(model, folders)
    own = _fetch(model, with_weights, *_OVERRIDES, "additional_chat_templates/*.jinja")
    base = model if any(map(_is_base_weights, model.files())) else _base_of(model, own)
    return Adapters(base, folders | {flags.model_id: str(own)}, own)


def _source(text: str, model: ModelSource) -> ModelSource:
    if _is_folder(text):
        return replace(model, model_id=text, revision=None, flag="--lora-adapters")
    name, _, revision = text.partition("@")
    if _is_folder(name):
        raise StartupError(f"--lora-adapters: the folder {name!r} has no revisions; drop @{revision}")
    if os.path.isfile(os.path.expanduser(text)):
        raise StartupError(f"--lora-adapters: {text!r} is a file; name a folder with PEFT's {_CONFIG} in it")
    if not _may_be_on_hub(name):
        raise StartupError(f"--lora-adapters: {text!r} is neither a folder nor a Hub id like owner/name@main")
    return replace(model, model_id=name, revision=revision or None, flag="--lora-adapters")


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # pathlib would raise for ~nobody, or a name too long


def _may_be_on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def _holds_adapter(model: ModelSource) -> bool:
    if model.is_gguf:
        return False
    folder = model.fetch_only([_CONFIG])
    return any((folder / name).exists() for name in (_CONFIG, *_WEIGHTS))


def _fetch(source: ModelSource, with_weights: bool, *others: str) -> Path:
    for weights in _WEIGHTS:
        folder = source.fetch_only([_CONFIG, *others, *[weights] * with_weights])
        if not (folder / _CONFIG).is_file():
            raise StartupError(f"{source.flag}: {source.name!r} has no {_CONFIG}; name an adapter of PEFT's")
        if (folder / weights).is_file() or not (with_weights or source.is_folder):
            return folder
    raise StartupError(f"{source.flag}: the adapter {source.name!r} has no {_WEIGHTS[0]}")


def _is_base_weights(name: str) -> bool:
    is_weights = fnmatch(name, "*.safetensors") or fnmatch(name, "pytorch_model*.bin")
    return is_weights and "/" not in name and name not in _WEIGHTS


def _base_of(adapter: ModelSource, folder: Path) -> ModelSource:
    config = _read(folder / _CONFIG)
    name, revision = config.get(_BASE), config.get("revision")
    instead = f"use --model-id BASE --lora-adapters NAME={adapter.name}, or correct its {_CONFIG}"
    if not (name and isinstance(name, str) and isinstance(revision, str | None)):
        raise StartupError(f"the adapter {adapter.name!r} names no base model in `{_BASE}`; {instead}")
    base = replace(adapter, model_id=name, revision=revision or None, flag=f"the adapter's `{_BASE}`")
    about = f"the base model of the adapter {adapter.name!r} is {name!r}"
    if not (_is_folder(name) or _may_be_on_hub(name)):
        raise StartupError(f"{about}, and this machine has no such folder; {instead}")
    try:
        if not _holds_adapter(base):
            return base
    except StartupError as error:
        raise StartupError(f"{error}; {instead}") from error
    raise StartupError(f"{about}, which holds an adapter too; {instead}")


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def _digest(folder: Path) -> str:
    weights = next(folder / name for name in _WEIGHTS if (folder / name).is_file())
    with weights.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256((folder / _CONFIG).read_bytes()))
    return digest.hexdigest()[:16]
