"""Numbers, constants and formats, in the forms that llguidance enforces exactly."""

import math
import re
from decimal import ROUND_CEILING, Context, Decimal
from typing import Any

from ._errors import GrammarError, brief

# llguidance reads every number as a double, and may misread the last place of a 16th digit.
_DIGITS = Context(prec=15, rounding=ROUND_CEILING)
_EXACT_INTEGER = 2**53
_LARGEST_BOUND = 9 * 10**18  # it builds ranges from 64-bit integers
_SMALLEST_STEP = Decimal("1e-15")

# Strings are written without \u escapes, which these characters need.
_UNWRITABLE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f\ud800-\udfff]")

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DAY = f"(({_YEAR})-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|({_LEAP_YEAR})-02-29)"

# The formats that llguidance knows. A pattern takes out what it allows and validators don't:
# the year 0, 29 February of a common year, and a 60th second.
FORMATS: dict[str, str | None] = {
    "date": f"^{_DAY}$",
    "date-time": f"^{_DAY}...:..:[0-5]",
    "time": "^..:..:[0-5]",
    **dict.fromkeys(["duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]),
}


def number(value: Any) -> int | float:
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) == math.inf:
        raise GrammarError(f"must be a number, not {brief(value)}")
    return value


def lower_bound(bound: int | float, exclusive: bool) -> int | float:
    """An inclusive bound that llguidance reads exactly, at or just above `bound`.

    An exclusive one can't be passed on: 1.00000000000000000001 is above 1 only until it is parsed.
    """
    if bound > _LARGEST_BOUND:
        raise GrammarError(f"numbers beyond ±{_LARGEST_BOUND:.0e} are not supported in a range")
    if bound <= -_LARGEST_BOUND:
        return -_LARGEST_BOUND
    if bound == int(bound) and 10**14 <= abs(bound) < _EXACT_INTEGER:
        return int(bound) + exclusive
    value = Decimal(repr(bound))
    if exclusive:
        value = _DIGITS.add(value, _SMALLEST_STEP)
    value = _DIGITS.plus(value)
    if abs(value) >= _EXACT_INTEGER:
        value = _DIGITS.next_plus(value)  # room for rounding to a double
    elif abs(value) < 1e-7:
        value = value.quantize(Decimal("1e-22"), ROUND_CEILING)
    return int(value) if value == int(value) else float(value)


def constant(value: Any) -> Any:
    """`value`, once it is known that llguidance writes it back unchanged."""
    if isinstance(value, dict | list):
        for part in (*value, *value.values()) if isinstance(value, dict) else value:
            constant(part)
    elif isinstance(value, str):
        if found := _UNWRITABLE.search(value):
            raise GrammarError(f"the character U+{ord(found[0]):04X} can't be generated; remove it")
    elif isinstance(value, int | float) and not _is_read_exactly(value):
        raise GrammarError(f"{brief(value)} has too many digits to be matched exactly; use a string")
    return value


def _is_read_exactly(value: int | float) -> bool:
    if abs(value) > _EXACT_INTEGER:
        return False
    if isinstance(value, int):
        return True
    # Its JSON parser divides the digits, as a double, by a power of ten.
    written = Decimal(repr(value))
    places = -int(written.as_tuple().exponent)
    return places <= 22 and float(written.scaleb(places)) / 10.0**places == value
