"""Our grammar engine and bare llguidance behind one interface, for the JSON Schema benchmarks."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import llguidance.hf
import numpy as np
from llguidance import LLMatcher
from transformers import AutoTokenizer

from benchmarks.workloads import DEFAULT_MODEL
from text_generation_server.grammar import GrammarError, Vocabulary, compile_grammar


class Run(NamedTuple):
    """One pass over one instance."""

    fill: Callable[[], object]  # writes the mask to `Engines.row`
    accept: Callable[[int], object]
    validate: Callable[[list[int]], int]


class Engines:
    def __init__(self, key_order: str | None = None) -> None:
        self._key_order = key_order
        self._tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
        self._vocabulary = Vocabulary.from_tokenizer(self._tokenizer)
        self._bare_tokenizer = llguidance.hf.from_tokenizer(self._tokenizer)
        self.row = np.zeros((self._vocabulary.size + 31) // 32, np.int32)
        self.compilers = {"ours": self._ours, "llguidance": self._bare}
        for compiler in self.compilers.values():  # what is built once for a vocabulary is not timed
            compiler({"type": "object", "title": "warm-up"})().fill()

    def tokens(self, data: Any) -> list[int]:
        text = json.dumps(data, ensure_ascii=False).encode(errors="backslashreplace").decode()
        ids = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [*ids["input_ids"], self._tokenizer.eos_token_id]

    def _ours(self, schema: Any) -> Callable[[], Run]:
        grammar = compile_grammar(
            {"type": "json", "value": schema, "key_order": self._key_order}, self._vocabulary
        )

        def start() -> Run:
            matcher, row = grammar.matcher(), self.row
            return Run(
                lambda: matcher.fill_bitmask(row),
                lambda token: matcher.accept_tokens([token]),
                matcher.validate_tokens,
            )

        return start

    def _bare(self, schema: Any) -> Callable[[], Run]:
        try:
            source = LLMatcher.grammar_from_json_schema(json.dumps(schema))
        except ValueError as error:
            raise GrammarError(str(error)) from None
        first = LLMatcher(self._bare_tokenizer, source, log_level=0)
        if first.is_error():
            raise GrammarError(first.get_error())

        def start() -> Run:
            matcher, address, size = first.deep_copy(), self.row.ctypes.data, self.row.nbytes
            return Run(
                lambda: matcher.unsafe_compute_mask_ptr(address, size),
                matcher.consume_token,
                matcher.validate_tokens,
            )

        return start
