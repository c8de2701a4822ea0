"""The bundled warpers against their definitions, written the slow and obvious way."""

import random

import pytest
import torch
from transformers import AutoTokenizer

from text_generation_server.grammar import Vocabulary
from text_generation_server.warpers.banned_phrases import BannedPhrases
from text_generation_server.warpers.dry import Dry


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_exactly_the_tokens_that_would_complete_a_phrase_are_banned(tokenizer):
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    pieces = [b"" if t in vocabulary.special_token_ids else p for t, p in enumerate(vocabulary.token_bytes)]
    phrases = ["the cat", "aab", "é🦔", "im_end"]
    warper, rng = BannedPhrases(tokenizer, phrases), random.Random(0)
    encoded = [phrase.encode() for phrase in phrases]
    ids, output = tokenizer.encode("The prompt may say the cat, or the"), b""

    wish = " cat, the car aaa é🦕 th".encode()
    while True:
        scores = warper(torch.tensor([ids]), torch.zeros(1, len(pieces) + 9))
        tail = output[-8:]
        expected = {t for phrase in encoded for t, piece in enumerate(pieces) if phrase in tail + piece}
        assert set(scores[0].isinf().nonzero()[:, 0].tolist()) == expected
        if not wish:
            break
        token = rng.choice([t for t, piece in enumerate(pieces) if wish.startswith(piece) and piece] + [1])
        ids.append(token)
        output, wish = output + pieces[token], wish[len(pieces[token]) :]


@pytest.mark.parametrize("seed", range(30))
def test_dry_penalises_each_token_by_its_longest_repeat(tokenizer, seed):
    rng = random.Random(seed)
    a, b, breaker = (tokenizer.encode(text)[0] for text in (" a", " b", "):"))
    ids = rng.choices([a, b, breaker], [10, 6, 1], k=rng.randint(1, 60))
    allowed, window = rng.randint(1, 3), rng.choice([None, 12])

    recent, expected = ids[-(window or 0) :], torch.zeros(1, len(tokenizer))
    for at, token in enumerate(recent):
        for n in range(allowed, at + 1):
            if recent[at - n : at] == recent[-n:] and breaker not in recent[at - n : at + 1]:
                expected[0, token] = min(expected[0, token], -0.5 * 2.0 ** (n - allowed))
    warper = Dry(tokenizer, multiplier=0.5, base=2.0, allowed_length=allowed, window=window)
    torch.testing.assert_close(warper(torch.tensor([ids]), torch.zeros_like(expected)), expected)
