"""Picks the next token of every request in a step."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch

from text_generation_server.grammar import Vocabulary
from text_generation_server.host_to_device import indices
from text_generation_server.sampling.guides.guide import Guide
from text_generation_server.sampling.ops import GREEDY, LogitOps
from text_generation_server.sampling.state import Choice
from text_generation_server.sampling.user_warpers import HeterogeneousProcessorWrapper
from text_generation_server.utils import logits_process as stages

_STAND_INS = 12  # of the best tokens, tried when the chosen one leaves no room to finish
_ROUNDING = 0.1  # what other neighbours may change in a logprob, in 16 bits


class Chosen(NamedTuple):
    token: int
    logprob: float  # under the distribution that all stages leave
    top_ids: list[int]
    top_logprobs: list[float]
    steered: bool = False  # the model's own token left no room to finish
    complete: bool = False  # the text now satisfies the grammar
    forced: bool = False  # no other text was allowed; worked out only for `Sampling.mark_forced`


class HeterogeneousNextTokenChooser:
    """Requests with any mix of settings and grammars share a call; each brings its state as a `Choice`."""

    def __init__(
        self, ops: LogitOps, vocabulary: Vocabulary, watermark_gamma: float, watermark_delta: float
    ) -> None:
        self._ops = ops
        self.eos = vocabulary.eos_token_ids
        self.grammar = grammar = stages.HeterogeneousGrammarLogitProcessor(ops, vocabulary)
        self.mask, self.must_end = grammar.mask, grammar.must_end
        # The grammar comes before the stages that truncate, or they could leave no legal token.
        self._stages: list[stages.Stage] = [
            stages.HeterogeneousWatermarkLogitsProcessor(vocabulary.size, watermark_gamma, watermark_delta),
            stages.HeterogeneousRepetitionPenaltyLogitsProcessor(),
            stages.HeterogeneousFrequencyPenaltyLogitsProcessor(),
            stages.HeterogeneousLogitBiasProcessor(),
            grammar,
            HeterogeneousProcessorWrapper(ops),
        ]
        self._shaping: list[stages.Stage] = [
            stages.HeterogeneousTemperatureLogitsWarper(ops),
            stages.HeterogeneousTopKLogitsWarper(ops),
            stages.HeterogeneousTopPLogitsWarper(ops),
            stages.HeterogeneousMinPLogitsWarper(ops),
            stages.HeterogeneousTypicalLogitsWarper(ops),
        ]

    def __call__(self, scores: torch.Tensor, choices: Sequence[Choice]) -> list[Chosen | None]:
        """Edits `scores` [rows, vocabulary] and advances the choices. One that fails gets None."""
        for stage in self._stages:
            stage(choices, scores)
        # Steering starts over from here, as truncation may remove every token that fits.
        unshaped = [
            scores[row].clone() if choice.guide and choice.guide.steers and choice.sampling.sample else None
            for row, choice in enumerate(choices)
        ]
        results: list[Chosen | None] = []
        for row, (choice, chosen) in enumerate(zip(choices, self._pick(scores, choices), strict=True)):
            if chosen.token < 0:
                choice.fail("no token can be chosen: the logits hold NaN, or every token is forbidden")
            try:
                if choice.guide and not choice.error and not choice.guide.fits(chosen.token):
                    saved = unshaped[row]
                    chosen = (
                        self._steer(choice, choice.guide, scores[row] if saved is None else saved) or chosen
                    )
                if choice.guide and choice.sampling.mark_forced and not choice.error:
                    forced = self.must_end(choice) or choice.guide.demands(chosen.token)
                    chosen = chosen._replace(forced=forced)
                if choice.script and not choice.error:
                    chosen = _as_scripted(choice, chosen)
                results.append(None if choice.error else advance(choice, chosen))
            except Exception as error:
                choice.fail_in_grammar(error)
                results.append(None)
        return results

    def _pick(self, scores: torch.Tensor, choices: Sequence[Choice]) -> list[Chosen]:
        for stage in self._shaping:
            stage(choices, scores)
        uniforms = [choice.uniform() if choice.sampling.sample else GREEDY for choice in choices]
        top_n = [choice.sampling.top_n_tokens for choice in choices]
        return [Chosen(*pick) for pick in self._ops.pick(scores, range(len(choices)), uniforms, top_n)]

    def _steer(self, choice: Choice, guide: Guide, logits: torch.Tensor) -> Chosen | None:
        """Picks again among tokens after which the text can end in time. None if there is no such token."""
        if (way_out := guide.way_out()) is None:
            return None
        ((_, _, best, _),) = self._ops.pick(logits[None], [0], [GREEDY], [_STAND_INS])
        fitting = filter(guide.fits, best)
        kept = [way_out, *(fitting if choice.sampling.sample else islice(fitting, 1))]
        narrowed, index = torch.full_like(logits, -torch.inf), indices(kept, logits.device)
        narrowed[index] = logits[index]
        (chosen,) = self._pick(narrowed[None], [choice])
        # A warper or `min_new_tokens` may have forbidden them all, and that outranks closing.
        return chosen._replace(steered=True) if chosen.token >= 0 else None


def _as_scripted(choice: Choice, chosen: Chosen) -> Chosen:
    """A replay takes the same turns as the first run, unless rounding differs or a warper has changed."""
    if (earlier := choice.scripted) is None:
        return chosen
    if choice.warpers and (chosen.token != earlier.id or abs(chosen.logprob - earlier.logprob) > _ROUNDING):
        names = ", ".join(repr(warper.name) for warper in choice.warpers)
        choice.fail(
            f"the shards restarted, and the request can't be resumed: with the warper(s) {names}, "
            f"token {choice.generated + 1} came out differently the second time; send it again"
        )
    elif chosen.token != earlier.id:
        if choice.guide:
            choice.guide.fits(earlier.id)  # which finds the way out after it
        return Chosen(earlier.id, earlier.logprob, [], [])
    return chosen


def advance(choice: Choice, chosen: Chosen, forced: bool = False) -> Chosen:
    if guide := choice.guide:
        choice.guide = guide.advance(chosen.token)
        if (complete := choice.guide.is_complete()) or guide.hurried:
            chosen = chosen._replace(steered=chosen.steered or guide.hurried, complete=complete)
    choice.append(chosen.token, forced)
    return chosen
