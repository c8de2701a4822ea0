"""Grammars as logits post-processors of TensorRT-LLM. See docs/integrations.md."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import torch

from text_generation_server.grammar import Vocabulary
from text_generation_server.integrations._answer_state import AnswerState, StateCache
from text_generation_server.integrations._constraint import Constraint, read_constraint
from text_generation_server.integrations._vocabularies import vocabulary_of

__all__ = ["BatchedGrammarLogitsProcessor", "GrammarLogitsProcessor"]

_logger = logging.getLogger(__name__)

# The engine never says that a request has ended, so the ones that were stepped longest ago are forgotten.
_MAX_REQUESTS = 65_536  # about 200 bytes each
_MAX_STATES = 4096  # two for each beam that runs; tens of kB each in a long answer

_Beams = Sequence[Sequence[int]]  # the prompt and the output


@dataclass(slots=True)
class _Request:
    prompt: int  # tokens
    digest: int  # of those tokens
    length: int = -1  # at the last call
    failed: bool = False

    def goes_on_as(self, beam: Sequence[int]) -> bool:
        """A new engine counts its requests anew, so an id alone doesn't tell."""
        return len(beam) >= self.length and hash(tuple(beam[: self.prompt])) == self.digest


class _Processor:
    def __init__(
        self,
        grammar: object,
        tokenizer: Any,
        *,
        max_tokens: int | None = None,
        eos_token_ids: int | Iterable[int] | None = None,
    ) -> None:
        """The arguments are those of the processor for transformers; `max_tokens` is the request's."""
        self._begin(read_constraint(grammar), vocabulary_of(tokenizer, eos_token_ids), max_tokens)

    def _begin(self, constraint: Constraint, vocabulary: Vocabulary, budget: int | None) -> None:
        self._constraint, self._vocabulary, self._budget = constraint, vocabulary, budget
        self._cache = StateCache(AnswerState.start(constraint, vocabulary, budget), _MAX_STATES)
        self._requests: OrderedDict[int, _Request] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """The engine pickles processors for its workers."""
        each = self._vocabulary
        tokens = each.token_bytes, each.eos_token_ids, each.special_token_ids
        return type(self)._restore, (self._constraint, tokens, self._budget)

    @classmethod
    def _restore(cls, constraint: Constraint, tokens: tuple[Any, ...], budget: int | None) -> Self:
        restored = cls.__new__(cls)
        restored._begin(constraint, _rebuilt(*tokens), budget)
        return restored

    def _edit(self, req_id: int, logits: torch.Tensor, beams: _Beams) -> None:
        """An exception would stop the engine, so a failure ends its request with EOS."""
        request = self._requests.pop(req_id, None)
        length = len(beams[0])
        if request is None or not request.goes_on_as(beams[0]):
            request = _Request(length, hash(tuple(beams[0])))
        self._requests[req_id] = request
        if len(self._requests) > _MAX_REQUESTS:
            self._requests.popitem(last=False)
        try:
            if length == request.length and not request.failed:
                raise ValueError("the last token was not passed on; set disable_overlap_scheduler=True")
            if not request.failed:
                self._restrict(logits, [beam[request.prompt :] for beam in beams])
        except Exception as error:
            request.failed = True
            _logger.error("The grammar failed, so request %s ends here: %r", req_id, error)
        request.length = length
        if request.failed:
            logits.fill_(-torch.inf)
            logits[..., list(self._vocabulary.eos_token_ids)] = 0

    def _restrict(self, logits: torch.Tensor, outputs: _Beams) -> None:
        edited = logits.to("cpu", torch.float32).contiguous()
        rows = edited.view(-1, logits.shape[-1]).numpy()
        if len(outputs) != len(rows) and not any(outputs):  # all beams are alike at first
            outputs = [[]] * len(rows)
        states = [self._cache.at(output) for output in outputs]
        if all(state.lost for state in states):  # some beams may be dead ones
            raise ValueError("a token that the grammar forbids was sampled; put this processor last")
        for state, row in zip(states, rows, strict=True):
            state.restrict(row)
        if edited is not logits:
            logits.copy_(edited)


class GrammarLogitsProcessor(_Processor):
    """For `SamplingParams(logits_processor=...)`. Any number of requests may share it."""

    def __call__(
        self,
        req_id: int,
        logits: torch.Tensor,
        token_ids: _Beams,
        stream_ptr: int | None,
        client_id: int | None = None,
    ) -> None:
        with _on_stream(stream_ptr):
            self._edit(req_id, logits, token_ids)


class BatchedGrammarLogitsProcessor(_Processor):
    """For `LLM(batched_logits_processor=...)`: one grammar for all requests that ask for it."""

    def __call__(
        self,
        req_ids: Sequence[int],
        logits: Sequence[torch.Tensor],
        token_ids: Sequence[_Beams],
        stream_ptr: int | None,
        client_ids: Sequence[int | None] | None = None,
    ) -> None:
        with _on_stream(stream_ptr):
            for request in zip(req_ids, logits, token_ids, strict=True):
                self._edit(*request)


def _on_stream(pointer: int | None) -> AbstractContextManager[Any]:
    return nullcontext() if pointer is None else torch.cuda.stream(torch.cuda.ExternalStream(pointer))


@lru_cache(2)
def _rebuilt(token_bytes: tuple[bytes, ...], eos: tuple[int, ...], special: frozenset[int]) -> Vocabulary:
    return Vocabulary(token_bytes, eos_token_ids=eos, special_token_ids=special)
