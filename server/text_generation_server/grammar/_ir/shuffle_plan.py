"""Which member of a list may come next, when their order is free. Members are known here only by number."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple


class Step(NamedTuple):
    """A member that leads from one state to a later one."""

    source: int
    target: int
    counts: bool  # towards `least` and `most`


class Progress(NamedTuple):
    state: int = 0
    used: int = 0  # a bit for each required and optional member
    counted: int = 0
    fixed: int = 0  # how many of those were steps or filler


@dataclass(frozen=True, eq=False)
class ShufflePlan:
    """The steps make a path from state 0 to one of `ends`. Before, between and after them stands each
    required member once, each optional one at most once, and the filler any number of times.

    Members are numbered in that order: required, optional, steps, filler.
    """

    required: tuple[str, ...]  # their keys, as JSON
    optional: tuple[str, ...]
    steps: tuple[Step, ...]  # by source
    ends: frozenset[int]
    filler: bool
    waiting: frozenset[int]  # states, none of them an end, in which the filler may not stand
    any_key: bool  # whether the filler takes every key that no other member has
    least: int  # of optional members, filler, and steps that count
    most: float

    @property
    def first_step(self) -> int:
        return len(self.required) + len(self.optional)

    @property
    def is_counted(self) -> bool:
        return bool(self.least) or self.most < math.inf

    @cached_property
    def leaving(self) -> list[list[tuple[int, Step]]]:
        """For each state its steps, with their numbers."""
        states = 1 + max([0, *self.ends, *(step.target for step in self.steps)])
        leaving: list[list[tuple[int, Step]]] = [[] for _ in range(states)]
        for number, step in enumerate(self.steps, self.first_step):
            leaving[step.source].append((number, step))
        return leaving

    @cached_property
    def spans(self) -> list[list[tuple[int, float]]]:
        """For each state, how much steps and filler can add to the count on the way to an end."""
        lengths = [int(state in self.ends) for state in range(len(self.leaving))]  # a bit for each
        for step in reversed(self.steps):
            lengths[step.source] |= lengths[step.target] << step.counts
        runs = [re.finditer("1+", f"{bits:b}"[::-1]) for bits in lengths]
        if self.filler:
            return [[(run.start(), math.inf) for run in each][:1] for each in runs]
        return [[(run.start(), run.end() - 1) for run in each] for each in runs]

    def has_filler(self, state: int) -> bool:
        return self.filler and state not in self.waiting

    def can_end_after(self, at: Progress) -> bool:
        lacking = self.least - len(self.optional) - at.fixed
        return any(at.counted + low <= self.most and high >= lacking for low, high in self.spans[at.state])

    def is_whole(self, at: Progress) -> bool:
        everyone = (1 << len(self.required)) - 1
        return at.state in self.ends and at.counted >= self.least and at.used & everyone == everyone

    def after(self, at: Progress, member: int) -> Progress:
        state, used, counted, fixed = at
        counts = member >= len(self.required)
        if member < self.first_step:
            used |= 1 << member
        elif member < self.first_step + len(self.steps):
            _, state, counts = self.steps[member - self.first_step]
        if counts and (counted < self.least or self.most < math.inf):
            counted, fixed = counted + 1, fixed + (member >= self.first_step)
        return Progress(state, used, counted, fixed)

    def next_members(self, at: Progress) -> Iterator[int]:
        """Those that may come next, none of which leads to a dead end."""
        filler = [self.first_step + len(self.steps)] * self.has_filler(at.state)
        for member in (*filler, *(number for number, _ in self.leaving[at.state])):
            if self.can_end_after(self.after(at, member)):
                yield member
        for group in (range(len(self.required)), range(len(self.required), self.first_step)):
            if group and self.can_end_after(self.after(at, group[0])):
                yield from (member for member in group if not at.used >> member & 1)

    def can_go_on(self, at: Progress) -> bool:
        return next(self.next_members(at), None) is not None

    def shortest(self, lengths: Sequence[float]) -> float:
        """What the required members and the steps add up to."""
        rest = [0 if state in self.ends else math.inf for state in range(len(self.leaving))]
        for number, step in reversed(list(enumerate(self.steps, self.first_step))):
            rest[step.source] = min(rest[step.source], lengths[number] + rest[step.target])
        return sum(lengths[: len(self.required)]) + rest[0]

    def keeping(self, usable: Sequence[bool]) -> "tuple[ShufflePlan, list[int]] | None":
        """The plan for the usable members that can be reached, and their numbers. None if it has no list."""
        if not all(usable[: len(self.required)]):
            return None
        optional = [n for n in range(len(self.required), self.first_step) if usable[n]]
        steps = [(n, step) for n, step in enumerate(self.steps, self.first_step) if usable[n]]
        ending, reached = set(self.ends), {0}
        ending.update(step.source for _, step in reversed(steps) if step.target in ending)
        reached.update(step.target for _, step in steps if step.source in reached)
        steps = [(n, step) for n, step in steps if step.source in reached and step.target in ending]
        filler = [self.first_step + len(self.steps)] if self.filler and usable[-1] else []
        plan = replace(
            self,
            optional=tuple([self.optional[n - len(self.required)] for n in optional]),
            steps=tuple([step for _, step in steps]),
            ends=self.ends & reached,
            filler=bool(filler),
        )
        kept = [*range(len(self.required)), *optional, *(n for n, _ in steps), *filler]
        return (plan, kept) if plan.can_go_on(Progress()) else None
