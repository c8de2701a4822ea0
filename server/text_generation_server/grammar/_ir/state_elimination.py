"""Writes the paths through a graph as expressions, by taking out one state after another."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache

from .._errors import WorkBudget
from .expr import EMPTY, Alt, Expr, Repeat, Seq, Text, alt, children, repeat, seq

Edge = tuple[Hashable, Expr, Hashable]

_MAX_UNNAMED = 200  # nodes


def paths(
    edges: Iterable[Edge], named: Callable[[Expr], Expr] | None, budget: WorkBudget
) -> dict[Hashable, Expr]:
    """The texts that lead from the first edge's source to each state that no edge leaves.

    `named` makes a rule of a large or shared part, which keeps the result's size polynomial. Each new edge
    then costs one unit. Without `named`, each node of the expressions under way does.
    """
    leaving: dict[Hashable, dict[Hashable, Expr]] = {None: {}}
    entering: defaultdict[Hashable, dict[Hashable, None]] = defaultdict(dict)

    @cache
    def size(expr: Expr) -> int:
        return 1 + sum(map(size, children(expr)))

    def link(source: Hashable, expr: Expr, target: Hashable) -> None:
        known = leaving.setdefault(source, {})
        expr = _either(old, expr) if (old := known.get(target)) else expr
        budget.spend(1 if named else size(expr) - (size(old) if old else 0))
        known[target] = named(expr) if named and size(expr) > _MAX_UNNAMED else expr
        entering[target][source] = None

    def for_each(users: int, expr: Expr) -> Expr:
        return named(expr) if named and users > 1 and size(expr) > 2 else expr

    for source, expr, target in edges:
        if len(leaving) == 1:
            link(None, EMPTY, source)
        link(source, expr, target)

    def cost(state: Hashable) -> int:
        """The ways through it or, where no part gets a name, their size, which keeps trees shallow."""
        ins, outs = entering[state], leaving[state]
        if named:
            return len(ins) * len(outs)
        heads = sum(size(leaving[source][state]) for source in ins)
        return heads * len(outs) + sum(map(size, outs.values())) * len(ins)

    # The cheapest states go first, and among those the last.
    states = list(leaving)
    queue = sorted((cost(state), -at) for at, state in enumerate(states) if at)
    numbers = {state: at for at, state in enumerate(states) if at}
    while queue:
        known, at = heapq.heappop(queue)
        if (state := states[-at]) not in leaving or known != cost(state):
            continue
        if not named:
            removed = (leaving[source][state] for source in entering[state] if source != state)
            budget.spend(-sum(map(size, (*removed, *leaving[state].values()))))
        outs = leaving.pop(state)
        loop = repeat(outs.pop(state, EMPTY), 0, None)
        sources = [source for source in entering.pop(state) if source != state]
        loop = for_each(len(outs), loop)
        outs = {target: for_each(len(sources), _then(loop, expr)) for target, expr in outs.items()}
        for source in sources:
            before = for_each(len(outs), leaving[source].pop(state))
            for target, after in outs.items():
                link(source, _then(before, after), target)
        for target in outs:
            del entering[target][state]
        for each in (*sources, *outs):
            if each in numbers:
                heapq.heappush(queue, (cost(each), -numbers[each]))
    return leaving[None]


def _then(first: Expr, second: Expr) -> Expr:
    """Runs of the same part become counts again, and letters texts."""
    heads, tails = (part.items if isinstance(part, Seq) else (part,) for part in (first, second))
    if not heads or not tails:
        return seq([first, second])
    middle: tuple[Expr, ...] = heads[-1], tails[0]
    match middle:
        case (head, Repeat(item, least, most)) if item is head:
            middle = (Repeat(item, least + 1, most and most + 1),)
        case (Text(head_text), Text(tail_text)):
            middle = (Text(head_text + tail_text),)
        case (head, tail) if head is tail:
            middle = (Repeat(head, 2, 2),)
    return seq([*heads[:-1], *middle, *tails[1:]])


def _either(first: Expr, second: Expr) -> Expr:
    if first is not EMPTY and second is not EMPTY:
        return alt([*(first.items if isinstance(first, Alt) else [first]), second])
    other = second if first is EMPTY else first
    if isinstance(other, Repeat) and other.least <= 1:
        return Repeat(other.item, 0, other.most)
    return repeat(other, 0, 1)
