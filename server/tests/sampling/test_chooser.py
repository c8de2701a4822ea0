"""The chooser against transformers' logits processors, row by row in mixed batches."""

import functools
import random

import numpy as np
import pytest
import torch
import transformers
from choosing import DELTA, EOS, GAMMA, chooser_for, random_state, vocabulary_of
from decoding import make_runtime

from text_generation_proto.generate_pb2 import Sampling
from text_generation_server.grammar import compile_grammar
from text_generation_server.sampling.guides.guide import GrammarGuide
from text_generation_server.sampling.state import SamplingState


@functools.cache
def watermark(size):
    return transformers.WatermarkLogitsProcessor(size, "cpu", greenlist_ratio=GAMMA, bias=DELTA)


def by_transformers(state, logits):
    s, ids = state.sampling, state.input_ids[None]

    def openai_penalties(input_ids, scores):  # transformers has none; this is OpenAI's documented formula
        counts = input_ids[0, state.prompt_length :].bincount(minlength=len(logits))
        return scores - counts * s.frequency_penalty - (counts > 0) * s.presence_penalty

    stages = [
        s.watermark and watermark(len(logits)),
        s.repetition_penalty and transformers.RepetitionPenaltyLogitsProcessor(s.repetition_penalty),
        openai_penalties,
        s.logit_bias and transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in s.logit_bias.items()}),
        transformers.MinNewTokensLengthLogitsProcessor(state.prompt_length, s.min_new_tokens, EOS),
        s.temperature and transformers.TemperatureLogitsWarper(s.temperature),
        s.top_k and transformers.TopKLogitsWarper(s.top_k),
        s.top_p and transformers.TopPLogitsWarper(s.top_p),
        s.min_p and transformers.MinPLogitsWarper(s.min_p),
        s.typical_p and transformers.TypicalLogitsWarper(s.typical_p),
    ]
    scores = logits[None].double()
    for stage in filter(None, stages):
        scores = stage(ids, scores)
    return scores[0]


@pytest.mark.parametrize("size", [7, 300, 5003])
def test_each_row_equals_transformers(isa, size):
    chooser, rng = chooser_for(isa, size), random.Random(size)
    torch.manual_seed(size)
    for _ in range(12):
        states = [random_state(rng, size) for _ in range(16)]
        scores = torch.randn(16, size) * torch.tensor([rng.choice([0.3, 1, 5]) for _ in states])[:, None]
        expected = [by_transformers(state, row) for state, row in zip(states, scores, strict=True)]
        for state, chosen, row, wanted in zip(states, chooser(scores, states), scores, expected, strict=True):
            # float32 sums may put the cut one hair to either side.
            disputed = row.isfinite() != wanted.isfinite()
            assert row.softmax(-1)[disputed].sum() + wanted.softmax(-1)[disputed].sum() < 1e-5
            torch.testing.assert_close(row[~disputed], wanted[~disputed].float())
            assert chosen.logprob == pytest.approx(wanted.log_softmax(-1)[chosen.token].item(), abs=1e-4)
            assert state.sampling.sample or chosen.token == wanted.argmax()
            assert state.input_ids[-1] == chosen.token
            best = wanted.log_softmax(-1).topk(min(state.sampling.top_n_tokens, wanted.isfinite().sum()))
            assert chosen.top_ids == best.indices.tolist()
            assert chosen.top_logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def test_a_row_is_the_same_to_the_bit_in_any_batch(isa):
    chooser, scores = chooser_for(isa, 300), torch.randn(64, 300, generator=torch.Generator().manual_seed(0))
    together, alone = ([random_state(random.Random(seed), 300) for seed in range(64)] for _ in range(2))
    expected = [chooser(row[None].clone(), [state])[0] for row, state in zip(scores, alone, strict=True)]
    assert chooser(scores, together) == expected


def test_ties_for_the_last_top_token_are_listed_up_to_a_bound(isa):
    scores = torch.zeros(2, 1000)
    scores[0, [900, 5, 700, 20]] = torch.tensor([3.0, 2, 2, 2])
    few, flat = chooser_for(isa, 1000)(
        scores, [SamplingState([1], Sampling(top_n_tokens=2)) for _ in range(2)]
    )
    assert (few.top_ids, flat.top_ids) == ([900, 5, 20, 700], list(range(18)))


@pytest.mark.parametrize("run", [1, 7, 100])
def test_the_top_tokens_of_rising_logits(isa, run):
    scores = (torch.arange(20_000) // run).float()[None] / 1000
    ranked = scores[0].sort(descending=True, stable=True)
    tied = int((ranked.values >= ranked.values[4]).sum())
    (chosen,) = chooser_for(isa, 20_000)(scores, [SamplingState([1], Sampling(top_n_tokens=5))])
    assert chosen.top_ids == ranked.indices[: min(tied, 5 + 16)].tolist()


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


@pytest.mark.parametrize("warpers", [{}, {"top_p": 0.9}, {"top_k": 400, "min_p": 0.05, "typical_p": 0.8}])
def test_sampled_frequencies_fit_the_distribution(isa, warpers):
    size, draws = 600, 10_000
    torch.manual_seed(0)
    logits, chooser = torch.randn(size), chooser_for(isa, size)
    settings = {"sample": True, "temperature": 1.5, **warpers}
    expected = by_transformers(SamplingState([1], Sampling(**settings)), logits).softmax(-1) * draws
    kept = expected > 0

    across_seeds = [SamplingState([1], Sampling(seed=seed, **settings)) for seed in range(draws)]
    one = SamplingState([1], Sampling(seed=0, **settings))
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
    picks = make_runtime(isa).pick(scores.numpy(), [0, 1], [0, 1 - 2**-53], [0, 0])
    assert [token for token, *_ in picks] == [300, 699]


def test_the_grammar_comes_before_truncation_and_outranks_min_new_tokens(isa):
    vocabulary, chooser = vocabulary_of(100), chooser_for(isa, 100)
    matcher = compile_grammar({"type": "regex", "value": "7{1,3}"}, vocabulary).matcher()
    state = SamplingState([1], Sampling(sample=True, top_k=1, min_new_tokens=10), GrammarGuide(matcher))
    tokens = [chooser(-torch.arange(100.0)[None], [state])[0].token for _ in range(4)]
    assert tokens == [7, 7, 7, EOS]


def test_a_suppressed_token_comes_only_where_a_grammar_allows_no_other(isa):
    def guide(regex):
        return GrammarGuide(compile_grammar({"type": "regex", "value": regex}, vocabulary_of(10)).matcher())

    states = [SamplingState([1], Sampling(logit_bias={9: 100}))]
    states += [SamplingState([1], Sampling(), guide(regex)) for regex in ("[28]", "8")]
    chosen = chooser_for(isa, 10, suppressed=[8, 9])(torch.arange(10.0).repeat(3, 1), states)
    assert [pick.token for pick in chosen] == [7, 2, 8]
    assert chosen[0].logprob == pytest.approx(torch.arange(8.0).log_softmax(0)[7].item(), abs=1e-4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_row_without_a_distribution_fails_alone(isa, poison):
    scores = torch.arange(3 * 50.0).reshape(3, 50)
    scores[1, slice(None) if poison < 0 else 20] = poison
    states = [
        SamplingState(
            [1],
            Sampling(
                sample=True, temperature=0.01, top_k=5, top_p=0.5, min_p=0.1, typical_p=0.5, top_n_tokens=3
            ),
        )
        for _ in range(3)
    ]
    chosen = chooser_for(isa, 50)(scores, states)
    assert [pick and pick.token for pick in chosen] == [49, None, 49]
    assert [state.error is None for state in states] == [True, False, True]


def test_the_chooser_keeps_its_promises_on_torch():
    test_each_row_equals_transformers("torch", 300)
    test_a_row_is_the_same_to_the_bit_in_any_batch("torch")
    test_ties_for_the_last_top_token_are_listed_up_to_a_bound("torch")
    test_the_grammar_comes_before_truncation_and_outranks_min_new_tokens("torch")
    for poison in (torch.nan, torch.inf, -torch.inf):
        test_a_row_without_a_distribution_fails_alone("torch", poison)
