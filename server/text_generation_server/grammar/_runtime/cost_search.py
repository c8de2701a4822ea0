"""The cheapest way to finish a state, in tokens or in characters."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from typing import Any

from .._errors import GrammarError
from .._ir.charsets import Ranges
from .._ir.derivatives import DONE, Derivatives, State, StateKind
from .._ir.shortest_text import preferred, rank, short_match
from .._tokenizer.token_index import TokenIndex

# A cost is this many times the count that matters, plus the other count to break ties.
UNIT = 2**24
_PRINTABLE = (1 << 0x7F) - (1 << 0x20)
# Between texts of equally few tokens, one that can share a token with a space before it is the better:
# " true" is one token where " 0" is two.
_LONE_SPACE = 2**8


class CostMeasure(Enum):
    """Parts are priced one by one, though a token may span two. So each can miss what the other finds."""

    TOKENS = 0
    CHARACTERS = 1


class CostSearch:
    """`symbols` gives the cost of each reference. While it still changes, don't `remember`.

    Methods raise GrammarError if the search for the end of an intersection gives up.
    """

    def __init__(
        self,
        measure: CostMeasure,
        derivatives: Derivatives,
        tokens: TokenIndex,
        symbols: Callable[[Any], float],
        search_steps: int,
        remember: bool = True,
    ) -> None:
        self._measure = measure
        self._derivatives = derivatives
        self._tokens = tokens
        self._symbols = symbols
        self._search_steps = search_steps
        self._remember = remember

    def cost(self, state: State) -> float:
        chain, key = [], self._measure
        while state.kind is StateKind.THEN and not state.nullable and key not in state.found:
            chain.append(state)
            state = state.parts[1]
        total: float | None = 0 if state.nullable else state.found.get(key)
        if total is None:
            total = self._cost_of_one(state)
            if self._remember:
                state.found[key] = total
        for link in reversed(chain):
            total += self.cost(link.parts[0])
            if self._remember:
                link.found[key] = total
        return total

    def spell(self, state: State) -> list[Any]:
        """The pieces of text, or for a rule the names, that `cost` stands for."""
        pieces: list[Any] = []
        pending = [state]
        while pending:
            if (state := pending.pop()).nullable:
                continue
            if state.kind is StateKind.THEN:
                pending += reversed(state.parts)
            elif state.kind is StateKind.EITHER:
                pending.append(min(_candidates(state), key=self.cost, default=DONE))
            elif state.kind is StateKind.REPEAT:
                pieces += self._filler(state) or self.spell(state.parts[0]) * state.parts[1]
            else:
                pieces.append(state.parts[0] if state.kind is StateKind.SYMBOL else self._text_of(state))
        return pieces

    def dearest_choice(self, states: Iterable[State]) -> float:
        """The most that an alternative costs beyond the cheapest, or that one more repeat costs."""
        dearest, seen, pending = 0.0, set(), list(states)
        while pending:
            if (state := pending.pop()) in seen:
                continue
            seen.add(state)
            options: tuple[State, ...] = ()
            if state.kind is StateKind.REPEAT:
                item, least, most = state.parts
                options = () if least == most else (item, DONE)
                pending.append(item)
            elif state.kind in (StateKind.THEN, StateKind.EITHER):
                options = state.parts if state.kind is StateKind.EITHER else ()
                pending += state.parts
            with suppress(GrammarError):
                if costs := [cost for cost in map(self.cost, options) if cost < math.inf]:
                    dearest = max(dearest, max(costs) - min(costs))
        return dearest

    def _cost_of_one(self, state: State) -> float:
        if state.kind is StateKind.SYMBOL:
            return self._symbols(state.parts[0])
        if state.kind is StateKind.EITHER:
            return min(map(self.cost, _candidates(state)), default=math.inf)
        if state.kind is StateKind.REPEAT:
            if filler := self._filler(state):
                return self._price(len(filler), state.parts[1])
            return self.cost(state.parts[0]) * int(state.parts[1])
        text = self._text_of(state)
        if "tokens" not in state.found:
            count = self._count(text)
            state.found["tokens"] = count, count == 1 and self._count(" " + text) > 1
        count, lone = state.found["tokens"]
        return self._price(count, len(text)) + _LONE_SPACE * bool(
            lone and self._measure is CostMeasure.TOKENS
        )

    def _count(self, text: str) -> float:
        spelling = self._tokens.fewest(text.encode())
        return math.inf if spelling is None else len(spelling)

    def _price(self, tokens: float, characters: float) -> float:
        return (
            tokens * UNIT + characters if self._measure is CostMeasure.TOKENS else characters * UNIT + tokens
        )

    def _text_of(self, state: State) -> str:
        if state.kind is StateKind.TEXT:
            return str(state.parts[0][state.parts[1] :])
        if state.kind is StateKind.CHARS:
            return min((preferred(*span) for span in state.parts[0][:16]), key=rank)
        if "text" not in state.found:
            try:
                state.found["text"] = short_match(self._derivatives, state, self._search_steps)
            except GrammarError:
                state.found["text"] = None
        if state.found["text"] is None:
            raise GrammarError("no end was found for a combination of patterns")
        return str(state.found["text"])

    def _filler(self, state: State) -> list[str]:
        """For a repeated class, such as [a-z]{40}: the longest tokens that are made of it."""
        item, least, _ = state.parts
        if least < 2:
            return []
        classes = [
            part
            for part in (item.parts if item.kind is StateKind.EITHER else (item,))
            if part.kind is StateKind.CHARS
        ]
        return self._tokens.filler(_printable(classes[0].parts[0]), least) if classes else []


def _candidates(either: State) -> tuple[State, ...]:
    """In a trie, only the branch with the shortest text, since pricing them all would hold up the batch."""
    return (min(either.parts, key=lambda part: part.least),) if either.fork else either.parts


def _printable(ranges: Ranges) -> int:
    return _PRINTABLE & sum((2 << min(high, 0x7F)) - (1 << low) for low, high in ranges if low < 0x80)
