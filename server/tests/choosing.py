"""A chooser over a made-up vocabulary: EOS, then the numbers from 1."""

import functools

from decoding import make_runtime

from text_generation_server.grammar import Vocabulary
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 0
GAMMA, DELTA = 0.3, 1.5


@functools.cache
def vocabulary_of(size):
    return Vocabulary([b"</s>", *(str(i).encode() for i in range(1, size))], eos_token_ids=[EOS])


def chooser_for(isa, size):
    return HeterogeneousNextTokenChooser(make_runtime(isa), vocabulary_of(size), GAMMA, DELTA)
