"""Turns the router's steps into forward passes and, on rank 0, into tokens."""

import json
from collections import defaultdict

import torch

from text_generation_proto import generate_pb2 as pb
from text_generation_server.grammar import Vocabulary, compile_grammar
from text_generation_server.kernels import Runtime
from text_generation_server.models.fused import FusedDecoder, Span
from text_generation_server.utils.choice import Choice
from text_generation_server.utils.tokens import HeterogeneousNextTokenChooser


class ModelRunner:
    """What every rank does with a step."""

    def __init__(self, decoder: FusedDecoder) -> None:
        self._decoder = decoder
        self._block_tables: defaultdict[int, list[int]] = defaultdict(list)

    def run(self, step: pb.Step) -> torch.Tensor:
        """The logits of the slices that choose a token, in their order."""
        for request in step.released:
            self._block_tables.pop(request, None)
        if step.HasField("unused_from"):
            self._decoder.cache.discard_from(step.unused_from)

        spans: list[Span] = []
        wanted, rows = [], 0
        for piece in step.slices:
            table = self._block_tables[piece.id]
            table[piece.kept_blocks :] = piece.new_blocks
            spans.append((piece.start, list(piece.tokens), table))
            rows += len(piece.tokens)
            if piece.choose:
                wanted.append(rows - 1)
        return self._decoder.forward(spans, wanted)


class Sampler:
    """What rank 0 alone does: it holds each request's sampling state and decides its tokens."""

    def __init__(self, runtime: Runtime, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._chooser = HeterogeneousNextTokenChooser(runtime, vocabulary)
        self._choices: dict[int, Choice] = {}

    def prepare(self, request: pb.PrepareRequest) -> None:
        """Runs beside the steps, on another thread. Raises GrammarError."""
        matcher = None
        if request.grammar:
            matcher = compile_grammar(json.loads(request.grammar), self._vocabulary).matcher()
        self._choices[request.id] = Choice(list(request.prompt), request.sampling, matcher)

    def choose(self, step: pb.Step, logits: torch.Tensor) -> pb.StepResult:
        for request in step.released:
            self._choices.pop(request, None)
        ids = [piece.id for piece in step.slices if piece.choose]
        choices = [self._choices[request] for request in ids]
        result = pb.StepResult()
        for request, choice, chosen in zip(ids, choices, self._chooser(logits, choices), strict=True):
            generation = result.generations.add(id=request, error=choice.error)
            if chosen:
                generation.tokens.add(id=chosen.token, logprob=chosen.logprob)
        return result
