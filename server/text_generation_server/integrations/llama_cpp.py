"""Grammars in llama-cpp-python, with NumPy alone. See docs/integrations.md."""

import ctypes
import logging
from typing import Any
from weakref import WeakKeyDictionary

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from text_generation_server.grammar import Vocabulary
from text_generation_server.integrations._answer_state import AnswerState, StateCache
from text_generation_server.integrations._constraint import read_constraint
from text_generation_server.integrations._prompt_tracker import PromptTracker
from text_generation_server.sampling.steering import Scores

__all__ = ["GrammarLogitsProcessor"]

_logger = logging.getLogger(__name__)

_VOCABULARIES: WeakKeyDictionary[Any, Vocabulary] = WeakKeyDictionary()


class GrammarLogitsProcessor:
    """Keeps a completion inside a grammar. It can be reused, by one thread at a time.

    Args:
        grammar: what `/generate` takes as `grammar`, a pydantic model, or a list of tools.
        llama: the `llama_cpp.Llama` that generates.
        max_tokens: the number that the completion gets. Only `"on_length": "close"` needs it.

    Raises GrammarError if the grammar can't be enforced exactly with this model's tokens.
    """

    def __init__(self, grammar: object, llama: Any, *, max_tokens: int | None = None) -> None:
        if llama.draft_model is not None:
            raise ValueError("a draft model shows unverified tokens to a logits processor; drop draft_model")
        constraint = read_constraint(grammar)
        if llama not in _VOCABULARIES:
            _VOCABULARIES[llama] = _read_vocabulary(llama)
        self._eos = list(_VOCABULARIES[llama].eos_token_ids)
        self._cache = StateCache(AnswerState.start(constraint, _VOCABULARIES[llama], max_tokens))
        self._prompts = PromptTracker(repeats=False)
        self._error: BaseException | None = None

    def __call__(self, input_ids: NDArray[np.intc], scores: Scores) -> Scores:
        # This runs in a ctypes callback, which drops any exception and samples from the scores as they are.
        try:
            if input_ids[-1] in self._eos:  # the host stops there, so this is a prompt
                self._prompts.reset()
            generated = input_ids[self._prompts.width(input_ids[None]) :].tolist()
            if not generated:
                self._error = None
            if self._error is None:
                if (state := self._cache.at(generated)).lost:
                    raise ValueError(
                        "a token that the grammar forbids came: put this processor last, "
                        "and call reset() before a prompt that goes on from the last answer"
                    )
                edited = np.array(scores, np.float32)  # they are a strided view
                state.restrict(edited)
                return edited
        except BaseException as error:  # Ctrl-C too
            self._error = error
            _logger.error("The grammar failed, so the answer ends here: %r", error)
        ending = np.full(len(scores), -np.inf, np.float32)
        ending[[token for token in self._eos if token < len(scores)]] = 0
        return ending

    def raise_if_failed(self) -> None:
        """Raises what ended the last answer early, which llama-cpp-python would have dropped."""
        if self._error is not None:
            raise self._error

    def reset(self) -> None:
        """Start a new answer. Only a prompt that is one token past the last step needs this."""
        self._prompts.reset()


def _read_vocabulary(llama: Any) -> Vocabulary:
    vocab = llama_cpp.llama_model_get_vocab(llama.model)
    tokens = range(llama.n_vocab())
    buffer = ctypes.create_string_buffer(64)

    def piece(token: int) -> bytes:
        nonlocal buffer
        while (size := llama_cpp.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)) < 0:
            buffer = ctypes.create_string_buffer(-size)
        return buffer.raw[:size]

    hidden = (
        llama_cpp.LLAMA_TOKEN_ATTR_CONTROL
        | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        | llama_cpp.LLAMA_TOKEN_ATTR_UNUSED
    )
    return Vocabulary(
        [piece(token) for token in tokens],
        eos_token_ids=[token for token in tokens if llama_cpp.llama_vocab_is_eog(vocab, token)],
        special_token_ids=[each for each in tokens if llama_cpp.llama_vocab_get_attr(vocab, each) & hidden],
    )
