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
UNWRITABLE = ((0x00, 0x07), (0x0B, 0x0B), (0x0E, 0x1F), (0x7F, 0x7F), (0xD800, 0xDFFF))
_UNWRITABLE = re.compile("|".join(f"[{chr(low)}-{chr(high)}]" for low, high in UNWRITABLE))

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


def add_bound(keyword: str, schema: dict[str, Any], out: dict[str, Any]) -> None:
    """Write one of the four range keywords of `schema` to `out`, as an inclusive bound."""
    side = keyword.removeprefix("exclusive").lower()
    if keyword != side and isinstance(schema[keyword], bool):
        return  # draft 4's flag, read with its bound
    exclusive = keyword != side or schema.get(f"exclusive{side.title()}") is True
    sign, tighter = (1, max) if side == "minimum" else (-1, min)
    bound = sign * _lower_bound(sign * number(schema[keyword]), exclusive) or 0
    out[side] = tighter(bound, out.get(side, bound))


def corrections(keywords: dict[str, Any]) -> list[dict[str, Any]]:
    """Schemas to join to `keywords`, where llguidance's own reading is off. They may take keywords over."""
    found: list[dict[str, Any]] = []
    if calendar := FORMATS.get(keywords.get("format", "")):
        found.append({"pattern": calendar})
    # Its ranges miss the numbers that a bound starts with: up to 0.95, it has 0.90 but not 0.9.
    low, high = keywords.get("minimum", -math.inf), keywords.get("maximum", math.inf)
    missed = [value for value in (*_truncations(low), *_truncations(high)) if low <= value <= high]
    if missed and keywords.get("type") != "integer":
        bounds = {side: keywords.pop(side) for side in ("minimum", "maximum") if side in keywords}
        found.append({"anyOf": [bounds, {"enum": list(dict.fromkeys(missed))}]})
    return found


def _truncations(bound: int | float) -> list[float]:
    whole, _, fraction = f"{Decimal(repr(bound)):f}".partition(".")
    return [float(f"{whole}.{fraction[:places]}") or 0.0 for places in range(1, len(fraction))]


def _lower_bound(bound: int | float, exclusive: bool) -> int | float:
    """An inclusive bound that llguidance reads exactly, at or just above `bound`.

    An exclusive one can't be passed on. llguidance allows 0 in the range above 0 and up to 0.25, and
    1.00000000000000000001 is above 1 only until it is parsed.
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
