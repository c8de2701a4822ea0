"""Finds where a text leaves a grammar, and makes up texts that don't."""

import random
import string
import unicodedata
from collections import defaultdict
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from text_generation_server.grammar import Grammar, GrammarError
from text_generation_server.grammar.internal import allowed_tokens, least_budget, walk

_END = 256  # the EOS of `byte_vocabulary`
_SHOWN = 60  # characters on each side of a fault
_TRIES = 10

# A sample takes a kind of byte first and then one of that kind, or its strings would be endless noise.
_KINDS = {string.ascii_lowercase: 8.0, string.digits: 2.0, string.ascii_uppercase: 1.0, '" \n': 1.0}
_FREE_TEXT = 64  # allowed bytes, from which on other punctuation is rare


def fault_in(text: str, grammar: Grammar) -> str | None:
    """Where the text fails, and what could have stood there. None if it is a whole answer."""
    data, matcher = text.encode(errors="surrogateescape"), grammar.matcher()
    good = matcher.validate_tokens(data)
    matcher.accept_tokens(data[:good])
    if good == len(data) and matcher.is_complete():
        return None
    at = len(data[:good].decode(errors="ignore"))  # the character that holds that byte
    line, start = text.count("\n", 0, at) + 1, text.rfind("\n", 0, at) + 1
    before = _visible(text[max(start, at - _SHOWN) : at])
    after = _visible(text[at : at + _SHOWN].partition("\n")[0])
    width = sum(map(_columns, before))
    found = f"{text[at]!r} is not allowed" if good < len(data) else "the text ends too early"
    forced = bytes(matcher.forced_tokens()).decode(errors="ignore")[:_SHOWN]
    inside = len(text[:at].encode()) < good
    expected = repr(forced) if forced and not inside else _describe(allowed_tokens(matcher).tolist())
    return (
        f"byte {good} (line {line}, column {at - start + 1}): {found}\n"
        f"  {before}{after}\n  {' ' * width}^\nexpected {expected}"
    )


def sample(grammar: Grammar, spare: int, rng: random.Random) -> str:
    """A random text of at most `spare` bytes more than a shortest one."""
    if (least := least_budget(grammar)) is not None:
        for _ in range(_TRIES):
            if (text := walk(grammar, least + spare, lambda allowed: _pick(allowed, rng))) is not None:
                return text
    raise GrammarError("no ending was found for a sample, so answers may not close either; simplify it")


def _pick(allowed: NDArray[np.intp], rng: random.Random) -> int:
    kinds: defaultdict[tuple[str, float], list[int]] = defaultdict(list)
    for byte in allowed.tolist():
        char = chr(byte)
        if byte == _END:
            kind = "end", 1.0
        elif usual := next((each for each in _KINDS if char in each), None):
            kind = usual if usual.isalnum() else char, _KINDS[usual]
        elif char in string.punctuation:
            kind = char, 0.01 if len(allowed) >= _FREE_TEXT else 1.0
        else:
            kind = "other", 0.001 if len(allowed) >= _FREE_TEXT else 1.0
        kinds[kind].append(byte)
    (chosen,) = rng.choices(list(kinds), [weight for _, weight in kinds])
    return rng.choice(kinds[chosen])


def _describe(allowed: list[int]) -> str:
    def name(byte: int) -> str:
        return repr(chr(byte)) if byte < 0x80 else f"byte 0x{byte:X}"

    parts: list[str] = []
    for _, pairs in groupby(
        enumerate(byte for byte in allowed if byte != _END), lambda pair: pair[1] - pair[0]
    ):
        run = [byte for _, byte in pairs]
        parts += [f"{name(run[0])} to {name(run[-1])}"] if len(run) > 2 else map(name, run)
    parts += ["the end of the text"] * (_END in allowed)
    return " or ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _columns(char: str) -> int:
    """Its width on a terminal."""
    if unicodedata.category(char) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def _visible(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
