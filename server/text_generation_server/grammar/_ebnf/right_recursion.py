"""Turns right recursion into left recursion, with the same texts and no new ambiguity.

An Earley parser completes every level of a right recursion wherever the text could end, so each token would
cost more than the last. A left recursion has one level open at a time.
"""

from collections.abc import Iterator
from dataclasses import replace

from .._ir.expr import EMPTY, Alt, Expr, Ref, Repeat, Rules, Seq, alt, reached, references, seq
from .._ir.grammar_ir import GrammarIR

# Each way into a cycle gets its own copy of the cycle's rules. Past both bounds the cycle stays as it is, as
# the copies would slow every mask.
_MOST_COPIES, _FEW_RULES = 3, 400
_MAX_NEW_RULES = 4000  # in all

# A rule's texts, by the rule of the cycle that they end in and without it. None has those that leave.
_Split = dict[str | None, Expr]


def left_recursive(ir: GrammarIR) -> GrammarIR:
    rules, room = dict(ir.rules), _MAX_NEW_RULES
    if not (cycles := list(_cycles({name: [*_tails(body, rules)] for name, body in rules.items()}))):
        return ir
    cycle_of = {name: cycle for cycle in cycles for name in cycle}
    splits = {name: _split(rules[name], cycle) for name, cycle in cycle_of.items()}
    parts = (
        part for name, body in rules.items() for part in (splits[name].values() if name in splits else [body])
    )
    entered = {ir.start, *(name for part in parts for name in references(part))}
    for cycle in cycles:
        entries = [name for name in cycle if name in entered]
        size = len(entries) * len(cycle)
        if size <= room and (len(entries) <= _MOST_COPIES or size <= _FEW_RULES):
            room -= size
            for entry in entries:
                rules |= _from(entry, {name: splits[name] for name in cycle})
    used = reached(ir.start, lambda name: references(rules.get(name, EMPTY)))
    return replace(ir, rules={name: rules[name] for name in used if name in rules})


def _from(entry: str, splits: dict[str, _Split]) -> Rules:
    """`entry` anew, and for each rule of its cycle one for the texts that lead from `entry` to there."""
    ways: dict[str | None, list[Expr]] = {entry: [EMPTY]}
    for name, split in splits.items():
        for target, part in split.items():
            ways.setdefault(target, []).append(seq([Ref(f"{entry}\0{name}"), part]))
    return {entry if name is None else f"{entry}\0{name}": alt(options) for name, options in ways.items()}


def _split(expr: Expr, cycle: dict[str, None]) -> _Split:
    split: _Split = {}
    match expr:
        case Ref(name) if name in cycle:
            split = {name: EMPTY}
        case Seq((*first, last)):
            split = {target: seq([*first, part]) for target, part in _split(last, cycle).items()}
        case Alt(items):
            options = [_split(item, cycle) for item in items]
            for target in {target: None for option in options for target in option}:
                split[target] = alt(option[target] for option in options if target in option)
        case Repeat(item, 0, 1):
            split = _split(Alt((item, EMPTY)), cycle)
    return split if any(split) else {None: expr}


def _tails(expr: Expr, rules: Rules) -> Iterator[str]:
    """The rules that it may end in."""
    match expr:
        case Ref(name) if name in rules:
            yield name
        case Seq((*_, last)) | Repeat(last, 0, 1):
            yield from _tails(last, rules)
        case Alt(items):
            for item in items:
                yield from _tails(item, rules)


def _cycles(graph: dict[str, list[str]]) -> Iterator[dict[str, None]]:
    """The strongly connected components that have an edge (Kosaraju)."""
    finished, seen = [], set()
    pending = [(name, False) for name in graph]
    while pending:
        name, done = pending.pop()
        if done:
            finished.append(name)
        elif name not in seen:
            seen.add(name)
            pending += [(name, True), *((each, False) for each in graph[name])]
    sources: dict[str, list[str]] = {name: [] for name in graph}
    for name, targets in graph.items():
        for target in targets:
            sources[target].append(name)
    for name in reversed(finished):
        if name in seen:
            component = reached(name, lambda each: filter(seen.__contains__, sources[each]))
            seen.difference_update(component)
            if len(component) > 1 or name in graph[name]:
                yield dict.fromkeys(component)
