"""The general engine: llguidance, an Earley parser over a lazily built lexer."""

from collections.abc import Callable
from ctypes import addressof, c_char
from time import perf_counter, thread_time
from typing import Self, TypeVar

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from .._allowance import TooSlow, check, excuse
from .._errors import GrammarError
from .._tokenizer.token_index import Bitmask, TokenIndex
from .cursor import Cursor
from .llguidance_lexers import TOO_MUCH_WORK, Limits, OverLimit, Program, failure
from .shared_parser import SharedParser
from .trail import NO_TRAIL, extended, route, shortened

_T = TypeVar("_T")

# Backstops for memory, and for work that grows without bound. A slow mask delays only its own grammar.
_LIMITS = Limits(fuel=400_000_000, items=100_000_000, row=50_000, retries=(100_000, 1_000_000))
_ROW_PER_OPTION = 2  # items, as a row may hold all the options of a grammar
_REHEARSAL_LIMITS = Limits(fuel=40_000_000, items=5_000_000, row=50_000, states=500_000)
# All calls but a mask hold the GIL. A *paced* grammar keeps each to about 15 ms, or raises TooSlow.
_PACED_LIMITS = Limits(fuel=200_000, items=200_000, row=4000, retries=(100_000,))
_PACED_BYTES = 32  # of the tokens in one call, as no limit counts the items that those take
_EXCUSED_MASK = 0.004  # seconds; a slower mask warns that the calls after it will be slow too
_QUICK_MASK = 0.0002  # seconds that a warm lexer may need too
_TOKENS_PER_FUEL = 256  # in a long run of them
_SECONDS_PER_FUEL = 0.002  # in a replay, whose tokens may each have had a mask's fuel the first time

# Those limits miss the items that an ambiguous grammar derives many times over. That work grows a little
# with each token, so it is enough to end a request after a mask that took too long.
_MAX_MASK_SECONDS = 30  # of processor time

_LEXER_FULL = "too many states"


class LlguidanceEngine:
    """`rules` are in llguidance's syntax, so a client's text must reach them only in escaped form."""

    def __init__(self, tokens: TokenIndex) -> None:
        self.tokens = tokens
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Tokenizer(tokens)), eos_token=list(tokens.eos))

    def compile(
        self, rules: str, charge: Callable[[int], None] = lambda size: None, paced: bool = False
    ) -> Callable[[], Cursor]:
        """`charge` is told of each change in the bytes that the grammar is estimated to hold."""
        if not paced:
            program = self._program(rules, _LIMITS, charge)
            return lambda: _EarleyCursor(program)
        try:
            program = Program(self._tokenizer, rules, _PACED_LIMITS, charge)
        except OverLimit:
            raise TooSlow from None
        return lambda: _PacedCursor(program, self.tokens.text)

    def on_trial(self, rules: str, growth: int = 1) -> Cursor:
        """A cursor that raises OverLimit well before an answer's would, as that may find a harder way.

        `growth` is how many times harder a long answer is expected to be than the trial.
        """
        limits = _REHEARSAL_LIMITS._replace(fuel=_REHEARSAL_LIMITS.fuel // growth)
        return _EarleyCursor(self._program(rules, limits, lambda size: None))

    def _program(self, rules: str, limits: Limits, charge: Callable[[int], None]) -> Program:
        row = limits.row + _ROW_PER_OPTION * rules.count("|")
        return Program(self._tokenizer, rules, limits._replace(row=row), charge)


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


class _LexerFailed(Exception):
    """With llguidance's error."""


class _EarleyCursor:
    __slots__ = ("_complete", "_lexer", "_parser", "_program", "_trail")

    def __init__(self, program: Program) -> None:
        self._program = program
        self._trail = NO_TRAIL  # of tokens
        self._complete: bool | None = None
        self._lexer = program.lexer
        self._parser = SharedParser(self._lexer.start.deep_copy(), NO_TRAIL, NO_TRAIL)

    def fill(self, row: Bitmask) -> None:
        try:
            address = addressof(c_char.from_buffer(row.data))
            self._run(LLMatcher.unsafe_compute_mask_ptr, address, row.nbytes, masking=True)
        except GrammarError:
            row.fill(0)  # a failed parser writes a mask that allows EOS
            raise

    def count_valid(self, tokens: list[int]) -> int:
        if len(tokens) <= _TOKENS_PER_FUEL:
            return self._run(LLMatcher.validate_tokens, tokens)
        ahead = self.copy()
        for start in range(0, len(tokens), _TOKENS_PER_FUEL):
            run = tokens[start : start + _TOKENS_PER_FUEL]
            ahead._refuel()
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

    def _refuel(self) -> None:
        with self._program.lock:
            self._program.lexer.refuel()

    def _run(self, method: Callable[..., _T], *arguments: object, masking: bool = False) -> _T:
        """Other requests may have used up the lexer. So a call fails only on one that it had to itself."""
        program, tries = self._program, 0
        with program.lock:
            if program.lexer.spent:
                program.renew(program.limits.states)
            while True:
                try:
                    return self._call(method, arguments, masking)
                except _LexerFailed as error:
                    program.lexer.spent = True
                    if tries == len(program.limits.retries) or (tries and _LEXER_FULL not in str(error)):
                        raise failure(str(error)) from None
                program.renew(program.limits.retries[tries])
                tries += 1

    def _call(self, method: Callable[..., _T], arguments: tuple[object, ...], masking: bool) -> _T:
        """The parser never raises: it answers as if the text could end, and at best notes an error."""
        if self._lexer is not self._program.lexer or self._parser.failed:
            self._replay()
        lexer, parser = self._lexer, self._parser
        if parser.at is not self._trail:
            parser = self._parser = parser.moved_to(self._trail)
        if masking:
            start = thread_time()
            parser.prepare_mask()
        result = method(parser.matcher, *arguments)
        parser.failed = parser.matcher.is_error()
        if (parser.failed or not masking) and lexer.has_failed():
            raise _LexerFailed(lexer.refuel())
        if parser.failed:
            raise failure(parser.matcher.get_error())
        if masking and (seconds := thread_time() - start) > _QUICK_MASK:
            excuse(min(seconds, _EXCUSED_MASK))
            self._program.note_slow_mask(seconds - _QUICK_MASK)
            if seconds > _MAX_MASK_SECONDS:
                raise OverLimit(f"{TOO_MUCH_WORK} (a mask took more than {_MAX_MASK_SECONDS} s)")
        return result

    def _replay(self) -> None:
        lexer = self._program.lexer
        matcher, due = lexer.start.deep_copy(), 0.0
        for token in route(NO_TRAIL, self._trail)[1]:
            check()
            if perf_counter() > due:
                lexer.refuel()
                due = perf_counter() + _SECONDS_PER_FUEL
            matcher.consume_token(token)
        self._lexer, self._parser = lexer, SharedParser(matcher, self._trail, self._trail)


class _PacedCursor(_EarleyCursor):
    """Gives the answers of a cursor with the usual limits, or raises TooSlow."""

    __slots__ = ("_text",)

    def __init__(self, program: Program, text: list[bytes]) -> None:
        super().__init__(program)
        self._text = text

    def count_valid(self, tokens: list[int]) -> int:
        if len(tokens) < 2 or sum(len(self._text[token]) for token in tokens) <= _PACED_BYTES:
            return super().count_valid(tokens)
        ahead = self.copy()
        for valid, token in enumerate(tokens):
            if valid and not valid % _TOKENS_PER_FUEL:
                ahead._refuel()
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
        twin._text = self._text
        return twin

    def _run(self, method: Callable[..., _T], *arguments: object, masking: bool = False) -> _T:
        check()
        try:
            return super()._run(method, *arguments, masking=masking)
        except OverLimit:
            raise TooSlow from None
