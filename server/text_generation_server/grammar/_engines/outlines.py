"""The engine for small regexes: outlines-core's table of token transitions. A mask is a copy."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import outlines_core

from .._errors import GrammarError, WorkBudget
from .._ir.automaton import Automaton
from .._ir.expr import Expr, to_regex
from .._tokenizer.token_index import Bitmask, TokenIndex
from .cursor import MAX_FORCED_BYTES, Cursor
from .trail import NO_TRAIL, Trail, extended, shortened

# outlines-core tries every token that it is given in every state, without the GIL, and can't be
# stopped. These bounds hold that to a few milliseconds.
MAX_STATES = 64  # each keeps a mask: a bit for every token
MAX_TOKENS = 4096  # handed over with the GIL held, about 1 µs each
MAX_TRANSITIONS = 100_000
_MAX_PROOF_STEPS = 3000  # to count the states, about 1 µs each
_TRANSITION_BYTES = 20


class TablePlan(NamedTuple):
    regex: str
    usable: list[int]  # the tokens that hold no byte but the regex's
    size: int  # an estimate in bytes, with every mask built


def plan_table(expr: Expr, tokens: TokenIndex) -> TablePlan | None:
    """None unless the table is certain to be small, and to have no state without a way out."""
    try:
        automaton = Automaton(expr, {}, WorkBudget(_MAX_PROOF_STEPS, "too large"), unroll=MAX_STATES)
        if not automaton.exact or (states := automaton.count_states(MAX_STATES)) > MAX_STATES:
            return None
    except GrammarError:
        return None
    alphabet = reduce(operator.or_, automaton.labels)
    if alphabet & ~tokens.single_bytes or alphabet & 1:  # `_Table` has its own use for NUL
        return None
    usable = tokens.made_of(alphabet)
    if len(usable) > MAX_TOKENS or len(usable) * states > MAX_TRANSITIONS:
        return None
    size = 2**14 + states * (len(usable) * _TRANSITION_BYTES + tokens.words * 4)
    return TablePlan(to_regex(expr), usable.tolist(), size)


def build_table(plan: TablePlan, tokens: TokenIndex) -> Callable[[], Cursor]:
    table = _Table(plan, tokens)
    return lambda: _TableCursor(table, extended(NO_TRAIL, [table.start]))


class _Table:
    def __init__(self, plan: TablePlan, tokens: TokenIndex) -> None:
        self._tokens = tokens
        # outlines-core takes one EOS id, so it gets a made-up one, and masks get the real ones.
        self._eos, opener = len(tokens.text), len(tokens.text) + 1
        spellings = {b"\0": [opener]}
        for token in plan.usable:
            spellings.setdefault(tokens.text[token], []).append(token)
        # Without \z, a|ab stops at its first match and never allows "ab". The NUL in front keeps the DFA
        # small: it is also built for searching, where a[ab]{20} could start anywhere and has 2^20 states.
        regex = rf"\x00(?:{plan.regex})\z"
        self.index = outlines_core.Index(regex, outlines_core.Vocabulary(self._eos, spellings))
        self.start: int = self.index.get_next_state(self.index.get_initial_state(), opener)
        self._masks: dict[int, Bitmask] = {}
        self._only_byte: dict[int, int | None] = {}

    def mask(self, state: int) -> Bitmask:
        if state not in self._masks:
            ending = self._tokens.eos if self.index.is_final_state(state) else ()
            self._masks[state] = self._tokens.mask_of([*self._text_tokens(state), *ending])
        return self._masks[state]

    def only_byte(self, state: int) -> int | None:
        """The token of the byte that must come next, if there is no choice."""
        if state not in self._only_byte:
            text = self._tokens.text
            single = {text[token]: token for token in self._text_tokens(state) if len(text[token]) == 1}
            forced = len(single) == 1 and not self.index.is_final_state(state)
            self._only_byte[state] = single.popitem()[1] if forced else None
        return self._only_byte[state]

    def forced_bytes(self, state: int) -> bytes:
        forced = b""
        while len(forced) < MAX_FORCED_BYTES and (token := self.only_byte(state)) is not None:
            forced += self._tokens.text[token]
            state = self.index.get_next_state(state, token)
        return forced

    def _text_tokens(self, state: int) -> list[int]:
        return [token for token in self.index.get_allowed_tokens(state) if token != self._eos]


class _TableCursor:
    __slots__ = ("_states", "_table")

    def __init__(self, table: _Table, states: Trail) -> None:
        self._table = table
        self._states = states

    def fill(self, row: Bitmask) -> None:
        row[:] = self._table.mask(self._states[0])

    def count_valid(self, tokens: list[int]) -> int:
        state = self._states[0]
        for valid, token in enumerate(tokens):
            if (state := self._table.index.get_next_state(state, token)) is None:
                return valid
        return len(tokens)

    def advance(self, tokens: list[int]) -> None:
        for token in tokens:
            self._states = extended(self._states, [self._table.index.get_next_state(self._states[0], token)])

    def retreat(self, count: int) -> None:
        self._states = shortened(self._states, count)

    def is_complete(self) -> bool:
        return bool(self._table.index.is_final_state(self._states[0]))

    def forced_bytes(self) -> bytes:
        return self._table.forced_bytes(self._states[0])

    def copy(self) -> Cursor:
        return _TableCursor(self._table, self._states)
