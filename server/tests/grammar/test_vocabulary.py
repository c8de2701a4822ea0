import random
import re

import pytest
from grammar_helpers import allowed, build, smollm2, smollm2_tokenizer, walks
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from text_generation_server.grammar import GrammarError, Vocabulary

PIECES = ["▁", "a", "b", "c", "é", "▁a", "ab", "▁ab"]


def sentencepiece(byte_fallback: bool) -> Tokenizer:
    if byte_fallback:
        names = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
        merges = [("▁", "a"), ("▁a", "b"), ("a", "b")]
        ids = {name: index for index, name in enumerate(names)}
        tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
    else:
        tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in ["<unk>", "</s>", *PIECES]], unk_id=0))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def joined(vocabulary: Vocabulary, ids: list[int]) -> str:
    return b"".join(vocabulary.token_bytes[token] for token in ids).decode(errors="replace")


def test_byte_level_tokens_join_to_what_the_tokenizer_decodes():
    backend = smollm2_tokenizer().backend_tokenizer
    ids = list(range(49152))
    random.Random(0).shuffle(ids)
    assert joined(smollm2(), ids) == backend.decode(ids, skip_special_tokens=False)
    text = "naïve 🦔 鱻\t\n  end"
    assert joined(smollm2(), backend.encode(text).ids) == text


def test_attributes():
    vocabulary = smollm2()
    assert vocabulary.size == len(vocabulary.token_bytes) == 49222
    assert vocabulary.eos_token_ids == (2, 0)
    assert vocabulary.special_token_ids == frozenset(range(17))
    assert vocabulary.token_bytes[2] == b"<|im_end|>"
    assert set(vocabulary.token_bytes[49152:]) == {b""}


def test_eos_and_size_default_to_the_tokenizer():
    vocabulary = Vocabulary.from_tokenizer(smollm2_tokenizer())
    assert (vocabulary.eos_token_ids, vocabulary.size) == ((2,), 49152)


@pytest.mark.parametrize("byte_fallback", [True, False])
def test_sentencepiece_tokens_are_what_they_add_in_the_middle(byte_fallback):
    tokenizer = sentencepiece(byte_fallback)
    vocabulary = Vocabulary.from_tokenizer(tokenizer, eos_token_ids=1)
    c = tokenizer.token_to_id("c")
    for token in range(vocabulary.size):
        assert joined(vocabulary, [c, token, c]) == tokenizer.decode([c, token, c], skip_special_tokens=False)
    assert vocabulary.special_token_ids == {0, 1}


@pytest.mark.parametrize("byte_fallback", [True, False])
@pytest.mark.parametrize("pattern", ["( ab|c){1,3}é", "[a-cé ]{2,9}<think>"])
def test_sentencepiece_outputs_match(byte_fallback, pattern):
    if not byte_fallback:
        pattern = pattern.removesuffix("<think>")
    vocabulary = Vocabulary.from_tokenizer(sentencepiece(byte_fallback), eos_token_ids=1)
    for text in walks(build("regex", pattern, vocabulary), vocabulary):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize("byte_fallback", [True, False])
def test_forced_text_gains_no_leading_space(byte_fallback):
    tokenizer = sentencepiece(byte_fallback)
    vocabulary = Vocabulary.from_tokenizer(tokenizer, eos_token_ids=1)
    forced = build("regex", "abc ab", vocabulary).matcher().forced_tokens()
    assert [tokenizer.id_to_token(token) for token in forced] == ["ab", "c", "▁ab"]


def test_added_tokens_of_a_byte_level_tokenizer_are_their_text():
    tokenizer = Tokenizer(models.BPE({"a": 0, "Ġ": 1, "é": 2}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["café", "  x"])
    tokenizer.add_special_tokens(["<é>"])
    vocabulary = Vocabulary.from_tokenizer(tokenizer, eos_token_ids=5)
    assert list(vocabulary.token_bytes) == [b"a", b" ", b"\xe9", "café".encode(), b"  x", "<é>".encode()]


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        decoders.WordPiece(),
        decoders.BPEDecoder(),
        decoders.Replace(Regex("a+"), "b"),
        decoders.Strip(" ", 1, 0),
    ],
)
def test_a_decoder_that_is_not_bytes_is_refused(decoder):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    if decoder:
        tokenizer.decoder = decoder
    with pytest.raises(ValueError, match="can't be read as bytes"):
        Vocabulary.from_tokenizer(tokenizer, eos_token_ids=0)


@pytest.mark.parametrize("eos", [[], [2], -1])
def test_eos_must_be_a_token(eos):
    with pytest.raises(ValueError, match="eos_token_ids"):
        Vocabulary([b"a", b"b"], eos_token_ids=eos)


def test_tokens_past_the_logits_are_dropped():
    vocabulary = Vocabulary([b"", b"a", b"aa"], eos_token_ids=0, size=2)
    assert allowed(build("regex", "a+", vocabulary).matcher(), vocabulary) == [1]


@pytest.mark.parametrize("pattern", [r"<\|im_(end|start)\|>", r"(?s).+"])
def test_special_tokens_and_padding_are_never_text(pattern):
    vocabulary = smollm2()
    matcher = build("regex", pattern, vocabulary).matcher()
    assert all(17 <= token < 49152 for token in allowed(matcher, vocabulary))
    assert not any(matcher.accept_tokens([token]) for token in (0, 1, 2, 49152))


def test_forced_text_that_looks_like_a_special_token_is_spelt_out():
    vocabulary = smollm2()
    forced = build("regex", r"<\|im_end\|>", vocabulary).matcher().forced_tokens()
    assert joined(vocabulary, forced) == "<|im_end|>"
    assert vocabulary.special_token_ids.isdisjoint(forced)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", "a[xy]"),
        ("regex", "a(?![b-w])[b-x]"),
        ("choice", ["ax", "bx"]),
        ("choice", ["a", "b", "x"]),
        ("choice", ["a", "ab", "abxa"]),
        ("ebnf", 'root ::= "a" root "b" | "x"'),
    ],
)
def test_a_grammar_that_needs_a_missing_character_is_refused(kind, value):
    vocabulary = Vocabulary([b"", b"a", b"b"], eos_token_ids=0)
    with pytest.raises(GrammarError, match=r"'x' \(U\+0078\).*no token"):
        build(kind, value, vocabulary)


def all_texts(grammar, vocabulary: Vocabulary, steps: int) -> set[str]:
    """Every text of so many tokens. A dead end on the way fails the test."""
    found, pending = set(), [(grammar.matcher(), [])]
    for matcher, ids in pending:
        options = allowed(matcher, vocabulary)
        assert options, joined(vocabulary, ids)
        for token in options:
            if token in vocabulary.eos_token_ids:
                found.add(joined(vocabulary, ids))
            elif len(ids) < steps:
                twin = matcher.copy()
                assert twin.accept_tokens([token])
                pending.append((twin, [*ids, token]))
    return found


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("regex", "aü|b[ü-ÿ]|c[é-ü]", {"cé"}),
        ("regex", "(?!ab)[ac][bx]", {"cb"}),
        ("regex", "a<think>|b<thin", {"a<think>"}),
        ("regex", "añ|bé|c", {"bé", "c"}),
        ("choice", ["a<think>", "bé", "c"], {"a<think>", "bé", "c"}),
        ("ebnf", 'root ::= "a" root "b" | "c" | "b" x\nx ::= "c" x "a" | "ñ"', {"c", "acb"}),
    ],
)
def test_without_byte_fallback_no_text_runs_into_a_missing_character(kind, value, expected):
    vocabulary = Vocabulary.from_tokenizer(sentencepiece(byte_fallback=False), eos_token_ids=1)
    assert all_texts(build(kind, value, vocabulary), vocabulary, 3) == expected


def test_a_character_is_never_begun_that_can_not_be_finished():
    vocabulary = Vocabulary([b"", b"\xc3", b"\xa9", b"\xe4", b"\xb8", b"a"], eos_token_ids=0)
    assert all_texts(build("regex", "[aéñ一丁]", vocabulary), vocabulary, 3) == {"a", "é"}


def test_the_few_bytes_that_a_real_vocabulary_lacks():
    assert set(walks(build("regex", r"a\x04|b\U00040000|c🦔", smollm2()), smollm2())) == {"c🦔"}
    with pytest.raises(GrammarError, match="U\\+0004"):
        build("choice", ["a\x04"], smollm2())


def test_byte_fallback_spells_all_of_unicode_across_tokens():
    tokenizer = sentencepiece(byte_fallback=True)
    vocabulary = Vocabulary.from_tokenizer(tokenizer, eos_token_ids=1)
    text = " é\0鱻🦔\U0010ffff"
    matcher = build("choice", [text], vocabulary).matcher()
    assert matcher.accept_tokens(tokenizer.encode(text[1:]).ids) and allowed(matcher, vocabulary) == [1]


@pytest.mark.parametrize(("kind", "value"), [("regex", "a"), ("ebnf", 'root ::= "a" | "(" root ")"')])
def test_every_eos_ends_a_text(kind, value):
    vocabulary = Vocabulary([b"", b"a", b"(", b")", b"a"], eos_token_ids=[4, 0], size=70)
    for eos in (0, 4):
        matcher = build(kind, value, vocabulary).matcher()
        assert not matcher.accept_tokens([eos]) and matcher.accept_tokens([1])
        assert allowed(matcher, vocabulary) == [0, 4]
        assert matcher.accept_tokens([eos]) and matcher.is_terminated()
