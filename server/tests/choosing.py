"""A chooser over a made-up vocabulary: EOS, then the numbers from 1."""

import functools

from decoding import make_runtime

from text_generation_server.grammar import Vocabulary
from text_generation_server.sampling.ops import NativeOps
from text_generation_server.sampling.torch_ops import TorchOps
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 0
GAMMA, DELTA = 0.3, 1.5


@functools.cache
def vocabulary_of(size):
    return Vocabulary([b"</s>", *(str(i).encode() for i in range(1, size))], eos_token_ids=[EOS])


def ops_for(isa):
    return TorchOps() if isa == "torch" else NativeOps(make_runtime(isa))


def chooser_for(isa, size):
    return HeterogeneousNextTokenChooser(ops_for(isa), vocabulary_of(size), GAMMA, DELTA)
