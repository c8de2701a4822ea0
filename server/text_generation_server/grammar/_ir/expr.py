"""The form that regexes and every EBNF dialect are read into.

Build nodes with the lower-case functions. They leave no part that matches nothing inside a larger
expression, so every path through one can be finished.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from .._errors import GrammarError
from .charsets import ANY, Ranges
from .shuffle_plan import ShufflePlan

# Groups inside groups. The readers and llguidance recurse once or a few times for each.
MAX_NESTING = 50
# Repeats are counted, not unrolled.
MAX_REPEAT = 2**31 - 1
# The characters that one part of a grammar may demand. llguidance lists forced text whole, with the GIL.
MAX_REQUIRED_LENGTH = 100_000


@dataclass(frozen=True, slots=True, eq=False)
class Text:
    text: str


@dataclass(frozen=True, slots=True, eq=False)
class Chars:
    ranges: Ranges


@dataclass(frozen=True, slots=True, eq=False)
class Seq:
    items: tuple["Expr", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Alt:
    items: tuple["Expr", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Repeat:
    item: "Expr"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True, eq=False)
class Rest(Repeat):
    """Any text, at the end of a part of an Intersection that has another part to say where it all ends.

    A part that has come this far is settled, and a search for a match can see so at once.
    """


@dataclass(frozen=True, slots=True, eq=False)
class Ref:
    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Intersection:
    """The texts that match all of `keep`, which is never empty, and none of `drop`.

    Its parts must be regular. It may turn out to match nothing: `shortest_text.example_of` tells.
    """

    keep: tuple["Expr", ...]
    drop: tuple["Expr", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Shuffle:
    """One member or more, in an order that `plan` allows, with a separator between them, and a closing.

    It stands only as the whole of a rule. Written out, it would take a rule for each subset of members.
    """

    plan: ShufflePlan
    items: tuple["Expr", ...]  # references: to the members, the separator and the closing


Expr = Text | Chars | Seq | Alt | Repeat | Ref | Intersection | Shuffle
Rules = dict[str, Expr]

EMPTY = Seq(())
NOTHING = Alt(())
REST = Rest(Chars(ANY), 0, None)


def text(value: str) -> Expr:
    return Text(value) if value else EMPTY


def chars(ranges: Ranges) -> Expr:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return Text(chr(ranges[0][0]))
    return Chars(ranges) if ranges else NOTHING


def seq(parts: Iterable[Expr]) -> Expr:
    items = tuple(part for part in parts if part is not EMPTY)
    if NOTHING in items:
        return NOTHING
    return Seq(items) if len(items) > 1 else items[0] if items else EMPTY


def alt(parts: Iterable[Expr]) -> Expr:
    items = tuple(part for part in parts if part is not NOTHING)
    return Alt(items) if len(items) > 1 else items[0] if items else NOTHING


def repeat(item: Expr, least: int, most: int | None) -> Expr:
    if max(least, most or 0) > MAX_REPEAT:
        raise GrammarError(f"a repeat count may be at most {MAX_REPEAT}")
    if most is not None and least > most:
        raise GrammarError(f"a repeat's minimum, {least}, is above its maximum, {most}")
    if most == 0 or item is EMPTY:
        return EMPTY
    if item is NOTHING:
        return NOTHING if least else EMPTY
    return item if least == most == 1 else Repeat(item, least, most)


def intersection_of(keep: Iterable[Expr], drop: Iterable[Expr] = ()) -> Expr:
    kept, dropped = tuple(keep), tuple(part for part in drop if part is not NOTHING)
    if NOTHING in kept:
        return NOTHING
    return kept[0] if len(kept) == 1 and not dropped else Intersection(kept, dropped)


def shuffle(plan: ShufflePlan, parts: Iterable[Expr]) -> Expr:
    *members, separator, closing = parts
    usable = plan.keeping([member is not NOTHING for member in members])
    if usable is None or NOTHING in (separator, closing):
        return NOTHING
    return Shuffle(usable[0], (*(members[number] for number in usable[1]), separator, closing))


def count(digits: str) -> int:
    """A repeat count as written; one too long to convert is still too large for `repeat`."""
    return int(digits.lstrip("0")[:11] or "0")


def children(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, Seq | Alt | Shuffle):
        return expr.items
    if isinstance(expr, Intersection):
        return expr.keep + expr.drop
    return (expr.item,) if isinstance(expr, Repeat) else ()


def rebuild(expr: Expr, parts: Iterable[Expr]) -> Expr:
    """`expr` with other children."""
    match expr:
        case Seq():
            return seq(parts)
        case Alt():
            return alt(parts)
        case Repeat(_, least, most) if not isinstance(expr, Rest):
            return repeat(seq(parts), least, most)
        case Intersection(keep, _):
            both = list(parts)
            return intersection_of(both[: len(keep)], both[len(keep) :])
        case Shuffle(plan, _):
            return shuffle(plan, parts)
    return expr


def nodes(expr: Expr) -> Iterator[Expr]:
    pending = [expr]
    while pending:
        yield (node := pending.pop())
        pending += children(node)


def references(expr: Expr) -> Iterator[str]:
    pending = [expr]
    while pending:
        node = pending.pop()
        if isinstance(node, Ref):
            yield node.name
        pending += children(node)


def reached(start: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    found: dict[str, None] = {}
    pending = [start]
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = None
            pending += neighbours(name)
    return list(found)


def one_character(expr: Expr) -> Ranges | None:
    """The class that `expr` is, if it is one."""
    if isinstance(expr, Text) and len(expr.text) == 1:
        return ((ord(expr.text), ord(expr.text)),)
    return expr.ranges if isinstance(expr, Chars) else None


def is_plain(expr: Expr) -> bool:
    """Whether `to_regex` can write it."""
    pending = [expr]
    while pending:
        if isinstance(node := pending.pop(), Ref | Intersection):
            return False
        pending += children(node)
    return True


def shortest(expr: Expr, rules: Mapping[str, float], most: int = MAX_REQUIRED_LENGTH) -> float:
    """The length of the shortest match, given those of the rules; infinite if there is none."""
    match expr:
        case Text(value):
            length: float = len(value)
        case Chars():
            length = 1
        case Ref(name):
            length = rules.get(name, math.inf)
        case Seq(items):
            length = sum([shortest(item, rules, most) for item in items])
        case Alt(items):
            length = min([shortest(item, rules, most) for item in items], default=math.inf)
        case Repeat(item, least, _):
            once = shortest(item, rules, most)
            length = once * least if least else 0
        case Intersection(keep, _):  # a lower bound
            length = max([shortest(item, rules, most) for item in keep])
        case Shuffle(plan, items):  # a lower bound
            length = plan.shortest([shortest(item, rules, most) for item in items])
    if most < length < math.inf:
        raise GrammarError(f"one part demands more than {most} characters; lower its minimum")
    return length


def shortest_of_each(
    rules: Rules, error_in: Callable[[str, str], GrammarError], most: int = MAX_REQUIRED_LENGTH
) -> dict[str, float]:
    """For the rules that match some text. It is quickest if each comes after those that it uses."""
    users: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for name, body in reversed(rules.items()):
        for used in references(body):
            users[used][name] = None
    lengths: dict[str, float] = {}
    pending = deque(rules)
    queued = set(rules)
    while pending:
        queued.remove(name := pending.popleft())
        try:
            length = shortest(rules[name], lengths, most)
        except GrammarError as error:
            raise error_in(name, str(error)) from None
        if length < lengths.get(name, math.inf):
            lengths[name] = length
            pending += (user for user in users[name] if user not in queued)
            queued.update(users[name])
    return lengths


def to_regex(expr: Expr) -> str:
    """An expression without Ref or Intersection in the engines' regex syntax, all punctuation escaped."""
    match expr:
        case Text(value):
            return "".join(map(_escape, map(ord, value)))
        case Chars(ranges):
            spans = (_escape(low) + ("" if low == high else "-" + _escape(high)) for low, high in ranges)
            return f"[{''.join(spans)}]"
        case Seq(items):
            return "".join(map(to_regex, items)) or "(?:)"
        case Alt(items):
            return f"(?:{'|'.join(map(to_regex, items))})" if items else r"[^\s\S]"
        case Repeat(item):
            inner = to_regex(item)
            return (inner if isinstance(item, Chars | Alt) else f"(?:{inner})") + quantifier(expr)
        case Ref() | Intersection() | Shuffle():
            raise AssertionError(f"no regex can say {expr}")


def quantifier(expr: Repeat) -> str:
    counted = f"{{{expr.least},{'' if expr.most is None else expr.most}}}"
    return {"{0,}": "*", "{1,}": "+", "{0,1}": "?"}.get(counted, counted)


def _escape(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else rf"\x{{{code:X}}}"
