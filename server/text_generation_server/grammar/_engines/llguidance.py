"""The general engine: llguidance, an Earley parser over a lazily built lexer."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import addressof, c_char
from time import thread_time
from typing import Self, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from .._allowance import TooSlow, check, excuse
from .._errors import GrammarError
from .._tokenizer.token_index import Bitmask, TokenIndex, tokens_in
from .cursor import Cursor
from .shared_parser import SharedParser
from .trail import NO_TRAIL, extended, route, shortened

_T = TypeVar("_T")


def _limits(step_lexer_fuel: int) -> LLParserLimits:
    """Costs are llguidance's own estimates. Each of the two step limits is worth up to 0.6 s for one mask."""
    return LLParserLimits(
        max_grammar_size=2_000_000,  # symbols
        initial_lexer_fuel=10_000_000,  # 50,000 a millisecond
        step_lexer_fuel=step_lexer_fuel,  # 14,000 a millisecond
        step_max_items=5_000_000,  # 20,000 a millisecond
        max_items_in_row=50_000,
        max_lexer_states=100_000,  # 0.4 to 2 kB each
        verbose_errors=False,
    )


_LIMITS = _limits(8_000_000)
_REHEARSAL_LIMITS = _limits(5_000_000)  # an answer may find a harder way
_REHEARSED_MASKS = 6
# All calls but a mask hold the GIL. A *paced* grammar keeps each to about 15 ms, or raises TooSlow.
_PACED_LIMITS = LLParserLimits(
    max_grammar_size=_LIMITS.max_grammar_size,
    initial_lexer_fuel=_LIMITS.initial_lexer_fuel,
    step_lexer_fuel=200_000,
    step_max_items=200_000,
    max_items_in_row=4000,
    max_lexer_states=_LIMITS.max_lexer_states,
    verbose_errors=False,
)
_PACED_BYTES = 32  # of the tokens in one call, as no limit counts the items that those take
_EXCUSED_MASK = 0.004  # seconds; a slower mask warns that the calls after it will be slow too
_TOKENS_PER_MASK = 256  # in a long run of them, as only a mask renews the lexer's fuel

# Those limits miss the items that an ambiguous grammar derives many times over. That work grows a little
# with each token, so it is enough to end a request after a mask that took too long.
_MAX_MASK_SECONDS = 0.7  # of processor time

_LEXER_FULL = "too many states"
_PARSER_ONLY = re.compile("Too many items|Current row has|NoExtension")  # errors that spare the lexer

# Estimates for the cache, in bytes, from the upper end of what was measured.
_BASE_BYTES = 100_000
_BYTES_PER_CHARACTER = 130  # of the source; 30 is common
_GROWTH_PER_SECOND = 250_000_000  # of a lexer, while it builds the states that masks need
_MAX_GROWTH = 100_000_000  # when it has `max_lexer_states`
_QUICK_MASK = 0.0002  # seconds of a mask that don't count, as a warm lexer may need them too

# Left to itself, llguidance narrows a mask to one tokenization of forced text.
_EXACT_MASKS = '%llguidance {"no_forcing": true}\n'

# llguidance recurses along chains of rules, references and properties, and a stack overflow would end
# the process. A long source is compiled on a thread whose stack grows with it; only used pages count.
_LONG_SOURCE = 8192  # characters
_STACK_PER_CHARACTER = 512
MAX_STACK = 2**29
_STACK_SIZE_LOCK = threading.Lock()

_TOO_MUCH_WORK = "the grammar needs too much work; make it smaller or less ambiguous"
_TOO_INTRICATE = "the grammar needs too much work; give its patterns fewer look-aheads or lower counts"
_OVER_A_LIMIT = re.compile("fuel|too (many|big|large|complex)|max is|limit", re.IGNORECASE)
_EXPLANATIONS = {
    "u16::MAX": "the grammar is too large: it needs more than 65,000 parser symbols; use fewer rules",
    "Unable to determine if regex": 'a "pattern" is too complex to combine with a "format" or a length',
    "NoExtensionBias": "the grammar has reached a point where no token of this vocabulary can follow",
}


class LlguidanceEngine:
    def __init__(self, tokens: TokenIndex) -> None:
        self._tokens = tokens
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokenizer(tokens)), eos_token=list(tokens.eos))

    def compile(
        self, rules: str, charge: Callable[[int], None] = lambda size: None, paced: bool = False
    ) -> Callable[[], Cursor]:
        """`rules` is in llguidance's syntax, so a client's text must reach it only in escaped form.

        `charge` is told of each change in the bytes that the grammar is estimated to hold.
        """
        program = _Program(self._tokenizer, _EXACT_MASKS + rules, charge, paced)
        # A grammar that can't even start is refused now, and the first mask finds a warm lexer.
        first = program.lexer().start.deep_copy()
        start = thread_time()
        mask = first.compute_bitmask()
        if first.is_error():
            raise program.failure(first)
        charge(min(int((thread_time() - start) * _GROWTH_PER_SECOND), _MAX_GROWTH))
        if not paced:
            return lambda: _EarleyCursor(program)
        tokens = self._tokens
        opening = tokens_in(np.frombuffer(mask, np.int32, tokens.words) & ~tokens.eos_mask)[:1].tolist()
        return lambda: _PacedCursor(program, tokens.text, opening)

    def copes(self, rules: str, text: str) -> bool:
        """Whether the first masks along `text`, a match, stay well within the limits on work."""
        parser = _parser(self._tokenizer, _EXACT_MASKS + rules, _REHEARSAL_LIMITS)
        masks = 0
        for char in text:
            if not parser.compute_ff_bytes():
                parser.compute_bitmask()
                masks += 1
            if masks == _REHEARSED_MASKS or not parser.consume_tokens(self._tokens.spell(char.encode())):
                break
        return not _OVER_A_LIMIT.search(parser.get_error())


class _Tokenizer:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: TokenIndex) -> None:
        self.eos_token_id = tokens.eos[0]
        self.special_token_ids = list(tokens.eos)
        self.tokens = tokens.text
        self._spell = tokens.spell

    def __call__(self, data: bytes) -> list[int]:
        return self._spell(data)


class _Lexer:
    """A parser at the start of the text. Its copies share one lexer, and so what it has learnt.

    A lexer that has run into a work limit stays failed for all of them: it is `spent`.
    """

    def __init__(self, start: LLMatcher) -> None:
        self.start = start
        self.spent = False
        self.lock = threading.Lock()  # llguidance takes turns anyway; this tells whose call failed


class _Program:
    """Keeps a grammar supplied with a lexer that works."""

    def __init__(
        self, tokenizer: LLTokenizer, source: str, charge: Callable[[int], None], paced: bool
    ) -> None:
        self._paced = paced
        self._tokenizer = tokenizer
        self._source = source
        self._charge = charge
        self._size = _BASE_BYTES + len(source) * _BYTES_PER_CHARACTER
        self._growth = 0
        self._lock = threading.Lock()
        self._successor: Future[_Lexer] | None = None
        self._lexer = self._build()
        charge(self._size)

    def lexer(self) -> _Lexer:
        with self._lock:
            if self._lexer.spent:
                successor, self._successor = self._successor or self._start_build(), None
                self._lexer = successor.result()
                self._charge(-self._size - self._growth)
                self._growth = 0
            return self._lexer

    def failure(self, parser: LLMatcher) -> Exception:
        return TooSlow() if self._paced and _OVER_A_LIMIT.search(parser.get_error()) else _failure(parser)

    def prepare_successor(self) -> None:
        with self._lock:
            self._successor = self._successor or self._start_build()

    def note_slow_mask(self, seconds: float) -> None:
        """llguidance doesn't say how large a lexer has grown, but growing takes time."""
        with self._lock:
            growth = min(int(seconds * _GROWTH_PER_SECOND), _MAX_GROWTH - self._growth)
            self._growth += growth
        self._charge(growth)
        # A large grammar takes longer to build than a step should wait when its lexer is full.
        if self._growth > _MAX_GROWTH // 16 and len(self._source) > _LONG_SOURCE:
            self.prepare_successor()

    def _start_build(self) -> Future[_Lexer]:
        self._charge(self._size)
        pool = ThreadPoolExecutor(1, "grammar")
        successor = pool.submit(self._build)
        pool.shutdown(wait=False)
        return successor

    def _build(self) -> _Lexer:
        parser = _parser(self._tokenizer, self._source, _PACED_LIMITS if self._paced else _LIMITS)
        if parser.is_error():
            raise _failure(parser)
        if warnings := parser.get_grammar_warnings():  # each one says that something is not enforced
            raise GrammarError(f"the grammar can't be enforced exactly: {warnings[0]}")
        if self._paced:
            parser.deep_copy().compute_bitmask()  # until its first mask, a lexer has the fuel for being built
        return _Lexer(parser)


class _EarleyCursor:
    __slots__ = ("_complete", "_lexer", "_parser", "_program", "_trail")

    def __init__(self, program: _Program) -> None:
        self._program = program
        self._trail = NO_TRAIL  # of tokens
        self._complete: bool | None = None
        self._replay()

    def fill(self, row: Bitmask) -> None:
        start = thread_time()
        try:
            address = addressof(c_char.from_buffer(row))
            self._run(LLMatcher.unsafe_compute_mask_ptr, address, row.nbytes, masking=True)
            if (seconds := thread_time() - start) > _QUICK_MASK:
                excuse(min(seconds, _EXCUSED_MASK))
                self._program.note_slow_mask(seconds - _QUICK_MASK)
                if seconds > _MAX_MASK_SECONDS:
                    raise GrammarError(f"{_TOO_MUCH_WORK} (a mask took more than {_MAX_MASK_SECONDS} s)")
        except GrammarError:
            row.fill(0)  # a failed parser writes a mask that allows EOS
            raise

    def count_valid(self, tokens: list[int]) -> int:
        if len(tokens) <= _TOKENS_PER_MASK:
            return self._run(LLMatcher.validate_tokens, tokens)
        ahead = self.copy()
        for start in range(0, len(tokens), _TOKENS_PER_MASK):
            run = tokens[start : start + _TOKENS_PER_MASK]
            ahead._run(LLMatcher.compute_bitmask, masking=True)
            if (valid := ahead.count_valid(run)) < len(run):
                return start + valid
            ahead.advance(run)
        return len(tokens)

    def advance(self, tokens: list[int]) -> None:
        before, self._trail = self._trail, extended(self._trail, tokens)
        try:
            self._complete = self._run(LLMatcher.is_accepting)
        except GrammarError:
            self._trail = before
            raise

    def retreat(self, count: int) -> None:
        self._trail, self._complete = shortened(self._trail, count), None

    def is_complete(self) -> bool:
        return self._run(LLMatcher.is_accepting) if self._complete is None else self._complete

    def forced_bytes(self) -> bytes:
        return self._run(LLMatcher.compute_ff_bytes)

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin._program, twin._lexer = self._program, self._lexer
        twin._parser, twin._trail, twin._complete = self._parser, self._trail, self._complete
        return twin

    def _run(self, method: Callable[..., _T], *arguments: object, masking: bool = False) -> _T:
        """Call the parser, which never raises: it answers as if the text could end, and notes an error.

        Whoever finds the lexer spent moves to its successor. The call that spent it fails without waiting
        for that, unless the lexer was merely full: other requests may have filled it.
        """
        retried = False
        while True:
            lexer, parser = self._lexer, self._parser
            with lexer.lock:
                if not (lexer.spent or parser.failed):
                    if parser.at is not self._trail:
                        parser = self._parser = parser.moved_to(self._trail)
                    if masking:
                        parser.prepare_mask()
                    result = method(parser.matcher, *arguments)
                    if not parser.matcher.is_error():
                        return result
                    error, parser.failed = parser.matcher.get_error(), True
                    if not _PARSER_ONLY.search(error):
                        lexer.spent = True
                        self._program.prepare_successor()
                    if retried or _LEXER_FULL not in error:
                        raise self._program.failure(parser.matcher)
                    retried = True
            self._replay()

    def _replay(self) -> None:
        self._lexer = self._program.lexer()
        matcher = self._lexer.start.deep_copy()
        for count, token in enumerate(route(NO_TRAIL, self._trail)[1], 1):
            check()
            with self._lexer.lock:
                matcher.consume_token(token)
                if count % _TOKENS_PER_MASK == 0:
                    matcher.compute_bitmask()
        self._parser = SharedParser(matcher, self._trail, self._trail)


class _PacedCursor(_EarleyCursor):
    """Gives the answers of a cursor with the usual limits, or raises TooSlow."""

    __slots__ = ("_opening", "_text")

    def __init__(self, program: _Program, text: list[bytes], opening: list[int]) -> None:
        """The grammar's text may begin with `opening`."""
        self._text, self._opening = text, opening
        super().__init__(program)

    def count_valid(self, tokens: list[int]) -> int:
        if len(tokens) < 2 or sum(len(self._text[token]) for token in tokens) <= _PACED_BYTES:
            return super().count_valid(tokens)
        ahead = self.copy()
        for valid, token in enumerate(tokens):
            if valid and not valid % _TOKENS_PER_MASK:
                ahead._run(LLMatcher.compute_bitmask, masking=True)
            if not ahead.count_valid([token]):
                return valid
            ahead.advance([token])
        return len(tokens)

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            super().advance([token])

    def forced_bytes(self) -> bytes:
        if forced := super().forced_bytes():
            self._run(LLMatcher.compute_bitmask, masking=True)  # it reports a limit that has cut them short
        return forced

    def copy(self) -> Self:
        twin = super().copy()
        twin._text, twin._opening = self._text, self._opening
        return twin

    def _run(self, method: Callable[..., _T], *arguments: object, masking: bool = False) -> _T:
        """Most calls don't report that the lexer is spent. It then refuses every token."""
        for _ in range(2):  # other requests may have filled the first
            check()
            result, lexer = super()._run(method, *arguments, masking=masking), self._lexer
            with lexer.lock:
                if lexer.start.validate_tokens(self._opening) == len(self._opening):
                    return result
                lexer.spent = True
        raise TooSlow


def _parser(tokenizer: LLTokenizer, source: str, limits: LLParserLimits) -> LLMatcher:
    def parse() -> LLMatcher:
        return LLMatcher(tokenizer, source, log_level=0, limits=limits)  # drops the GIL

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


def _failure(parser: LLMatcher) -> GrammarError:
    """llguidance's error, without its listing of a source that the client never wrote."""
    lines = re.split(
        r"\n *(?:\d+ \||<non-verbose|<backtrace>|while processing)", parser.get_error(), maxsplit=1
    )[0]
    message = re.sub(r"^at \d+\(\d+\): ", "", " ".join(lines.split()))
    for symptom, explanation in _EXPLANATIONS.items():
        if symptom in message:
            return GrammarError(explanation)
    if _OVER_A_LIMIT.search(message):
        return GrammarError(_TOO_INTRICATE if re.search("lexe|fuel", message) else _TOO_MUCH_WORK)
    return GrammarError(message[:300])
