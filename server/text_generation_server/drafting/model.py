"""The proposer that runs a small model, with one pass for the whole batch's next tokens."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from text_generation_server.drafting.acceptance import Acceptance
from text_generation_server.drafting.contexts import Contexts, Tokens, common_length
from text_generation_server.drafting.costs import PassCosts
from text_generation_server.drafting.proposer import Draft, Prices
from text_generation_server.models.decoder import Decoder, Span
from text_generation_server.sampling.state import SamplingState
from text_generation_server.utils.tokens import Chosen, HeterogeneousNextTokenChooser, advance

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

PASS_ROWS = 256  # at most, so that the reading of a long prompt is spread over steps
# Its account is kept in the unit of `Prices`, which is about one step of the served model.
_ALLOWANCE = 0.01  # of each step's time, that may be lost in finding out whether the model pays
_MOST_CREDIT = 8  # so that old gains don't pay for new losses
_LONGEST_PASS = 32  # that is charged. A longer one was a pause of the machine
_WARM = 16  # tokens, for which a request counts as using the model after its last pass
_PATIENCE = 2  # the worth in tokens that such a request may lose, before it too waits for the debt to be paid
_TRIAL_ROWS = 16  # of a pass whose time is not yet known
_STALE = 256  # steps without a pass, after which the model's time is measured anew


@dataclass(slots=True)
class _Request:
    acceptance: Acceptance = field(default_factory=Acceptance)
    warm_until: int = -1  # a number of generated tokens
    balance: float = 0  # what its drafts have saved, apart from the reading of its text
    failed: bool = False
    last: "_Chain | None" = None  # until it is known what held


@dataclass(slots=True)
class _Chain:
    """One request's part in the passes before a step."""

    draft: Draft
    request: _Request
    prices: Prices
    ahead: SamplingState  # at the end of the draft
    start: int  # the draft's position
    kept: int  # of an earlier proposer's tokens
    displaced: float  # the gain that was expected of its others
    drawn: dict[int, float] = field(default_factory=dict)  # the model's probabilities, by index


class ModelProposer:
    """Its tokens are chosen as the request's own are: same grammar, penalties and random numbers.

    It reads a request's text only once that is expected to pay. Expectations may be wrong for a whole
    workload, so it also keeps an account of time saved and spent, and takes up no request while in debt.
    """

    def __init__(
        self,
        decoder: Decoder,
        contexts: Contexts,
        chooser: HeterogeneousNextTokenChooser,
        costs: PassCosts,
        clock: Callable[[], float] | None,
        *,
        widths: tuple[int, int],  # of its logits, and of the served model's
        jump_forward: bool,
    ) -> None:
        """`clock` counts in the unit of `Prices`. Without one, no request's drafts depend on earlier ones."""
        self._decoder, self._contexts, self._chooser = decoder, contexts, chooser
        self._costs, self._clock = costs, clock
        self._own_width, self._width = widths
        self._jump_forward = jump_forward
        self._requests: dict[int, _Request] = {}
        self._credit = 0.0
        self._idle_steps = 0
        self._broken = False

    def propose(self, drafts: Sequence[Draft], prices: Prices) -> None:
        if self._broken:
            return
        self._credit = min(self._credit + _ALLOWANCE * prices.step, _MOST_CREDIT)
        self._idle_steps += 1
        if self._idle_steps > _STALE and self._solvent:
            self._costs.forget_scale()
        try:
            chains = self._begin(drafts, prices)
            follows = False
            while chains:
                chains = self._pass(chains, follows)
                rows, follows = sum(len(draft.tokens) for draft in drafts), True
                gains = [_gain(c.draft.chance * c.request.acceptance.usual, prices, rows) for c in chains]
                chains = [chains[index] for index in self._worth_a_pass(gains)[0]]
        except Exception:
            logger.exception("The draft model has failed, and is not used until the shards restart")
            self._broken = True

    def release(self, requests: Sequence[int]) -> None:
        for request in requests:
            if known := self._requests.pop(request, None):
                self._settle(known)
                self._contexts.release(request)
                if not self._requests:
                    self._decoder.discard_from(self._contexts.unused_from)

    @property
    def _solvent(self) -> bool:
        return self._credit >= 0 or self._clock is None

    def _begin(self, drafts: Sequence[Draft], prices: Prices) -> list[_Chain]:
        """For the requests that a first pass is expected to pay for."""
        offers: list[tuple[Draft, _Request, int, float]] = []
        gains, patience = [], _PATIENCE * prices.token
        for draft in drafts:
            if (request := self._requests.get(draft.request)) is None:
                request = self._requests[draft.request] = _Request()
            if not self._settle(request) and self._solvent:
                request.acceptance.fade()  # or a bad stretch would end its drafts for good
            hopeful = draft.state.generated <= request.warm_until and request.balance > -patience
            if request.failed or not (self._solvent or hopeful):
                continue
            usual = request.acceptance.usual
            kept, chance = _surer_than(draft, usual)
            if kept < min(draft.most, self._contexts.longest_draft) and chance * usual > prices.least_chance:
                displaced = sum(_gain(each, prices, kept) for each in draft.chances[kept:])
                offers.append((draft, request, kept, displaced))
                gains.append(_gain(chance * usual, prices, kept) - displaced)

        chosen, gain = self._worth_a_pass(gains)
        running = {draft.request for draft in drafts}
        chains = []
        for draft, request, kept, displaced in (offers[index] for index in chosen):
            state, text = draft.state, draft.state.input_ids.numpy()
            if text[-1] in self._chooser.eos:
                continue
            draft.most = min(draft.most, self._contexts.longest_draft)
            unread = self._contexts.unread(draft.request, state.cache_scope, text, draft.most)
            cold = state.generated > request.warm_until or unread > 2 * _WARM
            if cold and self._costs(unread) - self._costs(1) > gain * _to_come(state):
                continue
            if self._contexts.reserve(draft.request, len(text) + draft.most, running):
                request.warm_until = state.generated + _WARM
                if chain := self._chain(draft, request, prices, kept, displaced):
                    chains.append(chain)
        return chains

    def _worth_a_pass(self, gains: Sequence[float]) -> tuple[list[int], float]:
        """Which of these gains to take a row each for, and what a row then gains on average."""
        order = sorted(range(len(gains)), key=lambda index: -gains[index])[:PASS_ROWS]
        best, count, total = 0.0, 0, 0.0
        for rows, index in enumerate(order, 1):
            total += gains[index]
            if (net := total - self._costs(rows)) > best:
                best, count = net, rows
        return order[:count], best / max(count, 1)

    def _chain(
        self, draft: Draft, request: _Request, prices: Prices, kept: int, displaced: float
    ) -> _Chain | None:
        state, tokens = draft.state, draft.tokens[:kept]
        if (ahead := self._attempt(request, state, lambda: _through(state.fork(), tokens))) is None:
            return None
        draft.cut(kept)
        chain = _Chain(draft, request, prices, ahead, len(state.input_ids), kept, displaced)
        request.last = chain
        return chain if not kept or self._goes_on(chain) else None

    def _pass(self, chains: Sequence[_Chain], follows: bool) -> list[_Chain]:
        """Draws a token for each chain whose text it gets to the end of. Returns those that can go on."""
        start = self._clock() if self._clock else 0
        spans: list[Span] = []
        ready, wanted, rows = [], [], 0
        most = _TRIAL_ROWS if self._clock and not self._costs.known else PASS_ROWS
        for index, chain in enumerate(chains):
            room = max(most - rows - (len(chains) - index - 1), 1)
            text = chain.ahead.input_ids.numpy()
            span, done = self._contexts.read(chain.draft.request, text, chain.start, room)
            spans.append(span._replace(tokens=[min(token, self._own_width - 1) for token in span.tokens]))
            rows += len(span[1])
            if done:
                ready.append(chain)
                wanted.append(rows - 1)
        logits = self._decoder.forward(spans, wanted)
        if self._own_width != self._width:  # the two pad their vocabularies differently
            logits = torch.nn.functional.pad(logits, (0, self._width - self._own_width), value=-math.inf)
        going_on = []
        picks = self._chooser(logits, [chain.ahead for chain in ready]) if ready else []
        for chain, chosen in zip(ready, picks, strict=True):
            if chosen is None:
                chain.request.failed = not chain.ahead.late
            elif chosen.token not in self._chooser.eos:  # nothing that follows it is wanted
                chain.drawn[len(chain.draft.tokens)] = probability = math.exp(chosen.logprob)
                chain.draft.add(chosen.token, chain.request.acceptance.chance(probability))
                if self._goes_on(chain):
                    going_on.append(chain)
        self._idle_steps = 0
        if self._clock:
            time = self._clock() - start
            self._costs.record(rows, time, follows)
            self._credit -= min(time, _LONGEST_PASS)
            for chain in ready:
                chain.request.balance -= self._costs(len(ready)) / len(ready)
        return going_on

    def _goes_on(self, chain: _Chain) -> bool:
        """Adds the text that the grammar forces next, as the step will."""
        draft, ahead = chain.draft, chain.ahead
        if (guide := ahead.guide) and self._jump_forward:
            room = draft.most - len(draft.tokens)

            def jump() -> list[int]:
                certain = guide.forced()[0][: room + 1]
                _through(ahead, certain[:room])
                return certain

            if (certain := self._attempt(chain.request, ahead, jump)) is None:
                return False
            for token in certain:
                draft.idle.add(len(draft.tokens) - 1)
                draft.add(token, 1)
            draft.cut(draft.most)
        return len(draft.tokens) < draft.most

    def _attempt(self, request: _Request, state: SamplingState, work: Callable[[], _T]) -> _T | None:
        """None if the copy of its grammar is slow, or fails."""
        if not state.guide:
            return work()
        try:
            return self._chooser.executor.attempt([(state, work)])[0].result(0)
        except Exception as error:
            request.failed = not isinstance(error, TimeoutError)
            return None

    def _settle(self, request: _Request) -> bool:
        """Learns from its last draft, and books what that saved. False if there was none."""
        chain, request.last = request.last, None
        if chain is None:
            return False
        draft, prices = chain.draft, chain.prices
        actual: Tokens = draft.state.input_ids.numpy()[chain.start :]
        held = common_length(actual, chain.ahead.input_ids.numpy()[chain.start :])
        for index, probability in chain.drawn.items():  # also one that got no row
            if index <= held and index < len(actual):
                request.acceptance.record(probability, index < held)
        saved = -chain.displaced
        for index in range(chain.kept, len(draft.tokens)):
            saved += prices.worth(draft, index) * (index < held) - prices.row(index)
        self._credit += saved
        request.balance += saved
        return True


def _through(state: SamplingState, tokens: Sequence[int]) -> SamplingState:
    for token in tokens:
        advance(state, Chosen(token, 0, [], []))
    return state


def _gain(chance: float, prices: Prices, drafted: int) -> float:
    return max(chance * prices.token - prices.row(drafted), 0)


def _surer_than(draft: Draft, chance: float) -> tuple[int, float]:
    """How many of its first tokens are each at least this likely, and the chance that all those hold."""
    before = 1.0
    for index, together in enumerate(draft.chances):
        if together < before * chance:
            return index, before
        before = together
    return len(draft.chances), before


def _to_come(state: SamplingState) -> int:
    """A budget says little of an answer's length, but one that has gone on for long usually goes on."""
    return min(state.left - 1, max(2 * state.generated + 2, state.sampling.min_new_tokens - state.generated))
