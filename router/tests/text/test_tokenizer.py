import asyncio
import random

import pytest
import tokenizers

from text_generation_proto import generate_pb2 as pb
from text_generation_router.text import tokenizer
from text_generation_router.text.tokenizer import Tokenizer


@pytest.mark.parametrize("truncate", [2, 3, 5, 9])
def test_truncation_keeps_bos_as_the_tokenizer_itself_does(truncate):
    words = ["<s>", "a", "b", "c", "d"]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    ours = Tokenizer(pb.Tokenizer(json=model.to_str(), token_bytes=map(str.encode, words)), workers=1)

    model.enable_truncation(truncate, direction="left")
    assert asyncio.run(ours.encode("a b c d", 100, truncate)) == model.encode("a b c d").ids


def test_no_token_survives_a_text_that_the_tokenizer_refuses():
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    ours = Tokenizer(pb.Tokenizer(json=model.to_str(), token_bytes=[b"a", b"b"]), workers=1)
    assert (ours.survives_encoding([1]), ours.survives_encoding([0, 1])) == ([True], [False, False])


def test_special_tokens_are_broken_up_wherever_the_slices_end(monkeypatch):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    ours = Tokenizer(pb.Tokenizer(json=model.to_str(), token_bytes=[b"<s>", b"<<a>"], special_ids=[0, 1]), 1)
    text = "".join(random.Random(0).choices(["<s>", "<<a>", "<", "s>", "a"], k=200))
    whole = ours.as_text(text)
    assert "<s>" not in whole and "<<a>" not in whole
    for size in (1, 2, 3, 7):
        monkeypatch.setattr(tokenizer, "_SLICE_CHARACTERS", size)
        assert ours.as_text(text) == whole
