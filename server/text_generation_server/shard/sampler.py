"""What rank 0 alone does: it holds each request's sampling state and decides its tokens."""

import threading
import time
from concurrent.futures import Future

import numpy as np
import torch
from numpy.typing import NDArray

from text_generation_proto import generate_pb2 as pb
from text_generation_server.drafting.drafter import Drafter
from text_generation_server.grammar.internal import CompilerPool
from text_generation_server.sampling.guides.build import build_guide
from text_generation_server.sampling.ops import GREEDY, LogitOps
from text_generation_server.sampling.state import SamplingState
from text_generation_server.shard.lookahead import Lookahead, RequestStep
from text_generation_server.shard.request_states import RequestStates
from text_generation_server.utils.logits_process import heeding_guide
from text_generation_server.utils.tokens import Chosen, HeterogeneousNextTokenChooser
from text_generation_server.warpers.registry import Registry


class Sampler:
    def __init__(
        self,
        ops: LogitOps,
        compilers: CompilerPool,
        chooser: HeterogeneousNextTokenChooser,
        lookahead: Lookahead,
        drafter: Drafter,
        warpers: Registry,
    ) -> None:
        self.warpers = warpers
        self._ops = ops
        self._compilers = compilers
        self._chooser = chooser
        self._lookahead = lookahead
        self._drafter = drafter
        self._draft_seconds = 0.0
        self._states = RequestStates()
        self._choosing = threading.Lock()
        self._going_on: list[SamplingState] = []  # after the last step

    def prepare(self, request: pb.PrepareRequest, gone: Future[None]) -> float:
        """Runs beside the steps, on another thread. Returns the seconds that its grammars took.

        Raises GrammarError, WarperError or CancelledError.
        """
        guide, start = None, time.perf_counter()
        if request.HasField("structure"):
            guide = build_guide(
                request.structure,
                request.max_new_tokens,
                self._compilers.vocabulary,
                lambda source: self._compilers.compile(source, gone, request.cache_scope),
            )
        seconds = time.perf_counter() - start if guide else 0
        warpers = self.warpers.build([(call.name, call.params) for call in request.warpers])
        state = SamplingState(list(request.prompt), request.sampling, guide, warpers, request.max_new_tokens)
        state.replay = list(request.replay)
        state.cache_scope = request.cache_scope
        self._drafter.start(state)
        self._states.add(request.id, state, gone)
        return seconds

    def narrow(self, step: pb.Step, needed: NDArray[np.bool_]) -> None:
        """Says which groups of 64 logits the step's rows need: under a tight mask, few."""
        row = 0
        with self._choosing:
            for piece in step.slices:
                rows = len(piece.scored) + (piece.drafted + 1 if piece.choose else 0)
                needed[row : row + rows] = True
                state = self._states[piece.id] if piece.choose else None
                if state and (bitmask := self._chooser.mask(state)) is not None and not heeding_guide(state):
                    groups = len(bitmask) // 2
                    needed[row + len(piece.scored), :groups] = bitmask[: 2 * groups].view(np.int64) != 0
                row += rows

    def choose(self, step: pb.Step, logits: torch.Tensor, start: float) -> pb.StepResult:
        """`logits` are in the order that `ModelRunner.run` gives them. The step began at `start`."""
        with self._choosing:
            return self._choose(step, logits, start)

    def _choose(self, step: pb.Step, logits: torch.Tensor, start: float) -> pb.StepResult:
        result = pb.StepResult()
        requests: list[RequestStep] = []
        outputs: list[pb.Generation] = []
        row = 0
        for piece in step.slices:
            output = result.generations.add(id=piece.id)
            if piece.scored:
                output.scored.extend(self._score(piece, logits, range(row, row := row + len(piece.scored))))
                output.prompt_position = piece.start + 1
            if piece.choose:
                draft = piece.tokens[-piece.drafted :] if piece.drafted else []
                requests.append(RequestStep(self._states[piece.id], row, draft))
                outputs.append(output)
                row += 1 + len(draft)

        self._states.release(step.released)
        self._drafter.release(step.released)
        self._lookahead.run(logits, requests)
        going_on: dict[int, SamplingState] = {}
        rows = sum(len(piece.tokens) for piece in step.slices if not piece.choose)  # those prompts go on too
        for request, output in zip(requests, outputs, strict=True):
            output.tokens.extend(map(_token, request.chosen))
            output.accepted = request.accepted
            if request.state.error:
                output.error = request.state.error
            elif request.state.left:
                going_on[output.id] = request.state
                rows += max(len(request.chosen) - request.accepted, 1)
        self._going_on = list(going_on.values())
        self._drafter.record(step, (chosen_at := time.perf_counter()) - start)
        if drafts := self._drafter.draft(going_on, rows):
            for output in outputs:
                output.draft.extend(drafts.get(output.id, ()))
        self._draft_seconds += time.perf_counter() - chosen_at
        totals, grammar = result.totals, self._chooser.grammar
        totals.masks, totals.mask_seconds = grammar.masks, grammar.seconds
        totals.forced_tokens = self._lookahead.forced_tokens
        totals.draft_seconds = self._draft_seconds
        totals.warper_seconds.update(self.warpers.seconds())
        return result

    def anticipate(self) -> None:
        """Computes the next step's masks, for which there is time while the router puts that together."""
        for state in self._going_on:
            self._chooser.mask(state)

    def close(self) -> None:
        """For the end of the process: no step chooses a token after this."""
        self._choosing.acquire()
        self._states.close()
        self._compilers.close()

    def _score(self, piece: pb.Slice, logits: torch.Tensor, rows: range) -> list[pb.Token]:
        """Prompt tokens under the model's own distribution."""
        logprobs = self._ops.logprobs(logits, rows, list(piece.scored))
        tokens = [pb.Token(id=token, logprob=p) for token, p in zip(piece.scored, logprobs, strict=True)]
        if top_n := self._states[piece.id].sampling.top_n_tokens:
            picks = self._ops.pick(logits, rows, [GREEDY] * len(rows), [top_n] * len(rows))
            for token, (_, _, top_ids, top_logprobs) in zip(tokens, picks, strict=True):
                token.top_ids.extend(top_ids)
                token.top_logprobs.extend(top_logprobs)
        return tokens


def _token(chosen: Chosen) -> pb.Token:
    token = pb.Token(
        id=chosen.token, logprob=chosen.logprob, steered=chosen.steered, complete=chosen.complete
    )
    if chosen.forced:
        token.forced = True
    if chosen.top_ids:
        token.top_ids.extend(chosen.top_ids)
        token.top_logprobs.extend(chosen.top_logprobs)
    return token
