"""Loads a model's tokenizer, and finds its end-of-sequence tokens and chat templates."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.errors import TemplateError
from text_generation_proto.formats.chat_format import read_chat_format
from text_generation_proto.formats.template import TemplateSet
from text_generation_proto.formats.tools import marker_ids
from text_generation_proto.launch import Settings, StartupError
from text_generation_server.grammar import Vocabulary
from text_generation_server.grammar.internal import read_tokens
from text_generation_server.models.generation_config import read_generation_config
from text_generation_server.models.gguf.file import is_gguf, open_gguf
from text_generation_server.models.gguf.tokenizer import read_tokenizer


def load_tokenizer(
    folder: Path,
    width: int,
    trust_remote_code: bool,
    takes_images: bool = False,
    given: Settings | None = None,
) -> tuple[Any, Vocabulary, pb.Tokenizer]:
    """The transformers tokenizer, its tokens as bytes for logits `width` wide, and what the router needs.

    `given` may have chat templates to use in place of the model's.
    """
    try:
        if is_gguf(folder):
            tokenizer, eos = read_tokenizer(open_gguf(folder))
        else:
            tokenizer, eos = _read_folder(folder, trust_remote_code)
        backend = tokenizer.backend_tokenizer
        token_bytes, special = read_tokens(backend)
        special = {token for token in special.union(tokenizer.all_special_ids, eos) if token < width}
        templates = _chat_templates(folder, tokenizer, takes_images)
        named = {
            name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
        }
        endings = [token_bytes[token].decode(errors="replace") for token in eos if token < len(token_bytes)]
        if given and given.chat_templates:
            texts = _marker_texts(given.chat_templates, named | given.template_tokens, endings)
        else:
            texts = _marker_texts(templates, named, endings)
        markers = marker_ids(token_bytes, special.difference(eos), texts)
        vocabulary = Vocabulary(
            token_bytes,
            eos_token_ids=eos,
            special_token_ids=special - markers,
            size=width,
            encode=lambda text: backend.encode(text, add_special_tokens=False).ids,
        )
        described = pb.Tokenizer(
            json=backend.to_str(),
            token_bytes=vocabulary.token_bytes,
            special_ids=special,
            eos_ids=eos,
            marker_ids=markers,
            chat_templates=templates,
            template_tokens=named,
        )
    except StartupError:
        raise
    except Exception as error:  # the Rust tokenizer raises a bare Exception for a damaged file
        raise StartupError(f"cannot load the model's tokenizer: {error}") from error
    return tokenizer, vocabulary, described


def _marker_texts(templates: dict[str, str], tokens: dict[str, str], eos: list[str]) -> list[str]:
    try:
        return read_chat_format(TemplateSet(templates, tokens), eos).texts()
    except TemplateError:  # the router reports it
        return []


def _read_folder(folder: Path, trust_remote_code: bool) -> tuple[Any, list[int]]:
    tekken = (folder / "tekken.json").exists()
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        only = ", only Mistral's tekken.json" if tekken else ""
        raise FileNotFoundError(
            f"{folder} has no tokenizer.json{only}; choose a copy of the model that has one, or a GGUF file"
        )
    # Some of Mistral's tokenizer.json split text otherwise than the tekken.json that they were made from.
    options = {"fix_mistral_regex": True, "mistral_format": False} if tekken else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **options)
    return tokenizer, _eos_ids(folder, tokenizer)


def _chat_templates(folder: Path, tokenizer: Any, takes_images: bool) -> dict[str, str]:
    # Beside the template of its processor, a vision-language model may still have that of its language half.
    found = None if takes_images else tokenizer.chat_template
    for name in ("chat_template.json", "processor_config.json"):  # which TGI reads too
        if not found and (folder / name).exists():
            found = json.loads((folder / name).read_bytes()).get("chat_template")
    found = found or tokenizer.chat_template
    return {"default": found} if isinstance(found, str) else dict(found or {})


def _eos_ids(folder: Path, tokenizer: Any) -> list[int]:
    """Chat models often name one end token in their generation config and another in their tokenizer."""
    named = read_generation_config(folder).get("eos_token_id")
    ids = [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(ids) if token is not None]
