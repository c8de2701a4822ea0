"""What rank 0 alone does: it holds each request's sampling state and decides its tokens."""

import threading
from concurrent.futures import Future

import torch

from text_generation_proto import generate_pb2 as pb
from text_generation_server.grammar._pool import CompilerPool
from text_generation_server.kernels import Runtime
from text_generation_server.roster import Roster
from text_generation_server.utils.choice import Choice
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser
from text_generation_server.warpers.registry import Registry


class Sampler:
    def __init__(
        self,
        runtime: Runtime,
        compilers: CompilerPool,
        chooser: HeterogeneousNextTokenChooser,
        warpers: Registry,
    ) -> None:
        self.warpers = warpers
        self._runtime = runtime
        self._compilers = compilers
        self._chooser = chooser
        self._choices = Roster()
        self._choosing = threading.Lock()

    def prepare(self, request: pb.PrepareRequest, gone: Future[None]) -> None:
        """Runs beside the steps, on another thread. Raises GrammarError, WarperError or CancelledError."""
        matcher = None
        if request.grammar:
            matcher = self._compilers.compile(request.grammar, gone).matcher()
        warpers = self.warpers.build([(call.name, call.params) for call in request.warpers])
        self._choices.add(request.id, Choice(list(request.prompt), request.sampling, matcher, warpers), gone)

    def choose(self, step: pb.Step, logits: torch.Tensor) -> pb.StepResult:
        """`logits` are in the order that `ModelRunner.run` gives them."""
        result = pb.StepResult()
        choosing: dict[int, pb.Generation] = {}  # by row of the logits
        row = 0
        for piece in step.slices:
            generation = result.generations.add(id=piece.id)
            if piece.scored:
                rows = range(row, row := row + len(piece.scored))
                generation.prompt_logprobs.extend(
                    self._runtime.logprobs(logits.numpy(), rows, list(piece.scored))
                )
                generation.prompt_position = piece.start + 1
            if piece.choose:
                choosing[row] = generation
                row += 1
        if len(choosing) < len(logits):
            logits = logits[list(choosing)]

        with self._choosing:
            self._choices.release(step.released)
            choices = [self._choices[generation.id] for generation in choosing.values()]
            picks = self._chooser(logits, choices)
        for generation, choice, chosen in zip(choosing.values(), choices, picks, strict=True):
            if chosen:
                generation.tokens.add(
                    id=chosen.token,
                    logprob=chosen.logprob,
                    top_ids=chosen.top_ids,
                    top_logprobs=chosen.top_logprobs,
                    steered=chosen.steered,
                    complete=chosen.complete,
                )
            else:
                generation.error = choice.error or ""
        return result

    def close(self) -> None:
        """For the end of the process: no step chooses a token after this."""
        self._choosing.acquire()
        self._choices.close()
        self._compilers.close()
