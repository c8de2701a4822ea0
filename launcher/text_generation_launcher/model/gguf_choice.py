"""Picks one of the GGUF files of a repository or a folder, by a tag such as Q4_K_M."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from text_generation_proto.gguf_parts import parts_of
from text_generation_proto.launch import StartupError

_QUANTIZATION = re.compile(r"(?<![a-z0-9])(?:[it]?q\d|b?fp?(?:16|32)|mxfp4)\w*", re.IGNORECASE)
# A vision tower, a quantizer's statistics, and what macOS leaves beside each file that it copies.
_NO_MODEL = re.compile(r"mmproj|imatrix\.gguf|(^|/)\._", re.IGNORECASE)


def gguf_models(files: Iterable[str]) -> list[str]:
    """A split file counts once, as its first part."""
    named = (name for name in files if name.lower().endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted({parts_of(name)[0] for name in named})


def choose(flag: str, source: str, tag: str, models: list[str]) -> str:
    if not models:
        raise StartupError(f"{source!r} has no GGUF file; drop :{tag}")
    match _tagged(tag, models):
        case [model]:
            return model
        case []:
            raise StartupError(f"{source!r} has no GGUF file for {tag!r}; {advice(flag, source, models)}")
        case several:
            how = advice(flag, source, models, several)
            raise StartupError(f"{source!r} has several files for {tag!r}; {how}")


def advice(flag: str, source: str, models: list[str], offered: list[str] | None = None) -> str:
    tags = [tag_of(model, models) for model in offered or models]
    return f"use {flag} {source}:TAG, where TAG is one of {', '.join(tags)}"


def _tagged(tag: str, models: list[str]) -> list[str]:
    if (named := parts_of(tag)[0]) in models:
        return [named]
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)  # Q6_K is not Q6_K_L
    return [model for model in models if word.search(PurePosixPath(model).name)]


def tag_of(model: str, models: list[str]) -> str:
    """Its quantization if that tells it from the others, or else its name."""
    return next((tag for tag in _QUANTIZATION.findall(model)[::-1] if _tagged(tag, models) == [model]), model)
