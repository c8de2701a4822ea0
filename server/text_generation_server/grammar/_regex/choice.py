"""One of a list of literal strings."""

from itertools import groupby

from .._errors import GrammarError
from .._ir.expr import MAX_REQUIRED_LENGTH, Expr, alt, seq, text

_MAX_BRANCHINGS = 20  # on one path; whatever is left then is listed flat


def one_of(choices: list[str]) -> Expr:
    """A tree of common beginnings, so that a step looks at a few branches and not at every choice."""
    if max(map(len, choices)) > MAX_REQUIRED_LENGTH:
        raise GrammarError(f"a choice may have at most {MAX_REQUIRED_LENGTH} characters")
    return _tree(sorted(set(choices)), 0, 0)


def _tree(choices: list[str], read: int, depth: int) -> Expr:
    if len(choices) == 1 or depth == _MAX_BRANCHINGS:
        return alt(text(choice[read:]) for choice in choices)
    first, last, start = choices[0], choices[-1], read  # sorted, so all share what these two share
    while read < len(first) and first[read] == last[read]:
        read += 1
    branches = groupby(choices, lambda choice: choice[read : read + 1])
    return seq([text(first[start:read]), alt(_tree(list(branch), read, depth + 1) for _, branch in branches)])
