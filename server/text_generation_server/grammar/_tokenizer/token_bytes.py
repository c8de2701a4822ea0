"""Reads a Hugging Face tokenizer's decoder as a function from one token to its bytes."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def read_tokens(tokenizer: Any) -> tuple[list[bytes], set[int]]:
    """The bytes of each id of a `tokenizers.Tokenizer` in the middle of a text, and its special ids."""
    spell = _speller(tokenizer.decoder)
    ids = tokenizer.get_vocab(with_added_tokens=True)
    tokens = [b""] * (max(ids.values(), default=-1) + 1)
    for piece, token in ids.items():
        tokens[token] = spell(piece)

    special = set()
    for token, added in tokenizer.get_added_tokens_decoder().items():
        tokens[token] = spell(tokenizer.id_to_token(token))
        if added.special:
            special.add(token)
        # A byte-level decoder takes the "é" of an added "café" for the lone byte 0xE9.
        garbled = not _is_utf8(tokens[token]) and tokenizer.model.token_to_id(added.content) is None
        if added.special or (garbled and not added.content.isascii()):
            tokens[token] = added.content.encode()
    if (unknown := _unknown_token(tokenizer.model)) is not None:
        special.add(unknown)
    return tokens, special


def _unknown_token(model: Any) -> int | None:
    token: int | None
    if type(model).__name__ == "Unigram":  # which has no attribute for it
        token = json.loads(model.__getstate__())["unk_id"]
    else:
        token = model.token_to_id(model.unk_token) if model.unk_token else None
    return token


def _speller(decoder: Any) -> Callable[[str], bytes]:
    if decoder is None:
        raise _unreadable("it has no decoder")
    try:
        steps = list(_steps(json.loads(decoder.__getstate__())))
    except Exception as error:  # tokenizers raises a bare Exception for a decoder written in Python
        raise _unreadable("its decoder is custom code") from error

    replacements: list[tuple[str, str]] = []
    byte_level = byte_fallback = fused = False
    for step in steps:
        match step:
            case {"type": "ByteLevel"} if not (byte_level or byte_fallback or fused):
                byte_level = fused = True
            case {"type": "ByteFallback"} if not fused:
                byte_fallback = True
            case {"type": "Metaspace", "replacement": mark} if not byte_level:
                replacements.append((mark, " "))
            case {"type": "Replace", "pattern": {"String": old}} if not byte_level and (
                len(old) == 1 or not fused  # a longer pattern could span two fused tokens
            ):
                replacements.append((old, step["content"]))
            case {"type": "Fuse"}:
                fused = True
            case {"type": "Strip", "stop": 0} if fused:
                pass  # it trims the start of the whole text, never its middle
            case _:
                raise _unreadable(f"its decoder has a {step['type']} step")

    def spell(piece: str) -> bytes:
        if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        for old, new in replacements:
            piece = piece.replace(old, new)
        if byte_level and _BYTE_LEVEL_CHARS.issuperset(piece):
            return piece.translate(_FROM_BYTE_LEVEL).encode("latin-1")
        return piece.encode()

    return spell


def _steps(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        for inner in decoder["decoders"]:
            yield from _steps(inner)
    else:
        yield decoder


def _unreadable(reason: str) -> ValueError:
    return ValueError(
        f"this tokenizer's tokens can't be read as bytes: {reason}. "
        "Use a byte-level BPE or a SentencePiece tokenizer"
    )


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


# Byte-level BPE writes a visible Latin-1 byte as itself, and the others as U+0100 and up.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
_FROM_BYTE_LEVEL = {byte: byte for byte in _VISIBLE} | dict(
    enumerate(sorted(set(range(256)).difference(_VISIBLE)), start=0x100)
)
_BYTE_LEVEL_CHARS = frozenset(map(chr, _FROM_BYTE_LEVEL))
