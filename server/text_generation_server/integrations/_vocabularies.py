"""Vocabularies for hosts' tokenizers. Each is built once, as that is slow and it holds the grammars."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from text_generation_proto.formats.tools import marker_ids
from text_generation_server.grammar import Vocabulary
from text_generation_server.grammar.internal import TokenIndex, token_index

_OF_TOKENIZERS: WeakKeyDictionary[Any, dict[tuple[Any, ...], Vocabulary]] = WeakKeyDictionary()
_CONFIGURED_EOS: WeakKeyDictionary[Any, int | list[int] | None] = WeakKeyDictionary()
_WITH_MARKERS: WeakKeyDictionary[Vocabulary, Vocabulary] = WeakKeyDictionary()
_NARROWED: WeakKeyDictionary[Vocabulary, dict[int, Vocabulary]] = WeakKeyDictionary()


def vocabulary_of(tokenizer: Any, eos_token_ids: int | Iterable[int] | None = None) -> Vocabulary:
    """For a transformers tokenizer. Its size is the tokenizer's own, whatever the width of the logits."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"expected a transformers fast tokenizer, got {type(tokenizer).__name__}")
    if eos_token_ids is None:
        eos = _stop_ids(tokenizer)
    else:
        eos = tuple(eos_token_ids) if isinstance(eos_token_ids, Iterable) else (eos_token_ids,)
    known, key = _OF_TOKENIZERS.setdefault(tokenizer, {}), (len(tokenizer), eos)  # tokens can be added
    if key not in known:
        known[key] = Vocabulary.from_tokenizer(tokenizer, eos_token_ids=eos)
    return known[key]


@cache
def byte_vocabulary(model: Vocabulary | None = None) -> Vocabulary:
    """Each byte is its own token, and 256 is EOS. A grammar's references to tokens mean those of `model`."""
    vocabulary = Vocabulary([bytes([byte]) for byte in range(256)], eos_token_ids=256, size=257)
    token_index(vocabulary).stands_in_for = token_index(model) if model else TokenIndex([], (), (), None)
    return vocabulary


def with_markers(vocabulary: Vocabulary) -> Vocabulary:
    """The same tokens, but the special ones that tool formats are written with are text."""
    special = vocabulary.special_token_ids.difference(vocabulary.eos_token_ids)
    markers = marker_ids(vocabulary.token_bytes, special)
    if not markers:
        return vocabulary
    if vocabulary not in _WITH_MARKERS:
        _WITH_MARKERS[vocabulary] = Vocabulary(
            vocabulary.token_bytes,
            eos_token_ids=vocabulary.eos_token_ids,
            special_token_ids=special - markers,
        )
    return _WITH_MARKERS[vocabulary]


def narrowed(vocabulary: Vocabulary, width: int) -> Vocabulary:
    """Without the text that lies past the model's logits, so that no ending is planned with it."""
    if all(token in vocabulary.special_token_ids for token in range(width, vocabulary.size)):
        return vocabulary
    known = _NARROWED.setdefault(vocabulary, {})
    if width not in known:
        known[width] = Vocabulary(
            vocabulary.token_bytes,
            eos_token_ids=[token for token in vocabulary.eos_token_ids if token < width],
            special_token_ids=vocabulary.special_token_ids,
            size=width,
        )
    return known[width]


def _stop_ids(tokenizer: Any) -> tuple[int, ...]:
    """Those at which `generate` stops. A chat model's generation config often has other ones than EOS."""
    from transformers import GenerationConfig

    if tokenizer not in _CONFIGURED_EOS:
        # The model has none, or isn't on disk. That is not remembered, as it may be downloaded next.
        with suppress(AttributeError, OSError, ValueError):
            config = GenerationConfig.from_pretrained(tokenizer.name_or_path, local_files_only=True)
            _CONFIGURED_EOS[tokenizer] = config.eos_token_id
    named = _CONFIGURED_EOS.get(tokenizer)
    if named is None or named == []:
        named = getattr(tokenizer, "eos_token_id", None)
    if named is None:
        raise ValueError("this tokenizer names no EOS token: pass eos_token_ids")
    return tuple(named) if isinstance(named, list) else (named,)
