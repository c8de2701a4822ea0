"""Requests with a grammar in vLLM's worker, where an exception would stop the engine.

A logits processor can't end a request with an error either. All it can do is choose the tokens, so a request
that fails is made to write why, and then EOS.
"""

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config

from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.grammar.internal import token_index
from text_generation_server.integrations._answer_state import AnswerState, StateCache
from text_generation_server.integrations._constraint import read_constraint
from text_generation_server.sampling.steering import Scores

from ._admission import SALT_KEY, grammar_of
from ._model import model_vocabulary

logger = logging.getLogger(__name__)

_COMPILING = 4  # threads, so that a long prompt's slow grammar holds up no other
_FAILURES_KEPT = 1024  # each is about 50 tokens


class _Failure(NamedTuple):
    start: int  # tokens of the answer before the notice
    digest: int  # of those tokens and the request's parameters
    notice: list[int]


class Requests:
    """What the requests of one engine share."""

    def __init__(self, config: VllmConfig) -> None:
        model = config.model_config
        if config.speculative_config is not None:
            raise ValueError("GrammarLogitsProcessor does not support speculative decoding")
        if model.is_diffusion:
            raise ValueError("GrammarLogitsProcessor does not support diffusion models")
        self._model = model
        tokenizer = cached_tokenizer_from_config(model)
        self._vocabulary = model_vocabulary(model, tokenizer, model.get_vocab_size())
        self._compiler = ThreadPoolExecutor(_COMPILING, "grammar")
        self._failures: deque[_Failure] = deque(maxlen=_FAILURES_KEPT)

    def admit(self, params: SamplingParams, prompt_length: int) -> "Request | None":
        """None for a plain request. Otherwise its grammar compiles while the model reads the prompt."""
        if (grammar := grammar_of(params)) is None:
            return None
        room = self._model.max_model_len - prompt_length
        salt = str(params.extra_args.get(SALT_KEY, ""))
        cache = self._compiler.submit(self._start, grammar, salt, min(params.max_tokens or room, room))
        return Request(params, cache, self._vocabulary, self._failures)

    def _start(self, grammar: object, salt: str, budget: int) -> StateCache:
        constraint = read_constraint(grammar).salted(salt)
        return StateCache(AnswerState.start(constraint, self._vocabulary, budget), capacity=2)


class Request:
    """One sequence, from when it enters the batch. After preemption it enters as a new one, with tokens."""

    def __init__(
        self,
        params: SamplingParams,
        cache: Future[StateCache],
        vocabulary: Vocabulary,
        failures: deque[_Failure],
    ) -> None:
        self._params = params
        self._cache = cache
        self._tokens = token_index(vocabulary)
        self._stops = sorted(set(params.stop_token_ids or ()) - set(vocabulary.eos_token_ids))
        self._failures = failures
        self._failure: _Failure | None = None
        self._is_new = True

    def restrict(self, output: Sequence[int], scores: Scores) -> None:
        """Leaves the scores of the tokens that may follow `output`."""
        if self._is_new:
            self._is_new, self._failure = False, self._earlier_failure(output)
        if self._failure is None:
            try:
                return self._follow_grammar(output, scores)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # a panic in an engine's Rust is no Exception
                self._failure = self._fail(output, error)
        rest = self._failure.notice[max(len(output) - self._failure.start, 0) :]
        _force(rest[0] if rest else self._tokens.eos[0], scores)

    def _follow_grammar(self, output: Sequence[int], scores: Scores) -> None:
        if output and output[-1] in self._stops:  # async scheduling runs one step past the end
            return _force(self._tokens.eos[0], scores)
        if output and output[-1] < 0:
            raise GrammarError("vLLM gave a placeholder for the last token")
        state = self._cache.result().at(output)
        if state.lost:
            raise GrammarError("vLLM chose a token that the grammar forbids")
        if not self._stops:
            return state.restrict(scores)
        # A stop token ends the text, so it may come exactly where EOS may.
        ending = scores[self._stops] if state.complete else -np.inf
        scores[self._stops] = -np.inf
        state.restrict(scores)
        scores[self._stops] = ending
        if not scores.max() > -np.inf:
            raise GrammarError("only stop_token_ids can continue the answer")

    def _fail(self, output: Sequence[int], error: BaseException) -> _Failure:
        expected = isinstance(error, ValueError)
        logger.error("A request's grammar failed: %s", error, exc_info=not expected)
        notice = f"[grammar error: {error if expected else type(error).__name__}]"
        tokens = self._tokens.spell(notice.encode("ascii", "backslashreplace"))
        self._failures.append(failure := _Failure(len(output), self._digest(output), tokens))
        return failure

    def _earlier_failure(self, output: Sequence[int]) -> _Failure | None:
        """The one whose notice was being written at preemption: a grammar might take that for its text."""
        for failure in self._failures if output else ():
            written = list(output[failure.start :])
            begun = written and written == failure.notice[: len(written)]
            if begun and failure.digest == self._digest(output[: failure.start]):
                return failure
        return None

    def _digest(self, output: Sequence[int]) -> int:
        return hash((repr(self._params), *output))


def mask_rows(logits: torch.Tensor, rows: Mapping[int, tuple[Request, list[int]]]) -> None:
    """Edits the given rows, each of a request after its tokens. They visit the host in one copy."""
    if not rows:
        return
    chosen = list(rows)
    scores = logits[chosen].to("cpu", torch.float32)
    for (request, output), row in zip(rows.values(), scores.numpy(), strict=True):
        request.restrict(output, row)
    logits[chosen] = scores.to(logits)


def _force(token: int, scores: Scores) -> None:
    scores[:] = -np.inf
    scores[token] = 0
