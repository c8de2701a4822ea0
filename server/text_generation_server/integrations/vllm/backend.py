"""A structured-output backend, which vLLM's scheduler asks for bitmasks."""

import json
import logging
from collections.abc import Collection
from typing import Any

import torch
from vllm.v1.structured_output.backend_types import (
    StructuredOutputBackend,
    StructuredOutputGrammar,
    StructuredOutputOptions,
)

from text_generation_proto.schemas import with_standard_schema
from text_generation_server.grammar import Grammar, GrammarError, Vocabulary, compile_grammar
from text_generation_server.grammar.internal import token_index

from ._model import model_vocabulary

__all__ = ["GrammarBackend"]

_logger = logging.getLogger(__name__)


class GrammarBackend(StructuredOutputBackend):  # type: ignore[misc]
    """Compiles a request's `structured_outputs`. Each grammar is for one thread at a time."""

    def __init__(self, vllm_config: Any, tokenizer: Any, vocab_size: int) -> None:
        super().__init__(vllm_config, tokenizer, vocab_size)
        self._vocabulary = model_vocabulary(vllm_config.model_config, tokenizer, vocab_size)

    def compile_grammar(
        self, request_type: StructuredOutputOptions, grammar_spec: str, stop_token_ids: set[int] | None = None
    ) -> StructuredOutputGrammar:
        grammar = compile_grammar(self._form(request_type, grammar_spec), self._vocabulary)
        return _RequestGrammar(grammar, self._vocabulary, stop_token_ids or ())

    def allocate_token_bitmask(self, max_num_seqs: int) -> torch.Tensor:
        return torch.full((max_num_seqs, token_index(self._vocabulary).words), -1, dtype=torch.int32)

    def destroy(self) -> None:
        """It holds nothing but memory."""

    def _form(self, request_type: StructuredOutputOptions, spec: str) -> dict[str, Any]:
        compact = self.vllm_config.structured_outputs_config.disable_any_whitespace
        as_json = {"type": "json", "whitespace": "compact" if compact else "spaced"}
        match request_type:
            case StructuredOutputOptions.JSON:
                form = {**as_json, "value": spec, "extra_keys": False, "check_keywords": True}
                return with_standard_schema(form)
            case StructuredOutputOptions.JSON_OBJECT:
                return {**as_json, "value": {"type": "object"}}
            case StructuredOutputOptions.REGEX:
                return {"type": "regex", "value": spec}
            case StructuredOutputOptions.CHOICE:
                return {"type": "choice", "value": json.loads(spec)}
            case StructuredOutputOptions.GRAMMAR:
                return {"type": "ebnf", "value": spec}
        raise GrammarError(f"{request_type.name.lower()} is not supported; use json, regex, choice, grammar")


class _RequestGrammar(StructuredOutputGrammar):  # type: ignore[misc]
    """An exception from these methods would stop the engine. So a matcher that fails accepts no more
    tokens, and vLLM ends its request with an error.
    """

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, stops: Collection[int]) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher()
        self._tokens = token_index(vocabulary)
        # The request's own stop tokens stand for EOS, even those that the grammar could take as text.
        self._stops = {token for token in stops if 0 <= token < vocabulary.size} - set(self._tokens.eos)
        self._stop_mask = self._tokens.mask_of(list(self._stops))
        self._failed = False

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        try:
            return not self._failed and self._matcher.accept_tokens(self._with_eos(tokens))
        except GrammarError as error:
            self._fail(error)
            return False

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        try:
            return [] if self._failed else tokens[: self._matcher.validate_tokens(self._with_eos(tokens))]
        except GrammarError as error:
            self._fail(error)
            return []

    def rollback(self, num_tokens: int) -> None:
        try:
            self._matcher.rollback(num_tokens)
        except GrammarError as error:
            self._fail(error)

    def fill_bitmask(self, bitmask: torch.Tensor, batch_index: int) -> None:
        row = bitmask[batch_index].numpy()
        try:
            self._matcher.fill_bitmask(row)
            if self._stops and self._matcher.is_complete():
                row |= self._stop_mask
            elif self._stops:
                row &= ~self._stop_mask
                if not row.any():
                    raise GrammarError("only stop tokens can continue the answer")
        except GrammarError as error:
            self._fail(error)
        if self._failed:
            row[:] = self._tokens.eos_mask

    def is_terminated(self) -> bool:
        return self._matcher.is_terminated()

    def reset(self) -> None:
        self._matcher = self._grammar.matcher()
        self._failed = False

    def _with_eos(self, tokens: list[int]) -> list[int]:
        return [self._tokens.eos[0] if token in self._stops else token for token in tokens]

    def _fail(self, error: GrammarError) -> None:
        _logger.error("A request's grammar failed: %s", error)
        self._failed = True
