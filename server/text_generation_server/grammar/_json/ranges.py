"""The decimal numbers between two bounds, as a regular expression."""

import math
from decimal import ROUND_CEILING, Context, Decimal

from .._ir.expr import NOTHING, Chars, Expr, Text, alt, chars, repeat, seq, text

DIGIT = Chars(((ord("0"), ord("9")),))
MINUS = Text("-")
POINT = Text(".")
FRACTION = repeat(seq([POINT, repeat(DIGIT, 1, None)]), 0, 1)

_INFINITY = Decimal("Infinity")
_EXACT = Context(prec=700, rounding=ROUND_CEILING)  # holds the sum of any two doubles
_DOUBLE = Context(prec=15, rounding=ROUND_CEILING)  # digits that survive being parsed
_SMALL_STEP = Decimal("1e-15")
_EXACT_INTEGER = 2**53
_DIGITS = repeat(DIGIT, 0, None)


def lowest(bound: float, exclusive: bool, roomy: bool) -> Decimal:
    """An inclusive lower bound that still holds once a number is parsed to a double.

    1.00000000000000000001 is above 1 only until then. If the range is `roomy`, a short bound will do.
    """
    if bound == -math.inf:
        return -_INFINITY
    if abs(bound) >= _EXACT_INTEGER and (
        exclusive or Decimal(repr(float(bound))) != bound or float(bound) != bound
    ):
        return Decimal(repr(math.nextafter(bound, math.inf)))
    value = Decimal(repr(bound))
    if not roomy:
        return Decimal(repr(math.nextafter(bound, math.inf))) if exclusive else value
    if exclusive or 0 < abs(value) < _SMALL_STEP**2:
        return _DOUBLE.add(value.quantize(_SMALL_STEP, context=_EXACT), _SMALL_STEP)
    return value


def lowest_integer(bound: float, exclusive: bool) -> float:
    if bound == -math.inf:
        return bound
    # A large float may be read as its digits, or as the double nearest to them.
    value = max(Decimal(repr(bound)), Decimal(bound)) if abs(bound) >= _EXACT_INTEGER else bound
    return math.floor(value) + 1 if exclusive else math.ceil(value)


def integers(low: float, high: float) -> Expr:
    return alt([_naturals(max(low, 0), high), seq([MINUS, _naturals(max(-high, 1), -low)])])


def decimals(low: Decimal, high: Decimal) -> Expr:
    """Without an exponent."""
    zero = Decimal(0)
    negative = _magnitudes(max(high.copy_negate(), zero), low.copy_negate()) if low < 0 else NOTHING
    return alt([_magnitudes(max(low, zero), high), seq([MINUS, negative])])


def _magnitudes(low: Decimal, high: Decimal) -> Expr:
    if low > high or low == _INFINITY:  # which is what follows the largest double
        return NOTHING
    first, above = _split(low)
    last, below = (math.inf, "") if high == _INFINITY else _split(high)
    if first == last:
        return seq([Text(str(first)), _fraction(above, below)])
    return alt(
        [
            seq([Text(str(first)), _fraction(above, None)]) if above else NOTHING,
            seq([_naturals(first + bool(above), last - 1), FRACTION]),
            seq([Text(str(last)), _fraction("", below)]) if last < math.inf else NOTHING,
        ]
    )


def _split(value: Decimal) -> tuple[int, str]:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return int(whole), fraction.rstrip("0")


def _fraction(low: str, high: str | None) -> Expr:
    """A point and digits from 0.`low` to 0.`high`, or up to 1; or nothing at all, if 0 is among them."""
    size = max(len(low), len(high or ""), 1)
    floor, ceiling = low.ljust(size, "0"), "9" * size if high is None else high.ljust(size, "0")
    options = [
        seq([text(start), digits, _DIGITS]) for start, digits, _ in _blocks(floor, ceiling, high is None)
    ]
    # Digits that stop early are followed by zeros. `_blocks` leaves out those that follow a bound so far.
    stops = {bound[:end] for bound in (floor, ceiling) for end in range(1, size)}
    options += [Text(stop) for stop in sorted(stops) if floor <= stop.ljust(size, "0")]
    if high is not None:
        options.append(seq([Text(ceiling), repeat(Text("0"), 0, None)]))
    return repeat(seq([POINT, alt(options)]), 1 if low else 0, 1)


def _naturals(low: float, high: float) -> Expr:
    if low > high:
        return NOTHING
    floor = str(low)
    ceiling = "" if high == math.inf else str(high)
    if len(floor) == len(ceiling):
        return _same_length(floor, ceiling)
    # The lengths of which every number is in the range.
    shortest = len(floor) + (low != 10 ** (len(floor) - 1))
    longest = len(ceiling) - (high != 10 ** len(ceiling) - 1) if ceiling else None
    options = [_same_length(floor, "9" * len(floor))] if shortest > len(floor) else []
    if longest is None or shortest <= longest:
        options.append(seq([_digits(1, 9), repeat(DIGIT, shortest - 1, longest and longest - 1)]))
    if longest is not None and longest < len(ceiling):
        options.append(_same_length("1".ljust(len(ceiling), "0"), ceiling))
    return alt(options)


def _same_length(floor: str, ceiling: str) -> Expr:
    blocks = _blocks(floor, ceiling, True)
    return alt(seq([text(start), digits, repeat(DIGIT, free, free)]) for start, digits, free in blocks)


def _blocks(floor: str, ceiling: str, inclusive: bool) -> list[tuple[str, Expr, int]]:
    """The strings between two of one length, as: fixed digits, a class, and how many free ones follow."""
    size = len(floor)
    fork = next((at for at in range(size) if floor[at] != ceiling[at]), size - 1)
    # From these places on, a bound restricts nothing.
    low_end = max(len(floor.rstrip("0")) - 1, fork)
    high_end = max(len(ceiling.rstrip("9")) - 1, fork) if inclusive else size - 1

    def above(at: int) -> int:
        return int(floor[at]) + (at < low_end)

    def below(at: int) -> int:
        return int(ceiling[at]) - (at < high_end or not inclusive)

    spans = [(floor[:fork], above(fork), below(fork))]
    spans += [(floor[:at], above(at), 9) for at in range(fork + 1, low_end + 1)]
    spans += [(ceiling[:at], 0, below(at)) for at in range(fork + 1, high_end + 1)]
    return [(start, _digits(a, b), size - len(start) - 1) for start, a, b in spans if a <= b]


def _digits(low: int, high: int) -> Expr:
    return chars(((ord("0") + low, ord("0") + high),))
