"""llguidance's lexers, which a grammar's requests share: their limits, their size and their replacement."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import thread_time
from typing import NamedTuple, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from .._allowance import excuse
from .._errors import GrammarError
from .._tokenizer.token_index import tokens_in

_T = TypeVar("_T")


class Limits(NamedTuple):
    """The first two are for one mask and the calls up to the next."""

    fuel: int  # of the lexer: 14,000 to 70,000 a millisecond, and about a byte each
    items: int  # of the parser: 20,000 a millisecond
    row: int  # items after one lexeme
    states: int = 100_000  # of the lexer, 0.4 to 2 kB each
    retries: tuple[int, ...] = ()  # the states of each new lexer on which a call is tried again


class OverLimit(GrammarError):
    """The grammar needs more work than its `Limits` allow."""


TOO_MUCH_WORK = "the grammar needs too much work; make it smaller or less ambiguous"
_TOO_INTRICATE = "the grammar needs too much work; give its patterns fewer look-aheads or lower counts"
_OVER_A_LIMIT = re.compile("fuel|too (many|big|large|complex)|max is|limit", re.IGNORECASE)
_EXPLANATIONS = {
    "u16::MAX": "the grammar is too large: it needs more than 65,000 parser symbols; use fewer rules",
    "Unable to determine if regex": 'a "pattern" is too complex to combine with a "format" or a length',
    "NoExtensionBias": "the grammar has reached a point where no token of this vocabulary can follow",
}

# llguidance doesn't say how large a lexer has grown, but growing takes time. These estimates are in bytes,
# from the upper end of what was measured.
_BASE_BYTES = 100_000
_BYTES_PER_CHARACTER = 130  # of the source; 30 is common
_BYTES_PER_STATE = 1000
_STATES_PER_SECOND = 250_000  # while masks build them
_EXPRESSIONS_PER_SECOND = 40_000_000  # bytes that a hard mask adds beside its states
_HARD_MASK = 0.1  # seconds
_MAX_EXPRESSIONS = 400_000_000  # bytes; no limit of llguidance's adds them up, so then a lexer is replaced

# Left to itself, llguidance narrows a mask to one tokenization of forced text.
_EXACT_MASKS = '%llguidance {"no_forcing": true}\n'

# llguidance recurses along chains of rules, references and properties, and a stack overflow would end
# the process. A long source is compiled on a thread whose stack grows with it; only used pages count.
_LONG_SOURCE = 8192  # characters
_STACK_PER_CHARACTER = 512
MAX_STACK = 2**29
_STACK_SIZE_LOCK = threading.Lock()


class Lexer:
    """A parser at the start of the text. Its copies share one lexer, and so what it has learnt.

    A lexer that has run into a limit stays failed for all of them.
    """

    def __init__(self, start: LLMatcher, tokenizer: LLTokenizer, max_states: int) -> None:
        self.start = start
        self.max_states = max_states
        self.spent = False
        self.states = self.expressions = 0.0  # estimates: a number, and bytes
        # A grammar that can't even start is refused now, and the first mask finds a warm lexer.
        first, began = start.deep_copy(), thread_time()
        mask = first.compute_bitmask()
        if first.is_error():
            raise failure(first.get_error())
        self.grow(thread_time() - began)
        allowed = tokens_in(np.frombuffer(mask, np.int32))[: len(tokenizer.eos_tokens) + 1].tolist()
        self._opening = [token for token in allowed if token not in tokenizer.eos_tokens][:1]

    def has_failed(self) -> bool:
        """Most calls don't report it. They find that every token is refused."""
        return self.start.validate_tokens(self._opening) < len(self._opening)

    def refuel(self) -> str:
        """Only a mask renews the fuel, and the first is quick. Returns the error, if the lexer has one."""
        first = self.start.deep_copy()
        first.compute_bitmask()
        return first.get_error()

    def grow(self, seconds: float) -> None:
        self.states = min(self.states + seconds * _STATES_PER_SECOND, self.max_states)
        if seconds > _HARD_MASK:
            self.expressions += seconds * _EXPRESSIONS_PER_SECOND
            self.spent |= self.expressions > _MAX_EXPRESSIONS


class Program:
    """Keeps a grammar supplied with a lexer that works.

    Hold `lock` to use it or any of its parsers. llguidance takes turns anyway; this tells whose call failed.
    """

    def __init__(
        self, tokenizer: LLTokenizer, rules: str, limits: Limits, charge: Callable[[int], None]
    ) -> None:
        self.limits = limits
        self.lock = threading.Lock()
        self._tokenizer = tokenizer
        self._source = _EXACT_MASKS + rules
        self._charge = charge
        self._charged = 0
        self.renew(limits.states)

    def renew(self, max_states: int) -> None:
        began = thread_time()
        parser = _parser(self._tokenizer, self._source, self.limits._replace(states=max_states))
        if parser.is_error():
            raise failure(parser.get_error())
        if warnings := parser.get_grammar_warnings():  # each one says that something is not enforced
            raise GrammarError(f"the grammar can't be enforced exactly: {warnings[0]}")
        self.lexer = Lexer(parser, self._tokenizer, max_states)
        excuse(thread_time() - began)
        self._account()

    def note_slow_mask(self, seconds: float) -> None:
        self.lexer.grow(seconds)
        self._account()

    def _account(self) -> None:
        growth = int(self.lexer.states * _BYTES_PER_STATE + self.lexer.expressions)
        size = _BASE_BYTES + len(self._source) * _BYTES_PER_CHARACTER + growth
        self._charge(size - self._charged)
        self._charged = size


def failure(error: str) -> GrammarError:
    """llguidance's error, without its listing of a source that the client never wrote."""
    lines = re.split(r"\n *(?:\d+ \||<non-verbose|<backtrace>|while processing)", error, maxsplit=1)[0]
    message = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines.split()))
    for symptom, explanation in _EXPLANATIONS.items():
        if symptom in message:
            return GrammarError(explanation)
    if _OVER_A_LIMIT.search(message):
        return OverLimit(_TOO_INTRICATE if re.search("lexer|fuel", message) else TOO_MUCH_WORK)
    return GrammarError(message[:300])


def _parser(tokenizer: LLTokenizer, source: str, limits: Limits) -> LLMatcher:
    native = LLParserLimits(
        max_grammar_size=2_000_000,  # symbols
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=limits.fuel,
        step_max_items=limits.items,
        max_items_in_row=limits.row,
        max_lexer_states=limits.states,
        verbose_errors=False,
    )

    def parse() -> LLMatcher:
        return LLMatcher(tokenizer, source, log_level=0, limits=native)  # drops the GIL

    return _with_stack(len(source) * _STACK_PER_CHARACTER, parse) if len(source) > _LONG_SOURCE else parse()


def _with_stack(size: int, job: Callable[[], _T]) -> _T:
    with ThreadPoolExecutor(1, "grammar") as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(min(size, MAX_STACK) // 2**20 * 2**20 + 2**23)
            try:
                result = pool.submit(job)
            finally:
                threading.stack_size(usual)
        return result.result()
