"""Tries the hardest masks of a grammar's patterns while it can still be refused.

A pattern deep in a schema is otherwise first met in the middle of an answer. With look-aheads, its masks are
hardest while all its conditions are open, and most of all if its count is then about to run out. With counts
inside counts, they get harder as the text grows.
"""

import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from .._errors import GrammarError, brief
from .._ir.expr import (
    Chars,
    Expr,
    Intersection,
    Repeat,
    Rest,
    Text,
    children,
    intersection_of,
    nodes,
    quantifier,
    rebuild,
    repeat,
)
from .._ir.grammar_ir import GrammarIR
from .._ir.nested_counts import nested_counts, turns
from .._ir.shortest_text import example_of
from .._tokenizer.token_index import TokenIndex, tokens_in
from .cursor import Cursor
from .llguidance import LlguidanceEngine
from .llguidance_lexers import OverLimit
from .llguidance_syntax import write

_MAX_TERMINALS = 8  # of each kind in one grammar, the hardest; each takes 10 ms or more
_SLACK = 8  # characters beyond a short match, which one token can use up
_MASKS = 6  # along such a match
_MANY_TURNS = 1000  # of nested counts, multiplied
_RUNS = (1, 4, 16, 64)  # tokens from one mask to the next, in a long text
_TURNS_TRIED = 20_000  # that so many tokens can reach. With more, the work goes on growing after the trial
_MAX_GROWTH = 10


def rehearse(ir: GrammarIR, engine: LlguidanceEngine) -> None:
    def copes(body: Expr, trial: Callable[[Cursor, TokenIndex], None], growth: int = 1) -> bool:
        alone = GrammarIR("\0tried", {}, ir.terminals | {"\0tried": body})
        try:
            trial(engine.on_trial(write(alone), growth), engine.tokens)
        except GrammarError as error:
            return not isinstance(error, OverLimit)
        return True

    bodies: list[Expr] = [body for body in ir.terminals.values() if not isinstance(body, Text)]
    if ir.rules and any(isinstance(body, Chars) for body in bodies):
        engine.on_trial(write(ir))  # parsed character by character, so its first mask may show ambiguity
    for body in _hardest(bodies, lambda body: sum(isinstance(node, Rest) for node in nodes(body))):
        example = None
        with suppress(GrammarError):
            example = example_of(body, ir.terminals)
        if example is None:
            continue
        for version in dict.fromkeys([body, _clipped(body, len(example) + _SLACK)]):
            if not copes(version, partial(_follow, example)):
                raise GrammarError(
                    f"a pattern that matches {brief(example)} has too many conditions to enforce at once; "
                    r"drop a look-ahead, lower its count, or write ASCII classes such as [^A-Za-z0-9] for \W"
                )
    for body in _hardest(bodies, _nested_turns):
        if not copes(body, _run_on, min(1 + _nested_turns(body) // _TURNS_TRIED, _MAX_GROWTH)):
            counts = " around ".join(map(quantifier, nested_counts(body)))
            raise GrammarError(
                f"a pattern with the counts {counts} can match one text in too many ways; "
                "lower them, or end each turn with a character that it holds nowhere else"
            )


def _hardest(bodies: list[Expr], hardness: Callable[[Expr], int]) -> list[Expr]:
    found = {body: score for body in bodies if (score := hardness(body))}
    return sorted(found, key=found.__getitem__)[-_MAX_TERMINALS:]


def _nested_turns(body: Expr) -> int:
    counts = nested_counts(body)
    return turns(counts) if len(counts) > 1 and turns(counts) > _MANY_TURNS else 0


def _follow(text: str, cursor: Cursor, tokens: TokenIndex) -> None:
    row, masks = np.empty(tokens.words, np.int32), 0
    for char in text:
        if not cursor.forced_bytes():
            cursor.fill(row)
            masks += 1
        if masks == _MASKS:
            break
        cursor.advance(tokens.spell(char.encode()))


def _run_on(cursor: Cursor, tokens: TokenIndex) -> None:
    """Writes long tokens, and takes them from the last mask for as long as they are valid."""
    row, rng = np.empty(tokens.words, np.int32), random.Random(0)
    for run in _RUNS:
        cursor.fill(row)
        if not len(allowed := tokens_in(row & ~tokens.eos_mask)):
            return
        for _ in range(run):
            token = int(max(rng.choices(allowed, k=4), key=lambda token: len(tokens.text[token])))
            if cursor.count_valid([token]):
                cursor.advance([token])
    cursor.fill(row)


def _clipped(expr: Expr, most: int) -> Expr:
    """With no count above `most`; `expr` itself if it has none."""
    if not any(isinstance(node, Repeat) and (node.most or 0) > most for node in nodes(expr)):
        return expr
    if isinstance(expr, Intersection):
        return intersection_of([_clipped(part, most) for part in expr.keep], expr.drop)
    parts = [_clipped(part, most) for part in children(expr)]
    if isinstance(expr, Repeat) and expr.most is not None:
        return repeat(parts[0], expr.least, max(min(expr.most, most), expr.least))
    return rebuild(expr, parts)
