"""A chooser over a made-up vocabulary: EOS, then the numbers from 1."""

import functools

from text_generation_proto.generate_pb2 import Sampling
from text_generation_server.grammar import Vocabulary
from text_generation_server.sampling.ops import NativeOps
from text_generation_server.sampling.state import SamplingState
from text_generation_server.sampling.torch_ops import TorchOps
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 0
GAMMA, DELTA = 0.3, 1.5


@functools.cache
def vocabulary_of(size):
    return Vocabulary([b"</s>", *(str(i).encode() for i in range(1, size))], eos_token_ids=[EOS])


def ops_for(isa):
    if isa == "torch":
        return TorchOps()
    from decoding import make_runtime  # it needs the C++ kernels, which a GPU machine may not have built

    return NativeOps(make_runtime(isa))


def chooser_for(isa, size, suppressed=()):
    return HeterogeneousNextTokenChooser(ops_for(isa), vocabulary_of(size), GAMMA, DELTA, suppressed)


def random_state(rng, size):
    options = {
        "temperature": rng.uniform(0.2, 3),
        "top_k": rng.choice([1, 5, 50, size - 1, size + 5]),
        "top_p": rng.choice([0.01, 0.5, 0.9, 0.99]),
        "min_p": rng.choice([0.001, 0.1, 1]),
        "typical_p": rng.choice([0.01, 0.5, 0.95]),
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "logit_bias": {rng.randrange(size): rng.uniform(-5, 5) for _ in range(4)},
        "min_new_tokens": rng.randint(1, 12),
        "watermark": True,
        "top_n_tokens": rng.choice([1, 5, 64]),
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.35}
    sampling = Sampling(sample=rng.random() < 0.7, seed=rng.getrandbits(64), **chosen)
    state = SamplingState(rng.choices(range(size), k=rng.randint(1, 30)), sampling)
    for token in rng.choices(range(7), k=rng.randint(0, 10)):
        state.append(token)
    return state
