"""The tokenizer in a GGUF file, against the one that it was written from."""

import io
import itertools
from pathlib import Path

import pytest
import sentencepiece
from tiny_gguf import smollm_tokenizer, write_gguf
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoTokenizer

from text_generation_proto.launch import StartupError
from text_generation_server.models.tokenizer import load_tokenizer

PROSE = (Path(__file__).parents[3] / "LICENSE").read_text()
TEXTS = ["In 1987,  12345 ships   paid $3.50 each.\n\n  7 didn't.", " Ünïcode 漢字 🙂\tI'LL", "  a  ", PROSE]
BYTES = sorted(ByteLevel.alphabet())
TINY = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "qwen2",
    "tokenizer.ggml.tokens": [*BYTES, "ab", "xyz", "<s>", "<|im_end|>", "<|eot_id|>", "<café>", "[PAD262]"],
    "tokenizer.ggml.token_type": [1] * 258 + [3, 3, 3, 4, 5],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.bos_token_id": 258,
    "tokenizer.ggml.eos_token_id": 259,
}


@pytest.fixture
def read(tmp_path):
    numbers = itertools.count()

    def read(metadata, **changes):
        metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        path = write_gguf(tmp_path / f"{next(numbers)}.gguf", "llama", metadata, {})
        return load_tokenizer(path, len(metadata["tokenizer.ggml.tokens"]), False)

    return read


def test_smollm_has_its_original_tokens(read, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    expected = load_tokenizer(tmp_path, 49200, False)[2]
    original = Tokenizer.from_pretrained(name)  # transformers drops the step that cuts out digits
    tokenizer, _, described = read(smollm_tokenizer(tmp_path, 49200))
    for text in [*TEXTS, "<|im_start|>user\n12<|im_end|>"]:
        assert tokenizer.encode(text) == original.encode(text).ids
    for field in ("token_bytes", "special_ids", "chat_templates"):
        assert getattr(described, field) == getattr(expected, field)


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("scored", [True, False])
def test_sentencepiece_has_its_original_tokens(read, prefix, scored):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    original, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(800)
    tokenizer, vocabulary, described = read(
        {},
        model="llama",
        tokens=[original.id_to_piece(i) for i in ids],
        scores=[original.get_score(i) if scored else -1000.0 for i in ids],
        token_type=[2, 3, 3] + [6 if original.is_byte(i) else 1 for i in ids[3:]],
        bos_token_id=1,
        eos_token_id=2,
        add_space_prefix=None if prefix else False,
    )
    for text in TEXTS:
        assert tokenizer.encode(text) == (tokens := original.encode(text, add_bos=True))
        assert b"".join(vocabulary.token_bytes[i] for i in tokens[1:]).decode() == " " * prefix + text
    assert (sorted(described.special_ids), described.eos_ids) == ([0, 1, 2], [2])


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("gpt-2", "I|'|M| getURL|(|12345|)|  | 7"),
        ("smollm", "I|'|M| getURL|(|1|2|3|4|5|)|   |7"),
        ("llama-bpe", "I|'M| getURL|(|123|45|)|  | |7"),
        ("qwen2", "I|'M| getURL|(|1|2|3|4|5|)|  | |7"),
        ("qwen2", "नमस|्त|े| |7"),
        ("qwen35", "नमस्ते| |7"),
        ("gpt-4o", "I'M| get|URL|(|123|45|)|  | |7"),
        ("tekken", "I|'M| get|URL|(|1|2|3|4|5|)|  | |7"),
    ],
)
def test_text_is_cut_as_the_file_says(read, name, pieces):
    backend = read(TINY, pre=name)[0].backend_tokenizer
    cut = backend.pre_tokenizer.pre_tokenize_str(pieces.replace("|", ""))
    assert "|".join(backend.decoder.decode([piece]) for piece, _ in cut) == pieces


def test_llama3_adds_bos_unless_told_not_to_and_takes_whole_words(read):
    def encode(text, **changes):
        return read(TINY, **changes)[0].encode(text)

    assert encode("xyz") == [BYTES.index(letter) for letter in "xyz"]
    assert encode("xyz", pre="llama-bpe") == [258, 257]
    assert encode("ab", pre="llama-bpe", add_bos_token=False) == [256]
    assert encode("ab", add_bos_token=True, add_eos_token=True) == [258, 256, 259]


@pytest.mark.parametrize(("family", "spaces"), [("phi3", []), ("gemma3", [4])])
def test_only_phi3s_special_tokens_swallow_spaces(read, family, spaces):
    tokenizer, _, described = read(
        {"general.architecture": family},
        model="llama",
        tokens=["<unk>", "<s>", "<end_of_turn>", "a", "▁"],
        scores=[0.0] * 5,
        token_type=[2, 3, 3, 1, 1],
        add_space_prefix=False,
    )
    assert tokenizer.encode("<s> <end_of_turn> a") == [1, 4, 2, *spaces, 3]
    assert described.eos_ids == [2]


def test_special_tokens_endings_and_templates(read):
    key = "tokenizer.chat_template"
    tokenizer, vocabulary, described = read(
        TINY | {key: "A", f"{key}s": ["tool_use"], f"{key}.tool_use": "B"}
    )
    assert tokenizer.encode("ab<café><|im_end|>") == [256, 261, 259]
    assert list(vocabulary.token_bytes[261:]) == ["<café>".encode(), b""]
    assert (sorted(described.special_ids), described.eos_ids) == ([258, 259, 260], [259, 260])
    assert described.chat_templates == {"default": "A", "tool_use": "B"}
    assert described.template_tokens == {"bos_token": "<s>", "eos_token": "<|im_end|>"}


@pytest.mark.parametrize(
    ("start", "adds_bos", "expected"),
    [("", True, [258]), ("{{ bos_token }}", True, [258]), ("<s>", True, [258]), ("", False, [])],
)
def test_a_chat_starts_with_one_bos_if_the_file_adds_it(read, start, adds_bos, expected):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    tokenizer = read(TINY | template, add_bos_token=adds_bos)[0]
    assert tokenizer.apply_chat_template([{"role": "user", "content": "ab"}]).input_ids == [*expected, 256]


@pytest.mark.parametrize("kind", [1, 4])
def test_an_ending_of_the_wrong_type_still_ends_but_an_html_tag_does_not(read, kind):
    tokenizer, _, described = read(
        {},
        model="llama",
        tokens=["<unk>", "<eos>", "<end_of_turn>", "</s>", "a"],
        scores=[0.0] * 5,
        token_type=[2, 3, kind, kind, 1],
        add_space_prefix=False,
    )
    assert tokenizer.encode("a<end_of_turn>") == [4, 2]
    assert described.eos_ids == [1, 2]


def test_gemma4_merges_as_the_file_says_and_keeps_its_markers_special(read):
    tokenizer, _, described = read(
        {},
        model="gemma4",
        tokens=[
            "<eos>",
            "<bos>",
            "<|tool_call>",
            "<|tool_response>",
            "<turn|>",
            "▁",
            "a",
            "aa",
            "▁a",
            "<0x62>",
        ],
        token_type=[3, 3, 4, 4, 3, 1, 1, 1, 1, 6],
        merges=["▁ a", "a a"],
        bos_token_id=1,
        add_space_prefix=False,
    )
    assert tokenizer.encode("aa aab<|tool_call>") == [1, 7, 8, 6, 9, 2]
    assert (sorted(described.special_ids), described.eos_ids) == ([0, 1, 2, 3, 4], [0, 3, 4])


def test_the_end_of_a_message_does_not_end_a_turn_of_gpt_oss(read):
    tokens = [*BYTES, "ab", "<|end|>", "<|return|>", "<|call|>"]
    assert read(TINY, tokens=tokens, token_type=[1] * 257 + [3] * 3, eos_token_id=258)[2].eos_ids == [
        258,
        259,
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "falcon"}, "pre-tokenizer is 'falcon'"),
        ({"pre": None}, "no tokenizer.ggml.pre"),
        ({"model": "rwkv"}, "'rwkv'"),
        ({"eos_token_id": 999}, "eos_token_id is 999"),
        ({"token_type": [1]}, "don't each have a type"),
        ({"merges": ["a q"]}, "cannot load the model's tokenizer"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(read, changes, cause):
    with pytest.raises(StartupError, match=cause):
        read(TINY, **changes)
