"""Tries the hardest masks of a grammar's look-aheads while it can still be refused.

A pattern deep in a schema is otherwise first met in the middle of an answer. Its masks are hardest while
all its conditions are open, and most of all if its count is then about to run out.
"""

from contextlib import suppress

from .._errors import GrammarError, brief
from .._ir.expr import Expr, Intersection, Repeat, Rest, children, intersection_of, nodes, rebuild, repeat
from .._ir.grammar_ir import GrammarIR
from .._ir.shortest_text import example_of
from .llguidance import LlguidanceEngine
from .llguidance_syntax import write

_MAX_TERMINALS = 8  # of one grammar, those with the most conditions; each takes 10 ms or more
_SLACK = 8  # characters beyond a short match, which one token can use up


def rehearse(ir: GrammarIR, engine: LlguidanceEngine) -> None:
    conditions = {
        name: sum(isinstance(node, Rest) for node in nodes(body)) for name, body in ir.terminals.items()
    }
    for name in sorted(filter(conditions.get, conditions), key=conditions.__getitem__)[-_MAX_TERMINALS:]:
        body, example = ir.terminals[name], None
        with suppress(GrammarError):
            example = example_of(body, ir.terminals)
        if example is None:
            continue
        for version in dict.fromkeys([body, _clipped(body, len(example) + _SLACK)]):
            if not engine.copes(write(GrammarIR(name, {}, ir.terminals | {name: version})), example):
                raise GrammarError(
                    f"a pattern that matches {brief(example)} has too many conditions to enforce at once; "
                    r"drop a look-ahead, lower its count, or write ASCII classes such as [^A-Za-z0-9] for \W"
                )


def _clipped(expr: Expr, most: int) -> Expr:
    """With no count above `most`; `expr` itself if it has none."""
    if not any(isinstance(node, Repeat) and (node.most or 0) > most for node in nodes(expr)):
        return expr
    if isinstance(expr, Intersection):
        return intersection_of([_clipped(part, most) for part in expr.keep], expr.drop)
    parts = [_clipped(part, most) for part in children(expr)]
    if isinstance(expr, Repeat) and expr.most is not None:
        return repeat(parts[0], expr.least, max(min(expr.most, most), expr.least))
    return rebuild(expr, parts)
