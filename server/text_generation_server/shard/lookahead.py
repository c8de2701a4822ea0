"""Gets several tokens of a request out of one step: those that its grammar forces, and drafts that hold.

The first token is always left to the model, even where its text is forced. How it opens, as with `{` or `{"`,
sets the style of an answer. Overruling that costs a small model three right fields in a hundred, and saves
only one step.

A draft changes nothing but speed. The logits after a drafted token are those that a step of its own would
give (from the fused decoder, to the bit), and each token is chosen from them as usual.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from text_generation_server.host_to_device import take_rows
from text_generation_server.sampling.state import SamplingState
from text_generation_server.utils.tokens import Chosen, HeterogeneousNextTokenChooser, advance

# Steering may work out the whole ending anew for each forced token, and the batch waits for it.
_MOST_EFFORT_IN_A_JUMP = 20_000  # see Guide.effort


@dataclass(slots=True)
class RequestStep:
    """One request's part in a step."""

    state: SamplingState
    row: int  # of the logits after its known tokens. One row for each token of `draft` follows
    draft: list[int]
    chosen: list[Chosen] = field(default_factory=list)
    accepted: int = 0  # of the draft


class Lookahead:
    def __init__(self, chooser: HeterogeneousNextTokenChooser, jump_forward: bool) -> None:
        self._chooser = chooser
        self._jump_forward = jump_forward
        self.forced_tokens = 0

    def run(self, logits: torch.Tensor, requests: Sequence[RequestStep]) -> None:
        """Fills in `chosen` and `accepted`. Round n takes the requests whose drafts have held so far."""
        while requests:
            ahead = [
                (request, [request.state, *([] if logits.is_cpu else _futures(request))])
                for request in requests
            ]
            rows = [
                request.row + request.accepted + n for request, states in ahead for n in range(len(states))
            ]
            picks = iter(self._chooser(take_rows(logits, rows), [c for _, states in ahead for c in states]))
            requests = [
                request
                for request, states in ahead
                if self._take(request, [(c, next(picks)) for c in states])
            ]

    def _take(self, request: RequestStep, picks: Sequence[tuple[SamplingState, Chosen | None]]) -> bool:
        """The pick for the request's own state, then those for its futures as far as they come true."""
        for state, chosen in picks:
            if state is not request.state:
                request.state.error = state.error
                chosen = chosen and advance(request.state, chosen)
            if not self._goes_on(request, chosen):
                return False
        return True

    def _goes_on(self, request: RequestStep, chosen: Chosen | None) -> bool:
        if chosen is None:
            return False
        state, new = request.state, [chosen]
        if state.guide:
            if chosen.token in self._chooser.eos:
                request.chosen += new
                return False
            try:
                new += self._jump(state)
                if new[-1].complete and self._jumps(state) and state.left and self._chooser.must_end(state):
                    new.append(_force(state, self._chooser.eos[0]))
                elif new[-1].complete and not state.left:
                    new[-1] = self._at_the_budget(state, new[-1])
            except Exception as error:
                state.fail_in_grammar(error)
                request.chosen += new  # which may complete a stop string
                return False
        request.chosen += new
        self.forced_tokens += len(new) - 1
        for each in new:
            if request.draft[request.accepted : request.accepted + 1] != [each.token]:
                return False
            request.accepted += 1
        return state.left > 0

    def _at_the_budget(self, state: SamplingState, last: Chosen) -> Chosen:
        """A valid text that could have gone on is no whole answer: 487 may be the start of 4870."""
        if not (state.guide and state.guide.bound) or self._chooser.must_end(state):
            return last
        return last._replace(steered=True) if state.guide.steers else last._replace(complete=False)

    def _jumps(self, state: SamplingState) -> bool:
        return self._jump_forward and not state.warpers  # a warper must see every token

    def _jump(self, state: SamplingState) -> list[Chosen]:
        jumped: list[Chosen] = []
        guide = None
        while self._jumps(state) and state.guide and state.guide is not guide:
            guide = state.guide
            certain, likely = guide.forced()
            most_effort = guide.effort() + _MOST_EFFORT_IN_A_JUMP
            for token in certain:
                if not state.left or guide.effort() > most_effort:
                    return jumped
                if state.replay and (earlier := state.replayed) and earlier.id != token:
                    return jumped
                # The usual split may take more tokens than are left. Then steering finds a shorter one.
                if not (guide.fits(token) or guide.way_out() is None):
                    return jumped
                jumped.append(_force(state, token))
            state.likely = likely
        return jumped


def _futures(request: RequestStep) -> list[SamplingState]:
    """The state after each token of its draft. Each round waits for a GPU, and with these one is enough.

    Under a grammar the next mask is known only once a token has been taken.
    """
    return (
        []
        if request.state.guide
        else [request.state.after(request.draft[: n + 1]) for n in range(len(request.draft))]
    )


def _force(state: SamplingState, token: int) -> Chosen:
    top = [token] if state.sampling.top_n_tokens else []
    chosen = Chosen(token, 0.0, top, [0.0] * len(top), forced=state.sampling.mark_forced)
    return advance(state, chosen, forced=True)
