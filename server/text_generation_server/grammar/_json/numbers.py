"""Numbers as regular expressions. A multiple is exact in decimal: 0.07 is one of 0.01."""

import math
from decimal import Decimal
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from .._errors import GrammarError
from .._ir import charsets as charsets
from .._ir.expr import EMPTY, NOTHING, Chars, Expr, Text, alt, chars, intersection_of, repeat, seq
from .._ir.shortest_text import example_of, matches
from .builder import IRBuilder
from .ranges import (
    DIGIT,
    EXPONENT_MARK,
    FRACTION,
    MINUS,
    POINT,
    decimals,
    integers,
    lowest,
    lowest_integer,
    scientific,
    zeros_after,
)
from .shapes import NUMBER, Number, common_multiple, disputed, exact, is_rounded

# A multiple is recognised by its remainder after each digit, which takes a terminal for each of both.
MAX_REMAINDERS = 1500
MAX_MULTIPLE_DIGITS = 18  # of an integer
_DOUBLE_DIGITS = 15  # no parser rounds a number of so few to another
_FEW_MULTIPLES = 128  # are listed instead

_NO_FRACTION = repeat(seq([POINT, Text("0"), zeros_after(1)]), 0, 1)
_SIGN = repeat(MINUS, 0, 1)
_SHORT = seq([_SIGN, repeat(Chars(charsets.of(".0123456789")), 1, _DOUBLE_DIGITS)])
_INTEGER = integers(-math.inf, math.inf)
_BELOW_200 = seq([repeat(Chars(charsets.of("01")), 0, 1), repeat(DIGIT, 1, 2)])
# Whatever digits precede it, the number becomes neither infinite nor zero.
_SAFE_EXPONENT = seq([EXPONENT_MARK, repeat(Chars(charsets.of("+-")), 0, 1), _BELOW_200])
_ANY_DECIMAL = seq([_SIGN, integers(0, math.inf), FRACTION, repeat(_SAFE_EXPONENT, 0, 1)])


class Language(NamedTuple):
    expr: Expr
    size: float  # it holds at least this many different numbers


class Numbers:
    def __init__(self, builder: IRBuilder) -> None:
        self._builder = builder
        self._languages: dict[Number, Language] = {}
        self._named: dict[Expr, Expr] = {NOTHING: NOTHING}
        self._multiples: dict[tuple[Fraction, int, bool], _Multiples] = {}

    def language(self, shape: Number) -> Language:
        if shape not in self._languages:
            self._languages[shape] = self._language(shape)
        return self._languages[shape]

    def _language(self, shape: Number) -> Language:
        if shape.among is not None:
            spellings = (text for value in sorted(shape.among) for text in _spellings(value, shape.integer))
            return Language(alt(map(Text, spellings)), len(shape.among))
        step = common_multiple(shape.step or Fraction(1), Fraction(1)) if shape.integer else shape.step
        if step is None or (step == 1 and shape.integer and not shape.off_steps):
            if shape == NUMBER:
                return Language(alt([_ANY_DECIMAL, self._scientific(shape.low, shape.high)]), math.inf)
            span = self._span(shape)
            if not shape.off_steps or span.expr is NOTHING:
                return span
            if shape.low[0] == shape.high[0]:
                return span if shape.holds(shape.low[0]) else Language(NOTHING, 0)
            return self._restricted(shape, span.expr, None, span.size)

        low, high = shape.low[0], shape.high[0]
        first = math.ceil(exact(low) / step) if low > -math.inf else None
        last = math.floor(exact(high) / step) if high < math.inf else None
        if first is not None and last is not None and last - first < _FEW_MULTIPLES:
            texts = [text for n in range(first, last + 1) if (text := _decimal(n * step, shape))]
            return Language(alt(_with_zeros(text, shape.integer) for text in texts), len(texts))
        return self._restricted(shape, self._span(shape).expr, step, _FEW_MULTIPLES // 8)

    def _span(self, shape: Number) -> Language:
        """The range, cut at the numbers that are left out."""
        holes = sorted(value for value in shape.other_than if shape.low[0] <= value <= shape.high[0])
        edges = [shape.low, *((hole, True) for hole in holes), (shape.high[0], not shape.high[1])]
        options: list[Expr] = []
        size = 0.0
        for (low, above), (high, below) in pairwise(edges):
            first, last = lowest_integer(low, above), -lowest_integer(-high, below)
            whole = max(min(last, 10**300) - max(first, -(10**300)) + 1, 0)
            if shape.integer:
                options.append(_INTEGER if -first == last == math.inf else integers(first, last))
                size += whole
                continue
            roomy = high - low > 1e-9
            floor, ceiling = lowest(low, above, roomy), lowest(-high, below, roomy).copy_negate()
            options.append(decimals(floor, ceiling))
            size += (
                math.inf if high - low > 1e-6 * max(min(abs(low), abs(high), 1e300), 1) else floor <= ceiling
            )
            if floor > first or ceiling < last:  # integers are compared exactly, however long
                options.append(integers(first, last))
            if not shape.step and not shape.off_steps:
                options.append(self._scientific((low, above), (high, not below)))
        return Language(alt(options), size)

    def _scientific(self, low: tuple[float, bool], high: tuple[float, bool]) -> Expr:
        """The bounds are as in a shape. Such an expression is long, so a schema's numbers share it."""
        floor, negated_ceiling = lowest(*low, False), lowest(-high[0], not high[1], False)
        positive = scientific(floor, negated_ceiling.copy_negate())
        negative = scientific(negated_ceiling, floor.copy_negate())
        for expr in (positive, negative):
            if expr not in self._named:
                self._named[expr] = self._builder.terminal(expr)
        return alt([self._named[positive], seq([MINUS, self._named[negative]])])

    def _restricted(self, shape: Number, span: Expr, step: Fraction | None, size: float) -> Language:
        largest = max(abs(shape.low[0]), abs(shape.high[0]))
        limit = MAX_MULTIPLE_DIGITS if shape.integer else _DOUBLE_DIGITS
        digits = len(str(int(largest))) if largest < 10**limit else limit
        keep, drop = [span], []
        if step:
            keep.append(self._multiples_of(step, digits, shape.integer).expr)
        for off_step in shape.off_steps:  # what is kept is too short for more zeros than these multiples have
            multiples = self._multiples_of(off_step, digits, False)
            drop.append(alt([multiples.expr, seq([MINUS, Text("0"), _NO_FRACTION])]))
            keep += [_SHORT, seq([_SIGN, repeat(DIGIT, 1, multiples.digits), FRACTION])]
        if (
            step
            and not drop
            and not shape.other_than
            and (shape.low, shape.high) == (NUMBER.low, NUMBER.high)
        ):
            return Language(keep[1], math.inf if self._is_whole(step, digits, shape.integer) else size)
        expr = intersection_of(keep, drop)
        if expr is NOTHING or not self._has_match(expr, shape, step):
            if step and (largest >= 10**limit or not self._is_whole(step, digits, shape.integer)):
                raise GrammarError('"multipleOf" has too many digits for numbers of this size')
            return Language(NOTHING, 0)
        return Language(expr, size)

    def _has_match(self, expr: Expr, shape: Number, step: Fraction | None) -> bool:
        """Arithmetic nearly always finds one, and much sooner than a search through remainders."""
        if step:
            nearest = exact(min(max(0, shape.low[0]), shape.high[0])) // step
            for value in ((nearest + sign * n) * step for n in range(_FEW_MULTIPLES) for sign in (1, -1)):
                if (text := _decimal(value, shape)) and matches(expr, text, self._builder.terminals):
                    return True
        return example_of(expr, self._builder.terminals) is not None

    def _is_whole(self, step: Fraction, digits: int, integer: bool) -> bool:
        return self._multiples_of(step, digits, integer).digits == digits

    def _multiples_of(self, step: Fraction, digits: int, integer: bool) -> "_Multiples":
        if (key := (step, digits, integer)) not in self._multiples:
            self._multiples[key] = _Multiples(self._builder, *key)
        return self._multiples[key]


class _Multiples:
    """Those with up to `digits` digits before the point, or as many as MAX_REMAINDERS allows."""

    def __init__(self, builder: IRBuilder, step: Fraction, digits: int, integer: bool) -> None:
        self._builder = builder
        self._places = _places(step)
        if self._places > MAX_MULTIPLE_DIGITS:
            raise GrammarError(f'"multipleOf" may have at most {MAX_MULTIPLE_DIGITS} decimal places')
        self._modulus = int(step * 10**self._places)
        self._end = EMPTY if integer else _NO_FRACTION
        self._rests: dict[tuple[int, int], Expr] = {}
        self.digits = 0
        options = []
        try:
            while self.digits < digits:
                options.append(self._next_digit(self.digits + 1 + self._places, 0, 1 if self.digits else 0))
                self.digits += 1
        except OverflowError:
            if not options:
                raise GrammarError('"multipleOf" has too many digits') from None
        magnitude = builder.terminal(alt(options))
        self.expr = seq([_SIGN, magnitude])

    def _next_digit(self, count: int, remainder: int, lowest: int = 0) -> Expr:
        """`count` digits that leave `remainder`."""
        leading: dict[Expr, str] = {}
        for digit in range(lowest, 10):
            rest = self._rest(count - 1, (remainder - digit * 10 ** (count - 1)) % self._modulus)
            leading[rest] = leading.get(rest, "") + str(digit)
        return alt(seq([_one_of(digits), rest]) for rest, digits in leading.items())

    def _rest(self, count: int, remainder: int) -> Expr:
        if remainder >= 10**count:
            return NOTHING
        if not count:
            return zeros_after(self._places) if self._places else self._end
        if (count, remainder) not in self._rests:
            if len(self._rests) >= MAX_REMAINDERS:
                raise OverflowError
            expr = self._next_digit(count, remainder)
            if count == self._places:
                expr = seq([POINT, expr])
            if count <= self._places and not remainder:  # zeros at the end may be left out
                expr = repeat(expr, 0, 1)
            self._rests[count, remainder] = expr if expr is NOTHING else self._builder.terminal(expr)
        return self._rests[count, remainder]


def _spellings(value: float, integer: bool) -> list[str]:
    if value % 1:
        return [repr(value)]
    if is_rounded(value):
        if integer:
            raise disputed(value, 'which "integer" equals it')
        return [repr(value)]
    whole = str(int(value))
    return [whole] if integer or isinstance(value, int) else [whole, repr(value)]


def _decimal(value: Fraction, shape: Number) -> str:
    """Empty if the shape leaves the value out, or if it doesn't survive being parsed."""
    places = _places(value)
    text = f"{Decimal(f'{value * 10**places}e-{places}'):f}"
    parsed = float(text) if places else int(text)
    if abs(parsed) >= 2**53 and any(exact(hole) == value for hole in shape.other_than):
        return ""
    return text if exact(parsed) == value and shape.holds(parsed) else ""


def _with_zeros(text: str, integer: bool) -> Expr:
    if integer or abs(float(text)) >= 2**53:
        return Text(text)
    return seq([Text(text), zeros_after(len(text.partition(".")[2])) if "." in text else _NO_FRACTION])


@cache
def _one_of(digits: str) -> Expr:
    return chars(charsets.of(digits))


def _places(value: Fraction) -> int:
    """Its digits after the point."""
    places = 0
    while 10**places % value.denominator:
        places += 1
    return places
