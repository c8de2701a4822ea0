"""Reads from a template how it writes arguments that are no JSON object."""

import json
import re
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from text_generation_proto.formats.probe import KEYS, pieces, shared_start
from text_generation_proto.formats.tools import Quote, Tags

WORD, NUMBER = "zqValue", 7391

# For each of LITERAL_KINDS, a value and how it may be written.
_SAMPLES = (
    (None, "null|None"),
    (True, "[tT]rue"),
    (NUMBER, str(NUMBER)),
    ([NUMBER], rf"\[{NUMBER}\]"),
    ({KEYS[1]: NUMBER}, rf"\{{\W?{KEYS[1]}\W+{NUMBER}\}}"),
)


class TaggedCall(NamedTuple):
    middle: str  # from the tool's name to the arguments
    tags: Tags  # whose `closing` and `empty` still go on to the end of the turn
    notation: str


def find_tags(after_name: Callable[[dict[str, Any]], str]) -> TaggedCall | None:
    """`after_name` gives the rest of a turn that has one call with these arguments."""
    key, other = KEYS

    def after_key(value: Any, **more: Any) -> str:
        return after_name({key: value, **more}).partition(key)[2]

    to_key, found, _ = after_name({key: NUMBER}).partition(key)
    to_number, _, last = after_key(NUMBER).partition(str(NUMBER))
    to_next = after_key(NUMBER, **{other: NUMBER}).partition(str(NUMBER))[2].partition(other)[0]
    literal_closing = shared_start(to_next, last).rstrip()
    separator, closing = to_next.removeprefix(literal_closing), last.removeprefix(literal_closing)
    if not (found and separator and closing) or key in last:
        return None

    # Some templates put a string that needs it into other quotes.
    quoted = []
    for text in (WORD, f"{WORD}<&\n{WORD}"):
        opening, found, rest = after_key(text).removesuffix(closing).partition(WORD)
        quoted.append((opening, rest.rpartition(WORD)[2]))
    written = [
        re.fullmatch(f"(.*?)(?:{pattern}){re.escape(last)}", after_key(value), re.DOTALL)
        for value, pattern in _SAMPLES
    ]
    openings = [each[1] if each else to_number for each in written]
    key_end = reduce(shared_start, [*openings, *(opening for opening, _ in quoted)])
    escaped = "\\\\" in after_key("\\")
    quotes = [Quote(a.removeprefix(key_end), b, escaped) for a, b in dict.fromkeys(quoted)]
    if quotes[0].opening == quotes[0].closing in ("'", '"'):
        # Python, in which the other mark can hold whatever this one can't.
        mark = "'\"".replace(quotes[0].closing, "")
        quotes.append(Quote(mark, mark, escaped=True))
    notation = _notation(after_key({other: [WORD, NUMBER]}), quotes[0])
    if notation and repr([WORD]) in after_key([WORD]):  # where objects are JSON, lists may still be Python's
        notation = "python"
    if not (key_end and notation and all(map(_ends_surely, quotes))):
        return None

    empty = after_name({})
    middle = shared_start(to_key, empty)
    if middle == to_key:  # the grammar needs some text before the first key
        middle = "".join(pieces(middle)[:-1])
    tags = Tags(
        empty.removeprefix(middle),
        to_key.removeprefix(middle),
        separator,
        closing,
        key_end,
        tuple(quotes),
        tuple(opening.removeprefix(key_end) for opening in openings),
        literal_closing,
    )
    return TaggedCall(middle, tags, notation)


def _ends_surely(quote: Quote) -> bool:
    """A closing that ends as it starts could also be the end of a value and the start of the real closing."""
    closing = quote.closing.lstrip()
    return bool(closing) and not any(closing.endswith(closing[:end]) for end in range(1, len(closing)))


def _notation(text: str, quote: Quote) -> str | None:
    value = {KEYS[1]: [WORD, NUMBER]}
    spellings = {
        "spaced": json.dumps(value),
        "compact": json.dumps(value, separators=(",", ":")),
        "python": repr(value),
        "bare": f"{{{KEYS[1]}:[{quote.opening}{WORD}{quote.closing},{NUMBER}]}}",
    }
    return next((name for name, spelling in spellings.items() if spelling in text), None)
