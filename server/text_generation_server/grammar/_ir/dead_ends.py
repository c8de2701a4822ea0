"""Rewrites intersections so that a text that can't be finished fails at once.

Whoever asks whether a text can still be finished, as llguidance does of each state of its lexer, must
otherwise search all that can follow. Beside a count such as `maxLength`, no state of that search repeats,
so it runs to the end of the count, and past any work limit.
"""

from contextlib import suppress

from .._errors import GrammarError, WorkBudget
from . import charsets as charsets
from .charsets import Ranges
from .derivatives import DEAD, Derivatives
from .dfa import Dfa, classes_of, explore, leading_to, product, reachable, to_expr
from .expr import (
    NOTHING,
    REST,
    Alt,
    Chars,
    Expr,
    Intersection,
    Repeat,
    Rest,
    Seq,
    alt,
    chars,
    children,
    intersection_of,
    is_plain,
    nodes,
    one_character,
    rebuild,
    repeat,
    seq,
)

_SMALL_COUNT = 16  # turns of repeats, nested ones multiplied, that an automaton may spell out
_MAX_MOVES = 20_000  # of one automaton, about 10 µs each
_ROOM = 10 * _MAX_MOVES  # for the moves of its parts
_MAX_MERGED = 16  # parts
_MAX_NODES = 1000  # of the expression that replaces some parts

_ANYTHING = Repeat(REST.item, 0, None)


def without_dead_ends(expr: Expr) -> Expr:
    """The same texts. `expr` holds no Ref."""
    return expr if is_plain(expr) else _settling(_merging(expr))


def _merging(expr: Expr) -> Expr:
    """Where parts contradict each other, as many as possible become one plain expression."""
    if is_plain(expr):
        return expr
    if not isinstance(expr, Intersection) or _turns(expr) <= _SMALL_COUNT or not _may_be_doomed(expr):
        return rebuild(expr, map(_merging, children(expr)))
    parts = _parts(expr)
    merged, replaced = _merged(parts)
    keep, drop = (
        [_merging(part) for part, kept in parts if kept == side and (part, kept) not in replaced]
        for side in (True, False)
    )
    return intersection_of([*keep, *merged], drop)


def _may_be_doomed(expr: Intersection) -> bool:
    """Whether, counts apart, some text can't be finished though no single part has failed."""
    rivals = [(part, kept) for part, kept in _parts(expr) if not (kept and _is_length(part))]
    if len(rivals) < 2 and all(kept and is_plain(part) for part, kept in rivals):
        return False
    uncounted = _settling(_uncounted(expr, more=True))
    derivatives, budget = Derivatives({}, _ROOM), _budget_for(uncounted, _MAX_MOVES)
    try:
        states, moves = reachable(
            derivatives.terminal(uncounted), derivatives.step, classes_of(nodes(uncounted)), budget
        )
    except GrammarError:
        return True
    finishing = leading_to({number for number, state in enumerate(states) if state.nullable}, moves)
    return len(finishing) + (DEAD in states) < len(states)


def _parts(expr: Expr) -> list[tuple[Expr, bool]]:
    """Each with whether it is kept."""
    if not isinstance(expr, Intersection):
        return [(expr, True)]
    return [*(each for part in expr.keep for each in _parts(part)), *((part, False) for part in expr.drop)]


def _merged(parts: list[tuple[Expr, bool]]) -> tuple[list[Expr], list[tuple[Expr, bool]]]:
    """At most one expression that all matches of the parts fit, and the parts that it makes needless."""
    classes = classes_of(node for part, _ in parts for node in nodes(part))
    whole: Dfa | None = None
    merged, replaced = [], []
    for part, kept in parts[:_MAX_MERGED]:
        with suppress(GrammarError):  # then the part stays as it is
            dfa = _automaton(_uncounted(part, kept), kept, classes)
            dfa = product(whole, dfa, WorkBudget(_MAX_MOVES, "too large")) if whole else dfa
            merged, whole = [to_expr(dfa, WorkBudget(_MAX_NODES, "too large"))], dfa
            if _turns(part) <= _SMALL_COUNT:
                replaced.append((part, kept))
    return merged, replaced


def _automaton(expr: Expr, kept: bool, classes: list[Ranges]) -> Dfa:
    derivatives = Derivatives({}, _ROOM)
    start, budget = derivatives.terminal(_open_ended(expr)), _budget_for(expr, _MAX_MOVES // 4)
    return explore(start, derivatives.step, lambda state: state.nullable == kept, classes, budget)


def _budget_for(expr: Expr, moves: int) -> WorkBudget:
    """A move of a large expression takes longer."""
    return WorkBudget(moves * 50 // max(50, sum(1 for _ in nodes(expr))), "too large")


def _turns(expr: Expr) -> int:
    inner = max(map(_turns, children(expr)), default=1)
    return inner * (expr.most or expr.least or 1) if isinstance(expr, Repeat) else inner


def _uncounted(expr: Expr, more: bool) -> Expr:
    """Without large counts, so that it matches more texts, or else fewer."""
    if _turns(expr) <= _SMALL_COUNT:
        return expr
    if isinstance(expr, Intersection):
        keep = [_uncounted(part, more) for part in expr.keep]
        return intersection_of(keep, [_uncounted(part, not more) for part in expr.drop])
    parts = [_uncounted(child, more) for child in children(expr)]
    if isinstance(expr, Repeat) and (expr.most or expr.least) > 1:
        return repeat(parts[0], min(expr.least, 1), None) if more else NOTHING
    return rebuild(expr, parts)


def _is_length(expr: Expr) -> bool:
    return isinstance(expr, Repeat) and isinstance(expr.item, Chars) and expr.item.ranges == charsets.ANY


def _settling(expr: Expr) -> Expr:
    """With `REST` for the "anything" that ends a part, as that of a look-ahead does."""
    if not isinstance(expr, Intersection):
        return _ANYTHING if isinstance(expr, Rest) else rebuild(expr, map(_settling, children(expr)))
    keep = list(map(_open_ended, expr.keep))
    if all(REST in nodes(part) for part in keep):
        keep[0] = _settling(expr.keep[0])
    return intersection_of(keep, map(_open_ended, expr.drop))


def _open_ended(expr: Expr) -> Expr:
    if isinstance(expr, Alt | Intersection):
        return rebuild(expr, map(_open_ended, children(expr)))
    if isinstance(expr, Seq) and expr.items:
        first, last = seq(expr.items[:-1]), _open_ended(expr.items[-1])
        return _before_rest(first) if last is REST else seq([_settling(first), last])
    if isinstance(expr, Repeat) and _is_length(expr) and expr.most is None:
        return _before_rest(expr)
    return _settling(expr)


def _before_rest(expr: Expr) -> Expr:
    """`expr` and then `REST`, which takes the turns that a repeat at the end can do without."""
    if isinstance(expr, Alt):
        options = list(map(_before_rest, expr.items))
        return REST if REST in options else alt(options)
    if isinstance(expr, Seq) and expr.items:
        first, last = seq(expr.items[:-1]), _before_rest(expr.items[-1])
        return _before_rest(first) if last is REST else seq([_settling(first), last])
    if isinstance(expr, Repeat):
        if not expr.least:
            return REST
        item = _earliest(expr.item)
        return seq([repeat(_settling(item), expr.least - 1, expr.least - 1), _before_rest(item)])
    return seq([_settling(expr), REST])


def _earliest(expr: Expr) -> Expr:
    r"""`[^\d]*\d` for `.*\d`, which has far fewer states in a count. Only `REST`, or itself, may follow."""
    match expr:
        case Seq((Repeat(Chars(skipped), 0, None), last)) if (sought := one_character(last)) is not None:
            return seq([repeat(chars(charsets.difference(skipped, sought)), 0, None), last])
    return expr
