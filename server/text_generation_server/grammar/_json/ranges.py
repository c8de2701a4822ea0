"""The decimal numbers between two bounds, as a regular expression.

Every run of digits has an end, or a model could write zeros until its budget is spent.
"""

import math
import sys
from decimal import ROUND_CEILING, Context, Decimal
from functools import lru_cache

from .._ir.expr import NOTHING, Chars, Expr, Text, alt, chars, repeat, seq, text

# Unless a bound has more.
MAX_WHOLE_DIGITS = 39  # of 2**128
MAX_PLACES = 22  # JavaScript prints 17 digits after as many as 5 zeros

DIGIT = Chars(((ord("0"), ord("9")),))
MINUS = Text("-")
POINT = Text(".")
FRACTION = repeat(seq([POINT, repeat(DIGIT, 1, MAX_PLACES)]), 0, 1)
EXPONENT_MARK = Chars(((ord("E"),) * 2, (ord("e"),) * 2))

_INFINITY = Decimal("Infinity")
_EXACT = Context(prec=700, rounding=ROUND_CEILING)  # holds the sum of any two doubles
_DOUBLE = Context(prec=15, rounding=ROUND_CEILING)  # digits that survive being parsed
_SMALL_STEP = Decimal("1e-15")
_EXACT_INTEGER = 2**53
_SMALLEST, _LARGEST = Decimal(repr(math.ulp(0))), Decimal(repr(sys.float_info.max))
_OVERFLOW = 2**1024 - 2**970  # the least number that is parsed as infinity
_PLAIN_EXPONENTS = range(-4, 16)  # neither Python nor JavaScript prints these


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


def zeros_after(places: int) -> Expr:
    """Those that may follow so many digits of a fraction."""
    return repeat(Text("0"), 0, max(MAX_PLACES - places, 0))


def scientific(low: Decimal, high: Decimal) -> Expr:
    """The positive doubles, with one digit before the point and an exponent; NOTHING if none needs one."""
    return _scientific(max(low, _SMALLEST), min(high, _LARGEST))


@lru_cache(64)  # most ranges start at 0 or have no end
def _scientific(low: Decimal, high: Decimal) -> Expr:
    first, last = low.adjusted(), high.adjusted()
    if low > high or (first in _PLAIN_EXPONENTS and last in _PLAIN_EXPONENTS):
        return NOTHING
    floor, ceiling = low.scaleb(-first, _EXACT), high.scaleb(-last, _EXACT)
    if first == last:
        return seq([_magnitudes(floor, ceiling), _exponents(first, last)])
    options = [seq([_digits(1, 9), FRACTION, _exponents(first + (floor > 1), last - 1)])]
    if floor > 1 and first not in _PLAIN_EXPONENTS:
        options.append(seq([_magnitudes(floor, _INFINITY, 9), _exponents(first, first)]))
    if last not in _PLAIN_EXPONENTS:
        options.append(seq([_magnitudes(Decimal(1), ceiling), _exponents(last, last)]))
    return alt(options)


def _exponents(low: int, high: int) -> Expr:
    padding = repeat(Text("0"), 0, 1)
    positive = seq([repeat(Text("+"), 0, 1), padding, _naturals(max(low, 0), high)])
    return seq([EXPONENT_MARK, alt([positive, seq([MINUS, padding, _naturals(max(-high, 1), -low)])])])


def _magnitudes(low: Decimal, high: Decimal, most: float = math.inf) -> Expr:
    """If `high` is infinite, what precedes the point is at `most`."""
    if low > high or low == _INFINITY:  # which is what follows the largest double
        return NOTHING
    first, above = _split(low)
    last, below = (most + 1, "") if high == _INFINITY else _split(high)
    if first == last:
        return seq([Text(str(first)), _fraction(above, below)])
    return alt(
        [
            seq([Text(str(first)), _fraction(above, None)]) if above else NOTHING,
            seq([_naturals(first + bool(above), last - 1), FRACTION]),
            seq([Text(str(last)), _fraction("", below)]) if high < _INFINITY else NOTHING,
        ]
    )


def _split(value: Decimal) -> tuple[int, str]:
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    return int(whole), fraction.rstrip("0")


def _fraction(low: str, high: str | None) -> Expr:
    """A point and digits from 0.`low` to 0.`high`, or up to 1; or nothing at all, if 0 is among them."""
    if not low and high and len(high) <= MAX_PLACES:
        return repeat(seq([POINT, _digits_up_to(high)]), 0, 1)
    size = max(len(low), len(high or ""), 1)
    floor, ceiling = low.ljust(size, "0"), "9" * size if high is None else high.ljust(size, "0")
    options = [
        seq([text(start), digits, repeat(DIGIT, 0, free + max(MAX_PLACES - size, 0))])
        for start, digits, free in _blocks(floor, ceiling, high is None)
    ]
    # Digits that stop early are followed by zeros. `_blocks` leaves out those that follow a bound so far.
    stops = {bound[:end] for bound in (floor, ceiling) for end in range(1, size)}
    options += [Text(stop) for stop in sorted(stops) if floor <= stop.ljust(size, "0")]
    if high is not None:
        options.append(seq([Text(ceiling), zeros_after(size)]))
    return repeat(seq([POINT, alt(options)]), 1 if low else 0, 1)


def _digits_up_to(high: str) -> Expr:
    """Nested, which is half as long as `_blocks` would make it. Every unbounded number has one."""
    rest = zeros_after(len(high))
    for places, digit in reversed(list(enumerate(high, 1))):
        lower = _digits(0, int(digit) - 1) if digit != "0" else NOTHING
        digits = alt([seq([lower, repeat(DIGIT, 0, MAX_PLACES - places)]), seq([Text(digit), rest])])
        rest = repeat(digits, 0, 1)
    return digits


def _naturals(low: float, high: float) -> Expr:
    if low > high:
        return NOTHING
    if high == math.inf:
        high = 10 ** max(MAX_WHOLE_DIGITS, len(str(low)) + 1) - 1
        if low <= sys.float_info.max:
            high = min(high, _OVERFLOW - 1)
    floor, ceiling = str(low), str(high)
    if len(floor) == len(ceiling):
        return _same_length(floor, ceiling)
    # The lengths of which every number is in the range.
    shortest = len(floor) + (low != 10 ** (len(floor) - 1))
    longest = len(ceiling) - (high != 10 ** len(ceiling) - 1)
    options = [_same_length(floor, "9" * len(floor))] if shortest > len(floor) else []
    if shortest <= longest:
        options.append(seq([_digits(1, 9), repeat(DIGIT, shortest - 1, longest - 1)]))
    if longest < len(ceiling):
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
