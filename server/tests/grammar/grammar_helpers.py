"""Vocabularies to test with, and ways to drive a matcher."""

import random
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np

from text_generation_server.grammar import Grammar, Matcher, Vocabulary, compile_grammar
from text_generation_server.grammar._ir.derivatives import Derivatives

EOS = 256
# Token t is byte t, so any text can be tried. The longer tokens cross the borders of lexemes.
BYTES = Vocabulary(
    [
        *(bytes([byte]) for byte in range(256)),
        *(b"<eos>", b"<end>", b"<tool>"),
        *(b"ab", b"ba", b"aab", b"bc", b"a b", b"12", b'{"', b'":', b'",', b'"}', b", ", b"))", b"a"),
    ],
    eos_token_ids=[EOS, EOS + 1],
    special_token_ids=[EOS + 2],
    size=300,
)


@cache
def smollm2_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@cache
def smollm2() -> Vocabulary:
    return Vocabulary.from_tokenizer(smollm2_tokenizer(), eos_token_ids=[2, 0], size=49152 + 70)


def build(kind: str, value: object, vocabulary: Vocabulary = BYTES, **options: object) -> Grammar:
    return compile_grammar({"type": kind, "value": value, **options}, vocabulary)


def accepts(grammar: Grammar, text: str) -> bool:
    """For a grammar compiled with BYTES."""
    return grammar.matcher().accept_tokens([*text.encode(), EOS])


def allowed(matcher: Matcher, vocabulary: Vocabulary = BYTES) -> list[int]:
    row = np.full((vocabulary.size + 31) // 32, -1, dtype=np.int32)
    matcher.fill_bitmask(row)
    return np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little")).tolist()


def texts(alphabet: str, longest: int) -> Iterator[str]:
    for length in range(longest + 1):
        yield from map("".join, product(alphabet, repeat=length))


def walks(grammar: Grammar, vocabulary: Vocabulary = BYTES, count: int = 20, steps: int = 150) -> list[str]:
    """The texts of the seeded random walks through the masks that finish. A dead end fails the test."""
    rng = random.Random(0)
    closing = {
        token for token, data in enumerate(vocabulary.token_bytes[:400]) if data in b'" } ] ) \n'.split(b" ")
    }
    finished = []
    for _ in range(count):
        matcher, text = grammar.matcher(), b""
        for step in range(steps):
            options = allowed(matcher, vocabulary)
            assert options, f"dead end after {text!r}"
            if rng.random() < 0.1 + step / 60:
                ends = [token for token in options[:400] if token in vocabulary.eos_token_ids]
                options = ends or [token for token in options[:400] if token in closing] or options
            token = rng.choice(options)
            assert matcher.accept_tokens([token]), f"the mask allowed {token} after {text!r}"
            if matcher.is_terminated():
                finished.append(text.decode())
                break
            text += vocabulary.token_bytes[token]
    assert finished, "no walk finished"
    return finished


def matched(expr, candidates):
    """Those that an expression matches. They must be as `texts` lists them."""
    derivatives = Derivatives({})
    states = {"": derivatives.terminal(expr)}
    for text in candidates[1:]:
        states[text] = derivatives.step(states[text[:-1]], text[-1])
    return {text for text, state in states.items() if state.nullable}
