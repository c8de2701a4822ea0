"""What rank 0 alone does: it holds each request's sampling state and decides its tokens."""

import threading
from concurrent.futures import Future

import torch

from text_generation_proto import generate_pb2 as pb
from text_generation_server.grammar._pool import CompilerPool
from text_generation_server.guides.build import build_guide
from text_generation_server.kernels import Runtime
from text_generation_server.roster import Roster
from text_generation_server.utils.choice import Choice
from text_generation_server.utils.tokens import GREEDY, HeterogeneousNextTokenChooser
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
        guide = None
        if request.HasField("structure"):
            guide = build_guide(
                request.structure,
                request.max_new_tokens,
                self._compilers.vocabulary,
                lambda source: self._compilers.compile(source, gone),
            )
        warpers = self.warpers.build([(call.name, call.params) for call in request.warpers])
        self._choices.add(request.id, Choice(list(request.prompt), request.sampling, guide, warpers), gone)

    def choose(self, step: pb.Step, logits: torch.Tensor) -> pb.StepResult:
        """`logits` are in the order that `ModelRunner.run` gives them."""
        result = pb.StepResult()
        choosing: dict[int, pb.Generation] = {}  # by row of the logits
        row = 0
        for piece in step.slices:
            generation = result.generations.add(id=piece.id)
            if piece.scored:
                rows = range(row, row := row + len(piece.scored))
                generation.scored.extend(self._score(piece, logits, rows))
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

    def _score(self, piece: pb.Slice, logits: torch.Tensor, rows: range) -> list[pb.Token]:
        """Prompt tokens under the model's own distribution."""
        logprobs = self._runtime.logprobs(logits.numpy(), rows, list(piece.scored))
        tokens = [pb.Token(id=token, logprob=p) for token, p in zip(piece.scored, logprobs, strict=True)]
        if top_n := self._choices[piece.id].sampling.top_n_tokens:
            picks = self._runtime.pick(logits.numpy(), rows, [GREEDY] * len(rows), [top_n] * len(rows))
            for token, (_, _, top_ids, top_logprobs) in zip(tokens, picks, strict=True):
                token.top_ids.extend(top_ids)
                token.top_logprobs.extend(top_logprobs)
        return tokens

    def close(self) -> None:
        """For the end of the process: no step chooses a token after this."""
        self._choosing.acquire()
        self._choices.close()
        self._compilers.close()
