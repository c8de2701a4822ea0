"""Texts of a grammar, made without a model."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from .._errors import GrammarError
from .._tokenizer.token_index import tokens_in
from .closing import Closer
from .matcher import Grammar, Matcher


def allowed_tokens(matcher: Matcher) -> NDArray[np.intp]:
    row = np.empty(matcher._tokens.words, np.int32)
    matcher.fill_bitmask(row)
    return tokens_in(row)


def least_budget(grammar: Grammar) -> int | None:
    """Tokens that suffice for some text; None if none is found."""
    return Closer(grammar.matcher(), 10**6).shortest()


def walk(grammar: Grammar, budget: int, pick: Callable[[NDArray[np.intp]], int]) -> str | None:
    """A text of the tokens that `pick` takes from the allowed ones, closed in time; None if that fails."""
    matcher, text = grammar.matcher(), b""
    closer = Closer(matcher, budget)
    for _ in range(budget):
        token = pick(allowed_tokens(matcher))
        if not closer.fits(token) and (way_out := closer.way_out()) is not None:
            token = way_out
        closer.advance(token)
        if not matcher.accept_tokens([token]):
            raise GrammarError("a token of the mask was refused")
        if matcher.is_terminated():
            break
        text += matcher._tokens.text[token]
    return text.decode() if matcher.is_complete() else None
