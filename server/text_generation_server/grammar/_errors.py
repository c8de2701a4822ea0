"""How a grammar is refused."""

from ._allowance import check


class GrammarError(ValueError):
    """A grammar that can't be enforced exactly. The message is meant for its author."""


class CompilerFailed(RuntimeError):
    """The fault is ours or the machine's, and says nothing about the grammar."""


class WorkBudget:
    """A bound on work that a short input can multiply, counted as the work is done."""

    def __init__(self, limit: int, refusal: str) -> None:
        self._left = limit
        self._refusal = refusal

    @property
    def left(self) -> int:
        return self._left

    def spend(self, amount: int) -> None:
        check()
        self._left -= amount
        if self._left < 0:
            raise GrammarError(self._refusal)


def brief(value: object, limit: int = 60) -> str:
    """A client's value as an error message shows it: short, and free of lone surrogates."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    if isinstance(value, int) and value.bit_length() > 4 * limit:
        return "a huge number"  # which `repr` may refuse
    if not isinstance(value, str | int | float | None):
        return f"a value of type {type(value).__name__}"
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
