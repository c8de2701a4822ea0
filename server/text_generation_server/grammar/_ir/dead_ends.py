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
    Text,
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
_Part = tuple[Expr, bool]  # of an intersection, with whether it is kept


def without_dead_ends(expr: Expr) -> Expr:
    """The same texts. `expr` holds no Ref."""
    return expr if is_plain(expr) else _settling(_merging(expr))


def _merging(expr: Expr) -> Expr:
    """Beside a large count, parts that may contradict each other become one small, plain expression."""
    if is_plain(expr):
        return expr
    if not isinstance(expr, Intersection) or _turns(expr) <= _SMALL_COUNT:
        return rebuild(expr, map(_merging, children(expr)))
    parts = _on_one_alphabet(_parts(expr))
    merged, replaced = _merged(parts) if _may_be_doomed(parts) else ([], [])
    keep, drop = (
        [_merging(part) for part, kept in parts if kept == side and (part, kept) not in replaced]
        for side in (True, False)
    )
    return intersection_of([*keep, *merged], drop)


def _on_one_alphabet(parts: list[_Part]) -> list[_Part]:
    """The kept part with the fewest characters comes first. In the others, all of those are "any"."""
    alphabets = {part: _alphabet(part) for part, kept in parts if kept}
    base = min(alphabets, key=lambda part: sum(high - low + 1 for low, high in alphabets[part]))
    if (alphabet := alphabets[base]) == charsets.ANY:
        return parts

    def narrowed(expr: Expr) -> Expr:
        if isinstance(expr, Text):
            return expr if all(charsets.holds(alphabet, ord(char)) for char in expr.text) else NOTHING
        if isinstance(expr, Chars):
            common = charsets.intersection(expr.ranges, alphabet)
            return _ANYTHING.item if common == alphabet else chars(common)
        return rebuild(expr, map(narrowed, children(expr)))

    return [(base, True), *((narrowed(part), kept) for part, kept in parts if (part, kept) != (base, True))]


def _alphabet(expr: Expr) -> Ranges:
    leaves = {node for node in nodes(expr) if isinstance(node, Text | Chars)}
    return charsets.union(
        *(charsets.of(leaf.text) if isinstance(leaf, Text) else leaf.ranges for leaf in leaves)
    )


def _rivals(parts: list[_Part]) -> list[_Part]:
    """Without mere lengths and lists of exceptions, which make no loop hopeless."""
    return [
        (part, kept)
        for part, kept in parts
        if (not _is_length(part) if kept else any(isinstance(node, Repeat) for node in nodes(part)))
    ]


def _may_be_doomed(parts: list[_Part]) -> bool:
    """Whether, counts apart, some text can't be finished though no single part has failed."""
    rivals = _rivals(parts)
    if len(rivals) < 2 and all(kept and is_plain(part) for part, kept in rivals):
        return False
    if rivals[0][1] and len({_alphabet(loop) for loop in nodes(rivals[0][0]) if _is_loop(loop)}) > 1:
        return True  # a search may try the last loop alone, as the \w+ of .+@\w+, where others can't be met
    keep, drop = ([part for part, kept in parts if kept == side] for side in (True, False))
    uncounted = _settling(_uncounted(intersection_of(keep, drop), more=True))
    derivatives, budget = Derivatives({}, _ROOM), _budget_for(uncounted, _MAX_MOVES)
    try:
        states, moves = reachable(
            derivatives.terminal(uncounted), derivatives.step, classes_of(nodes(uncounted)), budget
        )
    except GrammarError:
        return True
    finishing = leading_to({number for number, state in enumerate(states) if state.nullable}, moves)
    return len(finishing) + (DEAD in states) < len(states)


def _parts(expr: Expr) -> list[_Part]:
    if not isinstance(expr, Intersection):
        return [(expr, True)]
    return [*(each for part in expr.keep for each in _parts(part)), *((part, False) for part in expr.drop)]


def _merged(parts: list[_Part]) -> tuple[list[Expr], list[_Part]]:
    """At most one expression that all matches of the parts fit, and the parts that it makes needless."""
    classes = classes_of(node for part, _ in parts for node in nodes(part))
    whole: Dfa | None = None
    merged, replaced = [], []
    for part, kept in _rivals(parts)[:_MAX_MERGED]:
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


def _is_loop(expr: Expr) -> bool:
    return (
        isinstance(expr, Repeat) and (expr.most is None or expr.most > _SMALL_COUNT) and not _is_length(expr)
    )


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
