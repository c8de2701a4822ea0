"""Decides which parts of a grammar llguidance's lexer runs, without changing the language.

The lexer is far faster than the parser, but greedy: it takes the next byte whenever any lexeme that is
allowed here can, and never goes back. With `[a-z]+` before `"s" x`, it would swallow every "s".

So each regular part starts as one lexeme, and is cut into smaller ones while it could take a byte that
may follow a complete match. A single character never can, so the cutting ends. An intersection has
no parts to be cut into, and becomes rules of single characters at once.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from .._errors import GrammarError, WorkBudget
from .._ir.automaton import Automaton, members
from .._ir.expr import (
    EMPTY,
    Alt,
    Chars,
    Expr,
    Intersection,
    Ref,
    Repeat,
    Rules,
    Seq,
    Text,
    children,
    nodes,
    reached,
    rebuild,
    references,
)
from .._ir.grammar_ir import GrammarIR
from .intersections import as_rules

# About 1 µs each.
MAX_ANALYSIS_STEPS = 500_000
# A rule joins a larger lexeme only while its expansion has at most this many nodes and levels.
# The nodes that the grammar spells out come on top, twice, as in `word ("," word)*` for a long list of words.
_MAX_LEXEME_SIZE = 50_000
_MAX_LEXEME_DEPTH = 60
_UNROLL = 4  # enough to see that \uXXXX has a fixed length


def choose_lexemes(rules: Rules, start: str, whole: Iterable[str] | None = None) -> GrammarIR | None:
    """None if that is too much work. It is less if only the `whole` rules may be lexemes."""
    regular = regular_rules(rules)
    if whole is not None:
        parts = {part for name in whole for part in reached(name, lambda each: references(rules[each]))}
        regular = {name: body for name, body in regular.items() if name in parts}
    if start in regular:
        return GrammarIR(start, {}, _with_whole_texts(regular))
    try:
        return _Cutter(rules, regular, start, shared=whole is not None).run()
    except GrammarError:
        return None


def regular_rules(rules: Rules) -> Rules:
    """The rules that reach no recursion, and are small enough to expand. Each follows those that it uses."""
    order = TopologicalSorter({name: dict.fromkeys(references(body)) for name, body in rules.items()})
    with suppress(CycleError):  # it still yields every rule that doesn't wait for a cycle
        order.prepare()
    measures: dict[str, tuple[int, int]] = {}
    most = _MAX_LEXEME_SIZE + 2 * sum(1 for body in rules.values() for _ in nodes(body))

    def measure(expr: Expr) -> tuple[int, int]:
        if isinstance(expr, Ref):
            size, depth = measures[expr.name]
            return size, depth + 1
        parts = [measure(child) for child in children(expr)]
        return 1 + sum(size for size, _ in parts), 1 + max((depth for _, depth in parts), default=0)

    while ready := order.get_ready():
        for name in ready:
            size, depth = measure(rules[name])
            if size <= most and depth <= _MAX_LEXEME_DEPTH:
                measures[name] = size, depth
                order.done(name)
    return {name: rules[name] for name in measures}


def _with_whole_texts(regular: Rules) -> Rules:
    """Joins texts that follow each other. llguidance fails on two options that cut one text differently."""
    found: Rules = {}

    @cache
    def joined(expr: Expr) -> Expr:
        if isinstance(expr, Ref):
            named = found[expr.name]
            return named if named is EMPTY or (isinstance(named, Text) and len(named.text) < 64) else expr
        parts = tuple(map(joined, children(expr)))
        if isinstance(expr, Seq):
            runs = groupby((part for part in parts if part is not EMPTY), lambda part: isinstance(part, Text))
            parts = tuple(part for are_texts, run in runs for part in ([_as_one(run)] if are_texts else run))
        return expr if parts == children(expr) else rebuild(expr, parts)

    for name, body in regular.items():
        found[name] = joined(body)
    return found


def _as_one(run: Iterable[Expr]) -> Expr:
    texts = [part for part in run if isinstance(part, Text)]
    return Text("".join(part.text for part in texts)) if len(texts) > 1 else texts[0]


def single_characters(rules: Rules, start: str) -> GrammarIR:
    """The same language, with slower masks."""
    terminals: Rules = {}
    states: Rules = {}

    def lexeme(name: str, expr: Expr) -> Ref:
        terminals.setdefault(name, expr)
        return Ref(name)

    def cut(expr: Expr) -> Expr:
        if isinstance(expr, Text):
            return Seq(tuple(lexeme(f"'{char}", Text(char)) for char in expr.text))
        if isinstance(expr, Chars):
            return lexeme(f"#{len(terminals)}", expr)
        if isinstance(expr, Intersection):
            name = f"&{len(states)}"
            states.update({state: cut(body) for state, body in as_rules(name, expr, rules).items()})
            return Ref(name)
        return rebuild(expr, map(cut, children(expr)))

    return GrammarIR(start, {name: cut(body) for name, body in rules.items()} | states, terminals)


class _Cutter:
    """Each place where a lexeme is used has a number, and a set of places is an int with a bit for each."""

    def __init__(self, rules: Rules, regular: Rules, start: str, shared: bool) -> None:
        """With `shared`, all uses of a lexeme count as one place, which may get more of them cut."""
        self._budget = WorkBudget(MAX_ANALYSIS_STEPS * (4 if shared else 1), "too large")
        self._shared: dict[Expr, Ref] | None = {} if shared else None
        self._start = start
        self._regular = regular
        self._lexemes: list[Expr] = []
        self._places: dict[str, int] = {}  # of the lexemes that are still whole
        self._automata: dict[Expr, Automaton] = {}
        self._races: dict[tuple[Automaton, Automaton], tuple[bool, int]] = {}
        self._rules = {name: self._lexed(body) for name, body in rules.items() if name not in regular}

    def run(self) -> GrammarIR:
        while greedy := self._too_greedy():
            for place in members(greedy):
                del self._places[name := f"#{place}"]
                self._rules[name] = self._cut(self._lexemes[place])
        lexemes = {name: self._lexemes[place] for name, place in self._places.items()}
        return GrammarIR(self._start, self._rules, _with_whole_texts(self._regular | lexemes))

    def _is_regular(self, expr: Expr) -> bool:
        self._budget.spend(1)
        if isinstance(expr, Ref):
            return expr.name in self._regular
        return all(map(self._is_regular, children(expr)))

    def _lexed(self, expr: Expr) -> Expr:
        """`expr` with each of its largest regular parts as a lexeme."""
        if self._is_regular(expr) and (self._shared is None or not children(expr)):
            return self._lexeme(expr)
        if isinstance(expr, Seq | Alt) and self._shared is None:
            parts: list[Expr] = []
            for regular, run in groupby(expr.items, self._is_regular):
                items = list(run)
                parts += [self._lexeme(rebuild(expr, items))] if regular else map(self._lexed, items)
            return rebuild(expr, parts)
        return rebuild(expr, map(self._lexed, children(expr)))

    def _lexeme(self, expr: Expr) -> Expr:
        while isinstance(expr, Ref):
            expr = self._regular[expr.name]
        if expr is EMPTY:
            return expr
        if self._shared and expr in self._shared:
            return self._shared[expr]
        if expr not in self._automata:
            self._automata[expr] = Automaton(expr, self._regular, self._budget, _UNROLL)
        self._places[name := f"#{len(self._lexemes)}"] = len(self._lexemes)
        self._lexemes.append(expr)
        return Ref(name) if self._shared is None else self._shared.setdefault(expr, Ref(name))

    def _cut(self, expr: Expr) -> Expr:
        if isinstance(expr, Text):
            return Seq(tuple(self._lexeme(Text(char)) for char in expr.text))
        if isinstance(expr, Intersection):
            states = as_rules(name := f"&{len(self._rules)}", expr, self._regular)
            self._rules |= {state: self._lexed(body) for state, body in states.items()}
            return Ref(name)
        return rebuild(expr, map(self._lexeme, children(expr)))

    def _too_greedy(self) -> int:
        """The lexemes that could run on past a match, by a byte that may follow that match."""
        opening, follow = self._follow_sets()
        automata = [self._automata[expr] for expr in self._lexemes]
        next_bytes = dict.fromkeys(follow, 0)
        for place, after in follow.items():
            self._budget.spend(after.bit_count())
            for other in members(after):
                next_bytes[place] |= automata[other].first_bytes

        # Rivals may be allowed at the same moment: at the start, or after two rivals that tie.
        rivals = dict.fromkeys(follow, 0)
        pending = dict.fromkeys(members(opening), opening)
        greedy = 0
        while pending:
            place, met = pending.popitem()
            mine, together = automata[place], 0
            self._budget.spend(met.bit_count() + follow[place].bit_count())
            for rival in members(met):
                if mine.first_bytes & (theirs := automata[rival]).first_bytes:
                    if (mine, theirs) not in self._races:
                        self._races[mine, theirs] = mine.race(theirs)
                    tie, further = self._races[mine, theirs]
                    together |= follow[rival] * tie
                    greedy |= bool(further & next_bytes[place]) << rival
            rivals[place] |= met
            for after in members(follow[place]):
                if new := together & ~rivals[after]:
                    pending[after] = pending.get(after, 0) | new
        return greedy

    def _follow_sets(self) -> tuple[int, dict[int, int]]:
        """The lexemes that can come first, and those that can come after each."""
        firsts = dict.fromkeys(self._rules, (0, False))
        for name, place in self._places.items():
            firsts[name] = 1 << place, self._automata[self._lexemes[place]].nullable
        follow = dict.fromkeys(firsts, 0)

        def visit(expr: Expr, after: int) -> tuple[int, bool]:
            """Note what follows each part, and return what can start `expr` and whether it can be empty."""
            self._budget.spend(1)
            if isinstance(expr, Ref):
                follow[expr.name] |= after
                return firsts[expr.name]
            if isinstance(expr, Repeat):
                first, nullable = visit(expr.item, after)
                if expr.most != 1 and first & ~after:
                    visit(expr.item, after | first)
                return first, nullable or not expr.least
            first, nullable = 0, isinstance(expr, Seq)
            for item in reversed(children(expr)):
                if isinstance(expr, Alt):
                    starts, empty = visit(item, after)
                    first, nullable = first | starts, nullable or empty
                else:
                    starts, empty = visit(item, first | after * nullable)
                    first, nullable = starts | first * empty, nullable and empty
            return first, nullable

        names = list(self._rules)
        previous = None
        while previous != (firsts, follow):
            previous = firsts.copy(), follow.copy()
            names.reverse()  # first sets travel up and follow sets down
            for name in names:
                firsts[name] = visit(self._rules[name], follow[name])
        return firsts[self._start][0], {place: follow[name] for name, place in self._places.items()}
