"""Picks the next token of every request in a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.kernels import Runtime
from text_generation_server.utils import logits_process as stages
from text_generation_server.utils.choice import Choice
from text_generation_server.utils.user_warpers import HeterogeneousProcessorWrapper

_GREEDY = -1.0


class Chosen(NamedTuple):
    token: int
    logprob: float  # under the distribution that all stages leave
    top_ids: list[int]
    top_logprobs: list[float]


class HeterogeneousNextTokenChooser:
    """Requests with any mix of settings and grammars share a call; each brings its state as a `Choice`."""

    def __init__(
        self, runtime: Runtime, vocabulary: Vocabulary, watermark_gamma: float, watermark_delta: float
    ) -> None:
        self._runtime = runtime
        # The grammar comes before the stages that truncate, or they could leave no legal token.
        self._stages: list[stages.Stage] = [
            stages.HeterogeneousWatermarkLogitsProcessor(vocabulary.size, watermark_gamma, watermark_delta),
            stages.HeterogeneousRepetitionPenaltyLogitsProcessor(),
            stages.HeterogeneousFrequencyPenaltyLogitsProcessor(),
            stages.HeterogeneousLogitBiasProcessor(),
            stages.HeterogeneousGrammarLogitProcessor(runtime, vocabulary),
            HeterogeneousProcessorWrapper(runtime),
            stages.HeterogeneousTemperatureLogitsWarper(runtime),
            stages.HeterogeneousTopKLogitsWarper(runtime),
            stages.HeterogeneousTopPLogitsWarper(runtime),
            stages.HeterogeneousMinPLogitsWarper(runtime),
            stages.HeterogeneousTypicalLogitsWarper(runtime),
        ]

    def __call__(self, scores: torch.Tensor, choices: Sequence[Choice]) -> list[Chosen | None]:
        """Edits `scores` [rows, vocabulary] and advances the choices. One that fails gets None."""
        for stage in self._stages:
            stage(choices, scores)
        uniforms = [choice.uniform() if choice.sampling.sample else _GREEDY for choice in choices]
        top_n = [choice.sampling.top_n_tokens for choice in choices]
        picks = self._runtime.pick(scores.numpy(), range(len(choices)), uniforms, top_n)
        return [_advance(choice, Chosen(*pick)) for choice, pick in zip(choices, picks, strict=True)]


def _advance(choice: Choice, chosen: Chosen) -> Chosen | None:
    if chosen.token < 0:
        choice.fail("no token can be chosen: the logits hold NaN, or every token is forbidden")
    elif choice.matcher and not choice.error:
        try:
            if not choice.matcher.accept_tokens([chosen.token]):
                choice.fail(f"the grammar refused token {chosen.token}, which its own mask allowed")
        except GrammarError as error:
            choice.fail(f"the grammar failed: {error}")
    if choice.error:
        return None
    choice.append(chosen.token)
    return chosen
