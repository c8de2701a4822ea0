"""Picks the next token of every request in a step."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch

from text_generation_server.grammar import Vocabulary
from text_generation_server.host_to_device import upload
from text_generation_server.sampling.guides.guide import Guide
from text_generation_server.sampling.ops import GREEDY, LogitOps
from text_generation_server.sampling.state import SamplingState
from text_generation_server.sampling.steering import keep_fitting
from text_generation_server.sampling.user_warpers import HeterogeneousProcessorWrapper
from text_generation_server.utils import logits_process as stages

_TRIED = 12  # of the best tokens, when the chosen one leaves no room to finish
_ROUNDING = 0.1  # what other neighbours may change in a logprob, in 16 bits


class Chosen(NamedTuple):
    token: int
    logprob: float  # under the distribution that all stages leave
    top_ids: list[int]
    top_logprobs: list[float]
    steered: bool = False  # the model's own token left no room to finish, or went on with a loop of calls
    complete: bool = False  # the text now satisfies the grammar
    forced: bool = False  # no other text was allowed; worked out only for `Sampling.mark_forced`


class HeterogeneousNextTokenChooser:
    """Requests with any mix of settings and grammars share a call; each brings its `SamplingState`."""

    def __init__(
        self,
        ops: LogitOps,
        vocabulary: Vocabulary,
        watermark_gamma: float,
        watermark_delta: float,
        suppressed: Sequence[int] = (),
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
            *([stages.SuppressTokensLogitsProcessor(suppressed)] if suppressed else []),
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

    def __call__(self, scores: torch.Tensor, states: Sequence[SamplingState]) -> list[Chosen | None]:
        """Edits `scores` [rows, vocabulary] and advances the states. One that fails gets None."""
        for stage in self._stages:
            stage(states, scores)
        # Steering starts over from here, as truncation may remove every token that fits.
        unshaped = [
            scores[row].clone() if state.guide and state.guide.steers and state.sampling.sample else None
            for row, state in enumerate(states)
        ]
        results: list[Chosen | None] = []
        for row, (state, chosen) in enumerate(zip(states, self._pick(scores, states), strict=True)):
            if chosen.token < 0:
                state.fail("no token can be chosen: the logits hold NaN, or every token is forbidden")
            try:
                if state.guide and not state.error and not state.guide.fits(chosen.token):
                    saved = unshaped[row]
                    chosen = (
                        self._steer(state, state.guide, scores[row] if saved is None else saved) or chosen
                    )
                if state.guide and state.sampling.mark_forced and not state.error:
                    forced = self.must_end(state) or state.guide.demands(chosen.token)
                    chosen = chosen._replace(forced=forced)
                if state.replay and not state.error:
                    chosen = _as_replayed(state, chosen)
                results.append(None if state.error else advance(state, chosen))
            except Exception as error:
                state.fail_in_grammar(error)
                results.append(None)
        return results

    def _pick(self, scores: torch.Tensor, states: Sequence[SamplingState]) -> list[Chosen]:
        for stage in self._shaping:
            stage(states, scores)
        uniforms = [state.uniform() if state.sampling.sample else GREEDY for state in states]
        top_n = [state.sampling.top_n_tokens for state in states]
        return [Chosen(*pick) for pick in self._ops.pick(scores, range(len(states)), uniforms, top_n)]

    def _steer(self, state: SamplingState, guide: Guide, logits: torch.Tensor) -> Chosen | None:
        """Picks again among tokens after which the text can end in time. None if there is no such token."""
        if (way_out := guide.way_out()) is None:
            return None
        row, most = logits.cpu(), None if state.sampling.sample else 1
        if not keep_fitting(
            row.numpy(), way_out, lambda best: islice(filter(guide.fits, best), most), _TRIED
        ):
            # Closing outranks `min_new_tokens`, as a grammar does. A warper outranks closing.
            if way_out in self.eos and stages.too_early(state):
                top = [way_out] if state.sampling.top_n_tokens else []
                return Chosen(way_out, 0.0, top, [0.0] * len(top), steered=True)
            return None
        (chosen,) = self._pick(upload(row, logits.device)[None], [state])
        return chosen._replace(steered=True) if chosen.token >= 0 else None


def _as_replayed(state: SamplingState, chosen: Chosen) -> Chosen:
    """A replay takes the same turns as the first run, unless rounding differs or a warper has changed."""
    if (earlier := state.replayed) is None:
        return chosen
    if state.warpers and (chosen.token != earlier.id or abs(chosen.logprob - earlier.logprob) > _ROUNDING):
        names = ", ".join(repr(warper.name) for warper in state.warpers)
        state.fail(
            f"the shards restarted, and the request can't be resumed: with the warper(s) {names}, "
            f"token {state.generated + 1} came out differently the second time; send it again"
        )
    elif chosen.token != earlier.id:
        if state.guide:
            state.guide.fits(earlier.id)  # which finds the way out after it
        return Chosen(earlier.id, earlier.logprob, [], [])
    return chosen


def advance(state: SamplingState, chosen: Chosen, forced: bool = False) -> Chosen:
    if guide := state.guide:
        state.guide = guide.advance(chosen.token)
        if (complete := state.guide.is_complete()) or guide.overruled:
            chosen = chosen._replace(steered=chosen.steered or guide.overruled, complete=complete)
    state.append(chosen.token, forced)
    return chosen
