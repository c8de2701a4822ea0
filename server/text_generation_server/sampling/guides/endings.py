"""Ends a value where the model ends it, also if the grammar forbids the token that it would do that with.

A mask alone leaves the choice to tokens that the model hardly considered. After `12` in an integer it wants
a point, and its next best is a digit of the fraction, so 12.99 would become 1299.
"""

import re

from text_generation_server.grammar.internal import Bitmask, TokenIndex

_DIGITS = tuple(b"%d" % digit for digit in range(10))
_GOING_ON = (*_DIGITS, b".")
# These may stand between the groups of one number, as in 1,299 or 555-0134, so they say nothing of its end.
_GROUPING = frozenset((b",", b"_", b"'", b"-", b" ", "\N{NO-BREAK SPACE}".encode()))
_CLOSING_QUOTE = re.compile(rb'[.,!?]?"')


def in_number(last: bytes, row: Bitmask, tokens: TokenIndex) -> bool:
    """Whether the token `last` ends in a digit, and `row` lets a number both go on and end."""
    if not last.endswith(_DIGITS):
        return False
    going_on, digits = tokens.mask_starting(_GOING_ON), tokens.mask_starting(_DIGITS)
    return bool((row & going_on).any() and (row & ~digits).any())


def end_number(best: bytes, row: Bitmask, tokens: TokenIndex) -> Bitmask:
    """The mask after a digit, when the model likes a forbidden token best."""
    if best.startswith(_DIGITS) or best in _GROUPING:
        return row
    masks = (row & ~tokens.mask_starting(starts) for starts in (_GOING_ON, _DIGITS))
    return next((mask for mask in masks if mask.any()), row)


def end_quotation(best: bytes, row: Bitmask, tokens: TokenIndex) -> Bitmask:
    """The mask after a whole answer that follows an opening quote, under the same condition."""
    return tokens.eos_mask if _CLOSING_QUOTE.match(best) else row
