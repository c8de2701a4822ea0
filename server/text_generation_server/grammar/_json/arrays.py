"""The rules for the items of an array."""

import math
from collections.abc import Callable, Iterator
from itertools import product

from .._ir.expr import EMPTY, NOTHING, Expr, alt, repeat, seq
from .algebra import Algebra
from .builder import IRBuilder
from .formulas import Node
from .shapes import Array, Count

# The next position, and for each count the items that have matched; each only as far as it matters.
State = tuple[int, tuple[int, ...]]


class Items:
    """Positions that differ get a rule each. The rest is one counted repeat."""

    def __init__(
        self, shape: Array, algebra: Algebra, builder: IRBuilder, value: Callable[[Node], Expr]
    ) -> None:
        self._shape = shape
        self._algebra = algebra
        self._builder = builder
        self._value = value
        self._uniform = max([len(shape.prefix), *(count.start for count in shape.counts)])
        self._start: State = 0, (0,) * len(shape.counts)
        self.may_be_empty = self._may_end(self._start)

    def content(self) -> Expr:
        """One item or more."""
        moves: dict[State, list[tuple[Expr, State]]] = {}
        pending = [self._start]
        while pending:
            if (state := pending.pop()) not in moves:
                moves[state] = [] if self._is_plain(state) else list(self._moves(state))
                pending += (after for _, after in moves[state])

        # A move leads to a later state or back to its own, which makes a repeat.
        rules: dict[State, Expr] = {}
        comma = self._builder.comma
        for state in sorted(moves, reverse=True):
            if self._is_plain(state):
                rules[state] = self._run(state[0])
                continue
            stay = alt(item for item, after in moves[state] if after == state)
            last = [stay] if self._may_end(state) else []
            for item, after in moves[state]:
                if after != state:
                    more = seq([comma, rules[after]])
                    last.append(seq([item, repeat(more, 0, 1) if self._may_end(after) else more]))
            rules[state] = self._builder.rule(seq([repeat(seq([stay, comma]), 0, None), alt(last)]))
        return rules[self._start]

    def _is_plain(self, state: State) -> bool:
        index, tally = state
        counts = zip(self._shape.counts, tally, strict=True)
        return index >= self._uniform and all(n >= c.least and c.most == math.inf for c, n in counts)

    def _may_end(self, state: State) -> bool:
        index, tally = state
        counts = zip(self._shape.counts, tally, strict=True)
        return index >= self._shape.least and all(n >= count.least for count, n in counts)

    def _run(self, index: int) -> Expr:
        shape = self._shape
        if max(index + 1, shape.least) > shape.most or (item := self._value(shape.rest)) is NOTHING:
            return NOTHING
        most = None if shape.most == math.inf else int(shape.most) - index - 1
        more = repeat(seq([self._builder.comma, item]), max(shape.least - index - 1, 0), most)
        return item if more is EMPTY else seq([item, more])

    def _moves(self, state: State) -> Iterator[tuple[Expr, State]]:
        shape, (index, tally) = self._shape, state
        if index >= shape.most:
            return
        counted = shape.most < math.inf or index < max(self._uniform, shape.least)
        choices = [
            list(self._outcomes(count, index, n)) for count, n in zip(shape.counts, tally, strict=True)
        ]
        self._algebra.spend(5 * math.prod(map(len, choices)))
        for outcomes in product(*choices):
            node = self._algebra.formulas.all(
                [shape.item(index), *(n for nodes, _ in outcomes for n in nodes)]
            )
            if (item := self._value(node)) is not NOTHING:
                yield item, (index + counted, tuple(n for _, n in outcomes))

    def _outcomes(self, count: Count, index: int, matched: int) -> Iterator[tuple[list[Node], int]]:
        """Without a maximum, an item that isn't counted may match all the same."""
        bounded = count.most < math.inf
        if index < count.start or (not bounded and matched >= count.least):
            yield [], matched
            return
        yield [self._algebra.formulas.negation(count.node)] if bounded else [], matched
        if matched < count.most:
            yield [count.node], matched + 1
