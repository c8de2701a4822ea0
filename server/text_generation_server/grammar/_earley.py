"""The general engine: llguidance, an Earley parser over a lazily built lexer."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ._errors import GrammarError
from ._matcher import Cursor
from ._tokens import Bitmask, Tokens

_T = TypeVar("_T")

# Costs are llguidance's own estimates. Each of the two step limits is worth up to 0.3 s for one mask.
_LIMITS = LLParserLimits(
    max_grammar_size=2_000_000,  # symbols
    initial_lexer_fuel=10_000_000,  # 50,000 a millisecond
    step_lexer_fuel=4_000_000,  # 14,000 a millisecond
    step_max_items=5_000_000,  # 20,000 a millisecond
    max_items_in_row=50_000,
    max_lexer_states=100_000,  # 1 to 2 kB each
    verbose_errors=False,
)

# Left to itself, llguidance narrows a mask to one tokenization of forced text.
_EXACT_MASKS = '%llguidance {"no_forcing": true}\n'

# llguidance recurses along chains of rules, references and properties, and a stack overflow would end
# the process. A long source is compiled on a thread whose stack grows with it; only used pages count.
_LONG_SOURCE = 8192  # characters
_STACK_PER_CHARACTER = 512
_MAX_STACK = 2**29
_STACK_SIZE_LOCK = threading.Lock()

_EXPLANATIONS = {
    "oneOf constraints": (
        '"oneOf" is supported only when its options differ in type, or in a required string constant; '
        'use "anyOf"'
    ),
    "are not disjoint": 'patterns of "patternProperties" that can match the same key are not supported',
    "circular references": 'a recursive "$ref" is not supported beside other keywords, in "allOf" or "oneOf"',
    "min/maxProperties": (
        '"minProperties" and "maxProperties" are supported only when all "properties" are "required"'
    ),
    "Regex is empty": 'the schema is unsatisfiable: no string fits all of its "pattern", "format" and length',
    "Unable to determine if regex": 'a "pattern" is too complex to combine with a "format" or a length',
    "NoExtensionBias": "the grammar has reached a point where no token of this vocabulary can follow",
}


class EarleyEngine:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokenizer(tokens)), eos_token=list(tokens.eos))

    def compile(self, rules: str) -> Callable[[], Cursor]:
        """`rules` is in llguidance's syntax, so a client's text must reach it only in escaped form."""
        program = _Program(self._tokenizer, _EXACT_MASKS + rules)
        # A grammar that can't even start is refused now, and the first mask finds a warm lexer.
        first = program.start.deep_copy()
        first.compute_bitmask()
        if first.is_error():
            raise _failure(first)
        return lambda: _EarleyCursor(program)


class _Tokenizer:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: Tokens) -> None:
        self.eos_token_id = tokens.eos[0]
        self.special_token_ids = list(tokens.eos)
        self.tokens = tokens.text
        self._spell = tokens.spell

    def __call__(self, data: bytes) -> list[int]:
        return self._spell(data)


class _Program:
    """A parser at the start of the text. Its copies share one lexer, and so what it has learnt."""

    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self.start = self.build()

    def build(self) -> LLMatcher:
        def parse() -> LLMatcher:
            return LLMatcher(self._tokenizer, self._source, log_level=0, limits=_LIMITS)  # drops the GIL

        size = len(self._source)
        parser = _with_stack(size * _STACK_PER_CHARACTER, parse) if size > _LONG_SOURCE else parse()
        if parser.is_error():
            raise _failure(parser)
        if warnings := parser.get_grammar_warnings():  # each one says that something is not enforced
            raise GrammarError(f"the grammar can't be enforced exactly: {warnings[0]}")
        return parser


class _EarleyCursor:
    __slots__ = ("_history", "_origin", "_parser", "_program")

    def __init__(self, program: _Program) -> None:
        self._program = program
        self._origin = program.start
        self._parser = self._origin.deep_copy()
        self._history: list[int] = []

    def fill(self, row: Bitmask) -> None:
        try:
            self._run(LLMatcher.unsafe_compute_mask_ptr, row.ctypes.data, row.nbytes)
        except GrammarError:
            row.fill(0)  # a failed parser writes a mask that allows EOS
            raise

    def count_valid(self, tokens: list[int]) -> int:
        return self._run(LLMatcher.validate_tokens, tokens)

    def advance(self, tokens: list[int]) -> None:
        self._run(LLMatcher.consume_tokens, tokens)
        self._history += tokens

    def retreat(self, count: int) -> None:
        del self._history[len(self._history) - count :]
        if not self._parser.rollback(count):
            self._replay(self._program.build())

    def is_complete(self) -> bool:
        return self._run(LLMatcher.is_accepting)

    def forced_bytes(self) -> bytes:
        return self._run(LLMatcher.compute_ff_bytes)

    def copy(self) -> Cursor:
        twin = _EarleyCursor.__new__(_EarleyCursor)
        twin._program, twin._origin = self._program, self._origin
        twin._parser, twin._history = self._parser.deep_copy(), self._history.copy()
        return twin

    def _run(self, method: Callable[..., _T], *arguments: object) -> _T:
        """Call the parser, which never raises: it answers as if the text could end, and notes an error.

        A shared lexer stays failed once any request has exhausted it. So a failure moves everyone else
        to a new lexer, and counts as this request's own only if it repeats on a private one.
        """
        if self._origin is not self._program.start:
            self._replay(self._program.start.deep_copy())
        result = method(self._parser, *arguments)
        if self._parser.is_error():
            self._program.start = self._program.build()
            self._replay(self._program.build())
            result = method(self._parser, *arguments)
            if self._parser.is_error():
                raise _failure(self._parser)
        return result

    def _replay(self, parser: LLMatcher) -> None:
        self._origin, self._parser = self._program.start, parser
        for token in self._history:
            parser.consume_token(token)


def _with_stack(size: int, job: Callable[[], _T]) -> _T:
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(min(size, _MAX_STACK) // 2**20 * 2**20 + 2**23)
            try:
                result = pool.submit(job)
            finally:
                threading.stack_size(usual)
        return result.result()


def _failure(parser: LLMatcher) -> GrammarError:
    """llguidance's error, without its listing of a source that the client never wrote."""
    lines = re.split(r"\n *(?:\d+ \||<non-verbose|while processing)", parser.get_error(), maxsplit=1)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(lines.split()))
    for symptom, explanation in _EXPLANATIONS.items():
        if symptom in message:
            return GrammarError(explanation)
    if re.search("fuel|too (many|big|large|complex)|max is|limit", message, re.IGNORECASE):
        message = f"the grammar needs too much work; make it smaller or less ambiguous ({message[:200]})"
    return GrammarError(message[:300])
