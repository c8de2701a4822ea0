"""The chooser against transformers' logits processors, row by row in mixed batches."""

import random

import numpy as np
import pytest
import torch
import transformers
from decoding import make_runtime

from text_generation_proto.generate_pb2 import Sampling
from text_generation_server.grammar import Vocabulary, compile_grammar
from text_generation_server.utils.choice import Choice
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser

EOS = 0


def vocabulary_of(size):
    return Vocabulary([b"</s>", *(str(i).encode() for i in range(1, size))], eos_token_ids=[EOS])


def chooser_for(isa, size):
    return HeterogeneousNextTokenChooser(make_runtime(isa), vocabulary_of(size))


def random_choice(rng, size):
    options = {
        "temperature": rng.uniform(0.2, 3),
        "top_k": rng.choice([1, 5, 50, size - 1, size + 5]),
        "top_p": rng.choice([0.01, 0.5, 0.9, 0.99]),
        "repetition_penalty": rng.uniform(0.5, 2),
        "min_new_tokens": 1,
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.5}
    sampling = Sampling(sample=rng.random() < 0.7, seed=rng.getrandbits(64), **chosen)
    return Choice(rng.choices(range(size), k=rng.randint(1, 30)), sampling)


def by_transformers(choice, logits):
    s, ids = choice.sampling, choice.input_ids[None]
    stages = [
        s.repetition_penalty and transformers.RepetitionPenaltyLogitsProcessor(s.repetition_penalty),
        s.min_new_tokens and transformers.MinNewTokensLengthLogitsProcessor(choice.prompt_length, 1, EOS),
        s.temperature and transformers.TemperatureLogitsWarper(s.temperature),
        s.top_k and transformers.TopKLogitsWarper(s.top_k),
        s.top_p and transformers.TopPLogitsWarper(s.top_p),
    ]
    return transformers.LogitsProcessorList(filter(None, stages))(ids, logits[None].double())[0]


@pytest.mark.parametrize("size", [7, 300, 5003])
def test_each_row_equals_transformers(isa, size):
    chooser, rng = chooser_for(isa, size), random.Random(size)
    torch.manual_seed(size)
    for _ in range(12):
        choices = [random_choice(rng, size) for _ in range(16)]
        scores = torch.randn(16, size) * torch.tensor([rng.choice([0.3, 1, 5]) for _ in choices])[:, None]
        expected = [by_transformers(choice, row) for choice, row in zip(choices, scores, strict=True)]
        for choice, chosen, row, wanted in zip(
            choices, chooser(scores, choices), scores, expected, strict=True
        ):
            # float32 sums may put the cut one hair to either side.
            disputed = row.isfinite() != wanted.isfinite()
            assert row.softmax(-1)[disputed].sum() + wanted.softmax(-1)[disputed].sum() < 1e-5
            torch.testing.assert_close(row[~disputed], wanted[~disputed].float())
            assert chosen.logprob == pytest.approx(wanted.log_softmax(-1)[chosen.token].item(), abs=1e-4)
            assert choice.sampling.sample or chosen.token == wanted.argmax()
            assert choice.input_ids[-1] == chosen.token


@pytest.mark.parametrize("p", [0.001, 0.3, 0.77, 0.999])
@pytest.mark.parametrize("levels", [1, 3, 1000, 10**6])
def test_top_p_is_exact_on_flat_distributions(isa, p, levels):
    size = 49152
    logits = torch.from_numpy(
        np.random.default_rng(0).integers(levels, size=(1, size)) / levels / 100
    ).float()
    mass = logits[0].double().softmax(-1).sort(descending=True).values.cumsum(0)
    scores = logits.clone()
    make_runtime(isa).top_p(scores.numpy(), [0], [p])
    kept = scores.isfinite()
    assert kept.sum() == (mass < p).sum() + 1
    assert logits[kept].min() >= logits[~kept].max()


def test_sampled_frequencies_fit_the_distribution(isa):
    size, draws = 600, 20_000
    torch.manual_seed(0)
    logits, chooser = torch.randn(size), chooser_for(isa, size)
    settings = {"sample": True, "temperature": 1.5, "top_p": 0.9}
    expected = by_transformers(Choice([1], Sampling(**settings)), logits).softmax(-1) * draws
    kept = expected > 0

    across_seeds = [Choice([1], Sampling(seed=seed, **settings)) for seed in range(draws)]
    one = Choice([1], Sampling(seed=0, **settings))
    for picks in (
        chooser(logits.repeat(draws, 1), across_seeds),
        [chooser(logits[None].clone(), [one])[0] for _ in range(draws)],
    ):
        counts = torch.tensor([pick.token for pick in picks]).bincount(minlength=size)
        assert not counts[~kept].any()
        freedom = kept.sum() - 1
        chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
        assert abs(chi_square - freedom) < 4 * (2 * freedom) ** 0.5


def test_the_extreme_quantiles_pick_tokens_that_are_allowed(isa):
    scores = torch.full((2, 1000), -torch.inf)
    scores[:, 300:700] = 0.1
    picks = make_runtime(isa).pick(scores.numpy(), [0, 1], [0, 1 - 2**-53])
    assert [token for token, _ in picks] == [300, 699]


def test_the_grammar_comes_before_truncation_and_outranks_min_new_tokens(isa):
    vocabulary = vocabulary_of(100)
    chooser = HeterogeneousNextTokenChooser(make_runtime(isa), vocabulary)
    matcher = compile_grammar({"type": "regex", "value": "7{1,3}"}, vocabulary).matcher()
    choice = Choice([1], Sampling(sample=True, top_k=1, min_new_tokens=10), matcher)
    tokens = [chooser(-torch.arange(100.0)[None], [choice])[0].token for _ in range(4)]
    assert tokens == [7, 7, 7, EOS]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_without_a_distribution_fails_alone(isa, poison):
    scores = torch.arange(3 * 50.0).reshape(3, 50)
    scores[1, slice(None) if poison < 0 else 20] = poison
    choices = [Choice([1], Sampling(sample=True, temperature=0.01, top_k=5, top_p=0.5)) for _ in range(3)]
    chosen = chooser_for(isa, 50)(scores, choices)
    assert [pick and pick.token for pick in chosen] == [49, None, 49]
    assert [choice.error is None for choice in choices] == [True, False, True]
