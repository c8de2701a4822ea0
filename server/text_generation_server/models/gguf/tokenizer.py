"""Rebuilds the tokenizer that a GGUF file was converted from.

transformers' own conversion takes a pre-tokenizer that it doesn't know for GPT-2's, and so cuts text wrongly.
"""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from text_generation_server.models.gguf.file import GgufFile


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_bos: bool = False  # unless the file says
    nfc: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35 = _WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+") + r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_CLITIC = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CLITIC}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CLITIC}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
# By the value of tokenizer.ggml.pre.
_SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "granite-docling"), _Splitting((_GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _Splitting((r"\p{N}", _GPT2))),
    "olmo": _Splitting((_GPT2,), nfc=True),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon-h1"), _Splitting((_LLAMA3,), True, adds_bos=True)
    ),
    "smaug-bpe": _Splitting((_LLAMA3,), whole_words=True),
    "dbrx": _Splitting((_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_QWEN2,), nfc=True)),
    "qwen35": _Splitting((_QWEN35,), nfc=True),
    "gpt-4o": _Splitting((_GPT4O,)),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_TEKKEN,), whole_words=True, adds_bos=True)),
}

_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# The converter keeps only one of a model's EOS ids, so llama.cpp knows the others by their text.
# Many files give them the wrong type.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"}
_ENDINGS |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
# The converter takes Gemma 4's markers for text, so that llama.cpp's parsers get to see them.
_MARKERS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
_ENDING_OR_TAG = "</s>"  # which is HTML in Gemma and Qwen
# Phi-3's other added tokens swallow the spaces after them, which the file does not say.
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_BOS = "{{ bos_token }}"
_PIECES = (TokenType.NORMAL, TokenType.BYTE)


def read_tokenizer(file: GgufFile) -> tuple[Any, list[int]]:
    """A transformers tokenizer with its chat templates, and the ids that end a sequence."""
    tokens, types = file.need("tokenizer.ggml.tokens", list), file.need("tokenizer.ggml.token_type", list)
    if not len(set(tokens)) == len(tokens) == len(types):
        raise file.refusal("its tokens repeat, or don't each have a type")
    while types[-1] == TokenType.UNUSED:  # these only pad the vocabulary to the width of the logits
        del tokens[-1], types[-1]
    special = _ENDINGS | _MARKERS
    types = [TokenType.CONTROL if text in special else kind for text, kind in zip(tokens, types, strict=True)]

    def named(name: str) -> int | None:
        token = file.get(key := f"tokenizer.ggml.{name}_token_id", int)
        if token is not None and not 0 <= token < len(tokens):
            raise file.refusal(f"its {key} is {token}, and it has {len(tokens)} tokens")
        return token

    last_piece = max(token for token, kind in enumerate(types) if kind in _PIECES)
    vocabulary = {text: token for token, text in enumerate(tokens[: last_piece + 1])}
    strips = False
    match file.need("tokenizer.ggml.model", str):
        case "gpt2":
            backend, adds_bos = _byte_level(file, vocabulary)
        case "llama":
            backend, adds_bos = _sentencepiece(file, vocabulary, types), True
            strips = file.get("general.architecture", str) == "phi3"
        case "gemma4":
            backend, adds_bos = _with_spaces_marked(file, vocabulary, types, _merges(file)), True
        case other:
            raise file.refusal(f"its kind of tokenizer, {other!r}, is not supported")
    backend.add_tokens(
        [
            AddedToken(
                text,
                normalized=False,
                special=kind != TokenType.USER_DEFINED,
                rstrip=strips and text not in _KEEP_SPACES,
            )
            for text, kind in zip(tokens, types, strict=True)
            if kind not in _PIECES
        ]
    )

    def added(name: str, default: bool) -> list[int]:
        wanted, token = file.get(f"tokenizer.ggml.add_{name}_token", bool), named(name)
        return [token] if token is not None and (default if wanted is None else wanted) else []

    bos, eos = added("bos", adds_bos), added("eos", False)
    backend.post_processor = processors.TemplateProcessing(
        single=["bos"] * len(bos) + ["$A"] + ["eos"] * len(eos),
        special_tokens=[
            {"id": name, "ids": ids, "tokens": [tokens[token] for token in ids]}
            for name, ids in (("bos", bos), ("eos", eos))
        ],
    )
    texts = {key: tokens[token] for key, name in _NAMED_TOKENS.items() if (token := named(name)) is not None}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **texts)
    tokenizer.chat_template = _chat_templates(file, texts["bos_token"] if bos else None) or None

    ends = [named(name) for name in ("eos", "eot", "eom")]
    endings = _ENDINGS | {_ENDING_OR_TAG}
    if "<|return|>" in tokens:  # in gpt-oss this ends a message, of which a turn has several
        endings.remove("<|end|>")
    ends += [i for i, text in enumerate(tokens) if text in endings and types[i] == TokenType.CONTROL]
    return tokenizer, [token for token in dict.fromkeys(ends) if token is not None]


def _merges(file: GgufFile) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in file.need("tokenizer.ggml.merges", list)]


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    if (name := file.need("tokenizer.ggml.pre", str)) not in _SPLITTINGS:
        raise file.refusal(
            f"its pre-tokenizer is {name!r}, and only {', '.join(_SPLITTINGS)} are known; "
            "choose the model's safetensors"
        )
    splitting = _SPLITTINGS[name]
    backend = Tokenizer(BPE(vocabulary, _merges(file), ignore_merges=splitting.whole_words))
    if splitting.nfc:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int], types: list[int]) -> Tokenizer:
    stated = file.need("tokenizer.ggml.scores", list)
    pieces = {text: token for text, token in vocabulary.items() if types[token] == TokenType.NORMAL}
    scores = {text: stated[token] for text, token in pieces.items()}
    # A file that was converted without a tokenizer.model has one score for all. The ids then give the order.
    merges = generate_merges(pieces, scores if len(set(scores.values())) > 1 else None)
    return _with_spaces_marked(file, vocabulary, types, merges)


def _with_spaces_marked(
    file: GgufFile, vocabulary: dict[str, int], types: list[int], merges: list[Any]
) -> Tokenizer:
    unknown = next((text for text, token in vocabulary.items() if types[token] == TokenType.UNKNOWN), None)
    backend = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", "▁")]
    decoding: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", bool) is not False:
        encoding.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer, backend.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return backend


def _chat_templates(file: GgufFile, bos: str | None) -> dict[str, str]:
    """llama.cpp adds `bos` to a chat's prompt too, so tools such as Unsloth take it out of the template."""

    def with_bos(template: str) -> str:
        return template if not bos or bos in template or "bos_token" in template else _BOS + template

    key = "tokenizer.chat_template"
    keys = {"default": key} | {name: f"{key}.{name}" for name in file.get(f"{key}s", list) or ()}
    return {name: with_bos(template) for name, key in keys.items() if (template := file.get(key, str))}
