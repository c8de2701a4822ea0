"""What is worked out once about a grammar in order to find the end of a text."""

import math
from collections import deque
from dataclasses import dataclass

from .._errors import GrammarError
from .._ir.derivatives import Derivatives
from .._ir.expr import Shuffle, references
from .._ir.grammar_ir import GrammarIR
from .._tokenizer.token_index import TokenIndex
from .cost_search import UNIT, CostMeasure, CostSearch
from .shuffle_endings import Place, ShuffleEndings

_MAX_SEARCH_STEPS = 10_000  # for the text of one terminal
_GUESS = 64  # what a terminal is taken to cost, beyond its least length, when that search gives up


@dataclass(frozen=True)
class Cheapest:
    """For each rule and terminal, its cost and what that buys: names for a rule, text for a terminal."""

    costs: dict[str, float]
    pieces: dict[str, list[str]]


@dataclass(frozen=True)
class EndingCosts:
    """Plain data, which can be pickled."""

    ir: GrammarIR
    cheapest: dict[CostMeasure, Cheapest]


def ending_costs_of(ir: GrammarIR, tokens: TokenIndex) -> EndingCosts:
    derivatives = Derivatives(ir.terminals)
    bodies = {
        name: derivatives.rule(body) for name, body in ir.rules.items() if not isinstance(body, Shuffle)
    }
    users: dict[str, list[str]] = {ir.start: []}
    reached = [ir.start]
    for name in reached:
        for used in dict.fromkeys(references(ir.rules[name])) if name in ir.rules else ():
            if used not in users:
                reached.append(used)
            users.setdefault(used, []).append(name)

    def cheapest(measure: CostMeasure) -> Cheapest:
        found = Cheapest({}, {})

        def cost_of(name: str) -> float:
            return found.costs.get(name, math.inf)

        cost_search = CostSearch(measure, derivatives, tokens, cost_of, _MAX_SEARCH_STEPS)
        for name in reached:
            if name not in ir.rules:
                state = derivatives.terminal(ir.terminals[name])
                try:
                    found.costs[name], found.pieces[name] = cost_search.cost(state), cost_search.spell(state)
                except GrammarError:
                    found.costs[name] = (state.least + _GUESS) * UNIT

        # A rule's pieces change only for a lower cost, so following them can't go round in a circle.
        cost_search = CostSearch(measure, derivatives, tokens, cost_of, _MAX_SEARCH_STEPS, remember=False)
        pending = deque(name for name in reversed(reached) if name in ir.rules)
        queued = set(pending)
        while pending:
            queued.remove(name := pending.popleft())
            endings = (
                ShuffleEndings(rule, found.costs) if isinstance(rule := ir.rules[name], Shuffle) else None
            )
            cost = endings.cost(Place(name)) if endings else cost_search.cost(bodies[name])
            if cost < found.costs.get(name, math.inf):
                found.pieces[name] = (
                    endings.pieces(Place(name)) if endings else cost_search.spell(bodies[name])
                )
                found.costs[name] = cost
                pending += (user for user in users[name] if user not in queued)
                queued.update(users[name])
        return found

    return EndingCosts(ir, {measure: cheapest(measure) for measure in CostMeasure})
