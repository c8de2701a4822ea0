"""The rules for the items of an array."""

import math
from collections.abc import Callable, Hashable, Iterator
from itertools import product

from .._ir.expr import EMPTY, NOTHING, Expr, alt, repeat, seq
from .algebra import Algebra
from .builder import IRBuilder
from .formulas import Node
from .shapes import Array, Count

# The next position, and for each count the items that have matched; each only as far as it matters.
State = tuple[int, tuple[int, ...]]
Moves = dict[State, list[tuple[Expr, State]]]

_STRETCH = 64  # positions in a group
_MAX_GROUPED = 16_000  # states, times those at each position: each way into a group has rules of its own
_FEW_MATCHES = 16  # up to this minimum, a parser may keep a reading open for each number of matches


class Items:
    """Positions that differ get a rule each. The rest is one counted repeat.

    A parser's work for each item grows with the rules that are open. So states come in groups, inside
    which the rules are left recursive and all begin at one place.
    """

    def __init__(
        self, shape: Array, algebra: Algebra, builder: IRBuilder, value: Callable[[Node], Expr]
    ) -> None:
        self._shape = shape
        self._algebra = algebra
        self._builder = builder
        self._value = value
        self._uniform = max([len(shape.prefix), *(count.start for count in shape.counts)])
        self._is_tallied = any(count.least or count.most < math.inf for count in shape.counts)
        self._start: State = 0, (0,) * len(shape.counts)
        self.may_be_empty = self._may_end(self._start)

    def content(self) -> Expr:
        """One item or more."""
        moves: Moves = {}
        pending = [self._start]
        while pending:
            if (state := pending.pop()) not in moves:
                moves[state] = [] if self._is_plain(state) else list(self._moves(state))
                pending += (after for _, after in moves[state])

        group_of = self._grouping(moves)
        groups: dict[Hashable, Moves] = {}
        entries = {self._start}
        for state in sorted(moves):  # a move leads to a later state or back to its own
            groups.setdefault(group_of(state), {})[state] = moves[state]
            entries.update(after for _, after in moves[state] if group_of(after) != group_of(state))
        rules: dict[State, Expr] = {}
        for entry in sorted(entries, reverse=True):
            plain = self._is_plain(entry)
            rules[entry] = self._run(entry[0]) if plain else self._from(entry, groups[group_of(entry)], rules)
        return rules[self._start]

    def _grouping(self, moves: Moves) -> Callable[[State], Hashable]:
        length = 1 + max(map(_progress, moves))
        if (self._is_tallied or length > _STRETCH) and len(moves) ** 2 <= _MAX_GROUPED * length:
            return lambda state: None if self._is_plain(state) else _progress(state) // _STRETCH
        return lambda state: state

    def _from(self, entry: State, group: Moves, later: dict[State, Expr]) -> Expr:
        """The items from `entry` on. `later` has those from the entries of later groups."""
        builder, comma = self._builder, self._builder.comma
        ways: dict[State, list[Expr]] = {entry: []}  # the items that lead there
        whole: list[Expr] = []
        for state, moves in group.items():
            if state not in ways:
                continue
            before: Expr = EMPTY if state == entry else NOTHING
            stay = [item for item, after in moves if after == state]
            if stay or ways[state]:
                here = builder.reserve()
                before = alt([before, seq([here, comma])])
                builder.rules[here.name] = alt([*ways[state], seq([before, alt(stay)])])
                whole += [here] * self._may_end(state)
            for item, after in moves:
                if after not in group:
                    more = seq([comma, later[after]])
                    whole.append(seq([before, item, repeat(more, 0, 1) if self._may_end(after) else more]))
                elif after != state:
                    ways.setdefault(after, []).append(seq([before, item]))
        return builder.rule(alt(whole))

    def _is_plain(self, state: State) -> bool:
        return state[0] >= self._uniform and not self._is_tallied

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
        """An item that isn't counted may match all the same, if there is only a low minimum."""
        bounded = count.most < math.inf
        if index < count.start or (not bounded and matched >= count.least):
            yield [], matched
            return
        exact = bounded or count.least > _FEW_MATCHES
        yield [self._algebra.formulas.negation(count.node)] if exact else [], matched
        if matched < count.most:
            yield [count.node], matched + 1


def _progress(state: State) -> int:
    return max([state[0], *state[1]])
