"""Grammars in transformers' `generate` and pipelines. See docs/integrations.md."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import LogitsProcessor

from text_generation_server.grammar import Vocabulary
from text_generation_server.grammar.internal import token_index
from text_generation_server.integrations._answer_state import AnswerState, StateCache
from text_generation_server.integrations._constraint import read_constraint
from text_generation_server.integrations._prompt_tracker import Ids, PromptTracker
from text_generation_server.integrations._vocabularies import narrowed, vocabulary_of

__all__ = ["GrammarLogitsProcessor", "prefix_allowed_tokens_fn"]

_BEAMS = 16  # that states are kept for, where the real number is not told


class GrammarLogitsProcessor(LogitsProcessor):
    """Keeps every row of `generate` inside a grammar. It can be reused, by one thread at a time.

    Args:
        grammar: what `/generate` takes as `grammar`, a pydantic model, or a list of tools.
        tokenizer: a fast tokenizer, or a multimodal processor that holds one.
        max_new_tokens: the number that `generate` gets. Only `"on_length": "close"` needs it.
        eos_token_ids: where `generate` stops, if not at the model's own end tokens.

    Raises GrammarError if the grammar can't be enforced exactly with this tokenizer.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        grammar: object,
        tokenizer: Any,
        *,
        max_new_tokens: int | None = None,
        eos_token_ids: int | Iterable[int] | None = None,
    ) -> None:
        self._answers = _Answers(grammar, tokenizer, max_new_tokens, eos_token_ids)
        self._prompts = PromptTracker(repeats=True)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._answers.narrow(scores.shape[-1])
        ids = input_ids.numpy(force=True)
        states = self._answers.states(ids, self._prompts.width(ids), len(ids))
        edited = scores.detach().to("cpu", torch.float32, copy=True)  # callers use `scores` again
        for state, row in zip(states, edited.numpy(), strict=True):
            state.restrict(row)
        return edited.to(scores)

    def reset(self) -> None:
        """Start a new answer. Only a prompt that could be a step of the last one needs this."""
        self._prompts.reset()


def prefix_allowed_tokens_fn(
    grammar: object,
    tokenizer: Any,
    *,
    max_new_tokens: int | None = None,
    eos_token_ids: int | Iterable[int] | None = None,
) -> Callable[[int, torch.Tensor], list[int]]:
    """As GrammarLogitsProcessor, for the argument of `generate` that has this name. It is slower."""
    answers = _Answers(grammar, tokenizer, max_new_tokens, eos_token_ids)
    prompts: defaultdict[int, PromptTracker] = defaultdict(lambda: PromptTracker(repeats=True))

    def allowed(batch_id: int, sent: torch.Tensor) -> list[int]:
        ids = sent.numpy(force=True)[None]
        (state,) = answers.states(ids, prompts[batch_id].width(ids), len(prompts) * _BEAMS)
        return state.allowed()

    return allowed


class _Answers:
    """Finds the state of each row.

    SentencePiece starts a text with a space, which decoding drops. An answer with no text before it, as an
    encoder-decoder model writes, is therefore one space and then the grammar's text.

    A token that the grammar forbids was not drawn under it, so it ends a new prompt, and an answer starts
    there. The only other rows with such a token are dead beams and drafts that will be dropped.
    """

    def __init__(
        self, grammar: object, tokenizer: Any, budget: int | None, eos: int | Iterable[int] | None
    ) -> None:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self._constraint, self._budget = read_constraint(grammar), budget
        self._begin(vocabulary_of(tokenizer, eos))
        spaced = token_index(self._vocabulary).extending(b" ").tolist()[-1:]
        self._drops_a_space = bool(spaced) and not tokenizer.backend_tokenizer.decode(spaced).startswith(" ")

    def narrow(self, logits: int) -> None:
        if (vocabulary := narrowed(self._vocabulary, logits)) is not self._vocabulary:
            self._begin(vocabulary)

    def states(self, ids: Ids, width: int, rows_at_once: int) -> list[AnswerState]:
        states = []
        for row in ids:
            cache = self._cache(spaced=self._drops_a_space and self._has_no_text(row[:width]))
            cache.capacity = max(cache.capacity, 2 * rows_at_once)
            states.append(cache.at(row[width:].tolist()))
        return states

    def _begin(self, vocabulary: Vocabulary) -> None:
        self._start = AnswerState.start(self._constraint, vocabulary, self._budget)
        self._vocabulary = vocabulary
        self._plain = StateCache(self._start, restart=self._start)
        self._spaced: StateCache | None = None

    def _cache(self, spaced: bool) -> StateCache:
        if not spaced:
            return self._plain
        if self._spaced is None:
            start = AnswerState.start(self._constraint.after_a_space(), self._vocabulary, self._budget)
            self._spaced = StateCache(start, restart=self._start)
        return self._spaced

    def _has_no_text(self, prompt: Ids) -> bool:
        return all(token in self._vocabulary.special_token_ids for token in prompt[::-1])
