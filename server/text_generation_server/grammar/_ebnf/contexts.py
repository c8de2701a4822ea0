"""Makes a plain grammar of one whose terminals depend on the text around them.

Each rule gets a copy for each context in which it can start and each that it can leave (Bar-Hillel).
A context keeps only what matters to the terminals that may come next, so most rules need one copy.
"""

import heapq
from collections.abc import Iterator, Mapping
from functools import cache, reduce
from itertools import chain
from operator import or_

from .._ir import charsets as charsets
from .._ir.automaton import members
from .._ir.expr import (
    EMPTY,
    Alt,
    Expr,
    Ref,
    Repeat,
    Rules,
    Seq,
    Text,
    alt,
    children,
    reached,
    references,
    repeat,
)
from .._ir.state_elimination import Edge, paths
from .terminals import Context, Match, Next, Terminal, Terminals, by_context

WHOLE_TEXT = "%text"
LEXEME = "%lexeme "  # starts the name of each rule that holds texts of one terminal

_END = 1  # Sets of terminals are ints, with a bit for each. This one stands for the end of the text.

_Place = tuple[int, ...]
_State = tuple[_Place, Context]
Outcomes = dict[Context, Expr]  # texts, by the context that they leave


def in_context(rules: Rules, terminals: Mapping[str, Terminal], start: str) -> Rules:
    """Rules for the same texts, from WHOLE_TEXT on. That one is NOTHING if there are none.

    `terminals` stand in for the rules of the same names. Other rules may take any of their matches.
    """
    return _Copier(rules, terminals).run(Ref(start))


class _Copier:
    def __init__(self, rules: Rules, terminals: Mapping[str, Terminal]) -> None:
        self._source = rules
        self._named_terminals = terminals
        self._rules = dict(rules)
        self._terminals = Terminals(self._rules, "%part")
        self._budget, self._named = self._terminals.budget, self._terminals.named
        self._texts: dict[str, Expr] = {}
        self._bits: dict[Terminal, int] = {}
        self._starts = [Next((), frozenset(), end=True)]  # for each bit
        self._always_watched = frozenset().union(*map(self._terminals.far_sighted, terminals.values()))
        self._firsts: dict[str, tuple[int, bool]] = {}
        self._follows: dict[str | Terminal, int] = {}
        self._tasks: dict[tuple[str, Context], int] = {}  # a rule and where it starts, numbered
        self._found: list[tuple[str, Context, dict[Context, Ref], set[int]]] = []  # and who uses it
        self._queue: list[int] = []
        self._task = 0
        self._next = cache(self._find_next)
        self._matches = cache(self._find_matches)
        self._lexeme = cache(self._name_lexeme)
        self._first = self._find_first

    def run(self, start: Ref) -> Rules:
        self._source = self._source | {WHOLE_TEXT: start}
        self._find_follows()
        self._first = cache(self._find_first)
        self._rule(WHOLE_TEXT, Context())
        while self._queue:
            self._task = -heapq.heappop(self._queue)  # the latest, which the earlier ones wait for
            if self._queue and self._queue[0] == -self._task:
                continue
            name, context, outcomes, users = self._found[self._task]
            for left, expr in self._outcomes(self._source[name], context, self._follows[name]).items():
                if left not in outcomes:
                    outcomes[left] = Ref(f"{name} {self._task}.{len(outcomes)}")
                    for user in users:
                        heapq.heappush(self._queue, -user)
                self._rules[outcomes[left].name] = expr
        self._rules[WHOLE_TEXT] = alt(self._rule(WHOLE_TEXT, Context()).values())
        used = set(reached(WHOLE_TEXT, lambda name: references(self._rules[name])))
        return {name: body for name, body in self._rules.items() if name in used}

    def _terminal(self, expr: Expr) -> Terminal | None:
        if isinstance(expr, Ref):
            return self._named_terminals.get(expr.name)
        if isinstance(expr, Text):
            expr = self._texts.setdefault(expr.text, expr)
        return None if isinstance(expr, Seq | Alt | Repeat) else Terminal(expr)

    def _find_first(self, expr: Expr) -> tuple[int, bool]:
        """The terminals that can start it, and whether it can be empty."""
        self._budget.spend(1)
        if terminal := self._terminal(expr):
            if terminal not in self._bits:
                self._bits[terminal] = len(self._starts)
                self._starts.append(self._terminals.start_of(terminal))
            return 1 << self._bits[terminal], self._starts[self._bits[terminal]].end
        if isinstance(expr, Ref):
            return self._firsts.get(expr.name, (0, False))
        first, nullable = 0, not isinstance(expr, Alt)
        for child in children(expr):
            starts, empty = self._first(child)
            first |= starts
            nullable = nullable or empty if isinstance(expr, Alt) else empty
            if isinstance(expr, Seq) and not empty:
                break
        return first, nullable or (isinstance(expr, Repeat) and not expr.least)

    def _before(self, expr: Expr, after: int) -> int:
        """What may come next where `expr` starts."""
        first, nullable = self._first(expr)
        return first | after * nullable

    def _afters(self, expr: Expr, after: int) -> list[int]:
        """What may come after each of its children."""
        if isinstance(expr, Repeat):
            return [after | self._first(expr.item)[0] * (expr.most != 1)]
        afters = [after]
        for child in children(expr)[:0:-1]:
            afters.append(self._before(child, afters[-1]) if isinstance(expr, Seq) else after)
        return afters[::-1]

    def _find_follows(self) -> None:
        def visit(expr: Expr, after: int) -> None:
            if used := self._terminal(expr) or (isinstance(expr, Ref) and expr.name):
                if (known := self._follows.get(used)) is None or after & ~known:
                    self._follows[used] = after | (known or 0)
                    if isinstance(used, str):
                        pending[used] = None
            else:
                for child, following in zip(children(expr), self._afters(expr, after), strict=False):
                    visit(child, following)

        names = [name for name in reversed(self._source) if name not in self._named_terminals]
        previous = None
        while previous != self._firsts:
            previous = self._firsts.copy()
            for name in names:
                self._firsts[name] = self._first(self._source[name])
        pending: dict[str, None] = {}
        visit(Ref(WHOLE_TEXT), _END)
        while pending:
            del pending[name := next(iter(pending))]
            visit(self._source[name], self._follows[name])

    def _find_next(self, terminals: int) -> Next:
        starts = [self._starts[bit] for bit in members(terminals)]
        self._budget.spend(sum(len(start.characters) for start in starts) // 8)
        characters = charsets.union(*(start.characters for start in starts))
        watched = self._always_watched.union(*(start.looks_behind for start in starts))
        return Next(characters, watched, bool(terminals & _END))

    def _narrowed(self, context: Context, after: int) -> Context | None:
        return context if context == Context() else self._terminals.narrowed(context, self._next(after))

    def _outcomes(self, expr: Expr, start: Context, after: int) -> Outcomes:
        """Through a graph whose states are a place in `expr` and a context."""
        edges: dict[tuple[_State, Expr, _State], None] = {}

        def skip(source: _Place, context: Context, target: _Place, after: int) -> list[Context]:
            if (left := self._narrowed(context, after)) is None:
                return []
            edges[(source, context), EMPTY, (target, left)] = None
            return [left]

        @cache
        def walk(
            expr: Expr, source: _Place, context: Context, target: _Place, after: int, path: _Place
        ) -> list[Context]:
            """Adds the ways from one state to those of a place, and returns their contexts."""
            self._budget.spend(4)
            parts = enumerate(zip(children(expr), self._afters(expr, after), strict=False))
            found = []
            if isinstance(expr, Alt):
                for at, (item, _) in parts:
                    found += walk(item, source, context, target, after, (*path, at))
            elif isinstance(expr, Seq) and expr.items:
                found = [context]
                for at, (item, following) in parts:
                    end = (*path, at) if at + 1 < len(expr.items) else target
                    ways = (walk(item, source, each, end, following, (*path, at)) for each in found)
                    found, source = list(dict.fromkeys(chain(*ways))), end
            elif isinstance(expr, Repeat) and expr.most == 1:
                found = walk(expr.item, source, context, target, after, (*path, 0)) + skip(
                    source, context, target, after
                )
            elif isinstance(expr, Repeat) and expr.least <= 1 and expr.most is None:
                head, (following,) = (*path, -1), self._afters(expr, after)
                tail = (*path, -2) if expr.least else head
                for each in (turns := skip(source, context, head, following)):
                    outs = walk(expr.item, head, each, tail, following, (*path, 0))
                    turns += [new for new in outs if new not in turns]
                    for left in outs if expr.least else [each]:
                        found += skip(tail, left, target, after)
                        if expr.least:
                            edges[(tail, left), EMPTY, (head, left)] = None
            else:
                for left, text in self._single(expr, context, after).items():
                    edges[(source, context), text, (target, left)] = None
                    found.append(left)
            return list(dict.fromkeys(found))

        ends = walk(expr, (1,), start, (2,), after, (0,))
        first: Edge = 0, EMPTY, ((1,), start)
        last = ((((2,), context), EMPTY, context) for context in ends)
        return by_context(paths([first, *edges, *last], self._named, self._budget))

    def _single(self, expr: Expr, context: Context, after: int) -> Outcomes:
        """For what is one step in that graph."""
        if (entered := self._narrowed(context, self._before(expr, after))) is None:
            return {}
        found, whole = {entered: expr}, False
        if terminal := self._terminal(expr):
            found, whole = self._matches(terminal, entered)
        elif isinstance(expr, Ref):
            found = self._rule(expr.name, entered)
        elif isinstance(expr, Repeat):
            found = by_context(paths(self._turns(expr, entered, after), self._named, self._budget))
        merged: dict[Context | None, list[Expr]] = {}
        for left, text in found.items():
            merged.setdefault(self._narrowed(left, after), []).append(text)
        if terminal and whole and len(merged) == 1:
            merged = {left: [self._lexeme(terminal.expr)] for left in merged}
        return {left: alt(texts) for left, texts in merged.items() if left is not None}

    def _find_matches(self, terminal: Terminal, context: Context) -> tuple[Outcomes, bool]:
        narrower = self._terminals.yielding(terminal, self._lazy_rivals(terminal))
        found, whole = self._terminals.matches(narrower, context, self._next(self._follows[terminal]))
        named: Outcomes = {left: self._lexeme(expr) for left, expr in found.items()}
        return named, whole and narrower is terminal

    def _name_lexeme(self, expr: Expr) -> Ref:
        self._rules[name := f"{LEXEME}{len(self._rules)}"] = expr
        return Ref(name)

    def _lazy_rivals(self, terminal: Terminal) -> list[Terminal]:
        """Those that take their shortest match, and may start where this named terminal does."""
        lazy = [each for each in self._named_terminals.values() if each.match is Match.SHORTEST]
        if not lazy or terminal not in self._named_terminals.values():
            return []
        follows = (
            after for each, after in self._follows.items() if isinstance(each, Terminal) and not each.ignored
        )
        places = [self._firsts[WHOLE_TEXT][0], *follows]
        near = reduce(or_, (place for place in places if place >> self._bits[terminal] & 1), 0)
        return [each for each in lazy if near >> self._bits[each] & 1 and each != terminal]

    def _rule(self, name: str, context: Context) -> Outcomes:
        """Those that are known so far. The task at hand is run again when there are more."""
        if (task := self._tasks.get((name, context))) is None:
            task = self._tasks[name, context] = len(self._found)
            self._found.append((name, context, {}, set()))
            heapq.heappush(self._queue, -task)
        *_, outcomes, users = self._found[task]
        users.add(self._task)
        return dict(outcomes)

    def _turns(self, expr: Repeat, start: Context, after: int) -> Iterator[Edge]:
        (following,) = self._afters(expr, after)

        @cache
        def turn(context: Context) -> Outcomes:
            found = self._outcomes(expr.item, context, following)
            return {left: self._named(text) for left, text in found.items()}

        states = [(0, start)]
        seen = set(states)
        for state in states:
            self._budget.spend(20)
            done, context = state
            if done != expr.most and turn(context).keys() == {context}:
                left = None if expr.most is None else expr.most - done
                yield state, repeat(turn(context)[context], max(expr.least - done, 0), left), context
                continue
            if done >= expr.least:
                yield state, EMPTY, context
            for new, text in turn(context).items() if done != expr.most else ():
                target = min(done + 1, expr.most or expr.least), new
                yield state, text, target
                if target not in seen:
                    seen.add(target)
                    states.append(target)
