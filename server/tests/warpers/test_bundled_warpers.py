"""The bundled warpers against their definitions, written the slow and obvious way."""

import gc
import random
from itertools import product
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoTokenizer

from text_generation_server.grammar import Vocabulary
from text_generation_server.warpers.banned_phrases import BannedPhrases
from text_generation_server.warpers.dry import Dry
from text_generation_server.warpers.registry import Registry
from text_generation_server.warpers.spelling import SPELLINGS, Spelling


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    vocabulary = Vocabulary.from_tokenizer(tokenizer, size=len(tokenizer) + 9)
    SPELLINGS[tokenizer] = Spelling(vocabulary.token_bytes, vocabulary.special_token_ids)
    return tokenizer


def test_tokens_are_found_by_what_they_hold_and_begin_with():
    rng = random.Random(0)

    def text(most):
        return bytes(rng.choices(b"\0 a", [1, 12, 2], k=rng.randint(1, most)))

    pieces = [b"", b"\xff", *(text(20) for _ in range(200))]
    spelling = Spelling(pieces, [])
    for _ in range(200):
        texts = [text(14) for _ in range(rng.randint(0, 3))]
        assert spelling.containing(texts).tolist() == [any(t in piece for t in texts) for piece in pieces]
        assert spelling.starting_with(texts).tolist() == [piece.startswith(tuple(texts)) for piece in pieces]


def test_set_up_is_shared_within_a_cache_scope_while_it_is_in_use(tokenizer, monkeypatch):
    registry, spelling = Registry(tokenizer), SPELLINGS[tokenizer]
    monkeypatch.setattr(spelling, "containing", search := Mock(wraps=spelling.containing))
    calls = [("banned_phrases", '{"phrases": ["cat"]}'), ("dry", "{}")]
    kept = [registry.build(calls, b"ours") for _ in range(3)]
    assert search.call_count == 2
    kept.append(registry.build(calls, b"theirs"))
    assert search.call_count == 4
    kept.clear()
    gc.collect()
    registry.build(calls, b"ours")
    assert search.call_count == 6


def test_exactly_the_tokens_that_would_complete_a_phrase_are_banned(tokenizer):
    pieces = list(map(SPELLINGS[tokenizer].of, range(len(tokenizer))))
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


@pytest.mark.parametrize("seed", range(10))
def test_phrases_that_overlap_are_all_banned(seed):
    rng = random.Random(seed)
    pieces = [bytes(piece) for length in (1, 2, 3) for piece in product(b"ab", repeat=length)]
    SPELLINGS[tokenizer := Mock()] = Spelling(pieces, [])
    phrases = ["".join(rng.choices("ab", k=rng.randint(3, 12))) for _ in range(8)]
    warper, ids, output = BannedPhrases(tokenizer, phrases), [0], b""
    for _ in range(60):
        banned = warper(torch.tensor([ids]), torch.zeros(1, len(pieces))).isinf()[0].tolist()
        assert banned == [
            any(p.encode() in output[1 - len(p) :] + piece for p in phrases) for piece in pieces
        ]
        ids.append(rng.randrange(len(pieces)))
        output += pieces[ids[-1]]


@pytest.mark.parametrize("seed", range(30))
def test_dry_penalises_each_token_by_its_longest_repeat(seed):
    rng = random.Random(seed)
    SPELLINGS[tokenizer := Mock()] = Spelling([b" a", b" b", b"):"], [])
    text = rng.choices(range(3), rng.choice([[10, 6, 1], [60, 1, 0]]), k=rng.randint(1, 80))
    allowed, window = rng.randint(1, 3), rng.choice([None, None, 1, 12])
    warper = Dry(tokenizer, multiplier=0.5, base=2.0, allowed_length=allowed, window=window)

    for length in range(max(len(text) - 20, 1), len(text) + 1):
        recent, expected = text[:length][-(window or 0) :], [0.0] * 3
        for at, token in enumerate(recent):
            for n in range(allowed, min(at, 50) + 1):
                if recent[at - n : at] != recent[-n:] or 2 in recent[at - n : at + 1]:
                    break
                expected[token] = min(expected[token], -0.5 * 2.0 ** (n - allowed))
        assert warper(torch.tensor([text[:length]]), torch.zeros(1, 3)).tolist() == [expected]
