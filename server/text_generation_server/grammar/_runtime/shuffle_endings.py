"""A shuffle as the parser sees it: rules that are made as they are reached, and the cheap way to end each."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from .._ir.derivatives import Derivatives, State, StateKind
from .._ir.expr import Ref, Shuffle
from .._ir.shuffle_plan import Progress

_UNKNOWN = 2**80  # in a sum, stands for an infinite cost, which couldn't be taken out again


class Place(NamedTuple):
    """The name of the rule for what is left of a shuffle."""

    rule: str
    progress: Progress = Progress()
    after_member: bool = False  # else a member must follow


def _names(shuffle: Shuffle) -> list[str]:
    return [item.name for item in shuffle.items if isinstance(item, Ref)]


class ShuffleRules:
    def __init__(self, shuffle: Shuffle, derivatives: Derivatives) -> None:
        self._plan = shuffle.plan
        self._derivatives = derivatives
        *members, self._separator, self._closing = _names(shuffle)
        self._symbols = [derivatives.sequences([[name]]) for name in members]
        self._numbers: dict[str, list[int]] = {}
        for number, name in enumerate(members):
            self._numbers.setdefault(name, []).append(number)

    def body(self, place: Place) -> State:
        plan, at = self._plan, place.progress
        if place.after_member:
            more = [(self._separator, place._replace(after_member=False))] * plan.can_go_on(at)
            return self._derivatives.sequences([*more, *[(self._closing,)] * plan.is_whole(at)])
        members = dict.fromkeys(plan.next_members(at))

        def past(name: str) -> State:
            afters = (plan.after(at, member) for member in self._numbers[name] if member in members)
            return self._derivatives.sequences([Place(place.rule, after, True)] for after in afters)

        state = State(StateKind.LAZY, (past,), False, 1)
        state.firsts = tuple({self._symbols[member]: None for member in members})
        return state


class ShuffleEndings:
    """The cheapest endings; or, with limits on the number of members, those that cheap choices lead to."""

    def __init__(self, shuffle: Shuffle, costs: Mapping[str, float]) -> None:
        self._plan = plan = shuffle.plan
        *self._members, self._separator, self._closing = _names(shuffle)
        self._separator_cost, self._closing_cost, *members = (
            int(min(costs.get(name, math.inf), _UNKNOWN))
            for name in (self._separator, self._closing, *self._members)
        )
        self._costs = [cost + self._separator_cost for cost in members]
        self._required = sum(self._costs[: len(plan.required)])
        loose = [*range(len(plan.required), plan.first_step), *[len(members) - 1] * plan.filler]
        self._loose = sorted(loose, key=self._costs.__getitem__)
        self._rest = [0 if state in plan.ends else math.inf for state in range(len(plan.leaving))]
        for number, step in reversed(list(enumerate(plan.steps, plan.first_step))):
            self._rest[step.source] = min(self._rest[step.source], self._by_step(number, step.target))
        self._last = 0, 0  # the required members that were used when last asked, and their cost

    def cost(self, place: Place) -> float:
        at = place.progress
        total: float = self._required - self._spent(at.used) + self._closing_cost
        if self._plan.is_counted or not place.after_member:
            total += sum(self._costs[member] for member in self._others(place))
        else:
            total += self._rest[at.state]
        total -= 0 if place.after_member else self._separator_cost
        return total if total < _UNKNOWN // 2 else math.inf

    def pieces(self, place: Place) -> list[str]:
        required = (n for n in range(len(self._plan.required)) if not place.progress.used >> n & 1)
        members = (self._members[member] for member in (*required, *self._others(place)))
        pieces = [name for member in members for name in (self._separator, member)]
        return [*pieces[not place.after_member :], self._closing]

    def dearest_choice(self) -> float:
        """The most by which one member can put the end further away."""
        steps = enumerate(self._plan.steps, self._plan.first_step)
        costs = [self._by_step(number, step.target) - self._rest[step.source] for number, step in steps]
        costs += [self._costs[member] for member in self._loose]
        return max((cost for cost in costs if cost < _UNKNOWN // 2), default=0)

    def _by_step(self, member: int, target: int) -> float:
        return self._costs[member] + self._rest[target]

    def _spent(self, used: int) -> int:
        """Places are asked for in turn, and differ in a member or two."""
        used &= (1 << len(self._plan.required)) - 1
        before, total = self._last
        while changed := before ^ used:
            member = changed.bit_length() - 1
            total += self._costs[member] if used >> member & 1 else -self._costs[member]
            before ^= 1 << member
        self._last = used, total
        return total

    def _others(self, place: Place) -> Iterator[int]:
        """The members of the ending that aren't required."""
        plan, everyone = self._plan, (1 << len(self._plan.required)) - 1
        at = place.progress._replace(used=place.progress.used | everyone)
        owed = not place.after_member and at == place.progress
        while owed or not plan.is_whole(at):
            members = [number for number, _ in plan.leaving[at.state]]
            if owed or at.counted < plan.least:
                last = len(self._members) if plan.has_filler(at.state) else plan.first_step
                members += islice((n for n in self._loose if n < last and not at.used >> n & 1), 1)
            moves = [(n, after) for n in members if plan.can_end_after(after := plan.after(at, n))]
            member, at = min(moves, key=lambda move: self._by_step(move[0], move[1].state))
            owed = False
            yield member
            if member == len(self._members) - 1 and plan.filler and not plan.leaving[at.state]:
                yield from [member] * (plan.least - at.counted)  # it stays the cheapest
                return
