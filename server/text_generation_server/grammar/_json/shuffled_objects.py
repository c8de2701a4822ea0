"""The rules for an object whose keys needn't come in their declared order."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from .._ir.expr import NOTHING, Expr, alt
from .._ir.shuffle_plan import Progress, ShufflePlan, Step
from .formulas import Node
from .objects import ObjectWriter, Offer, Region
from .shapes import Object, String
from .strings import spelling
from .value_writer import ValueWriter

# Keys that clauses speak of take a state for each subset of them. With more of these subsets than this,
# the keys are dealt into a few lanes, and those of one lane keep their declared order.
_MAX_PLACES = 256
_MAX_STEPS = 4000  # in the plan for those keys; past this, there is one lane, and then no free order
_FEW_STEPS = 200  # the same, once the schema has used up its own allowance
_MAX_COUNT = 2**16 - 1  # optional keys that an object with "maxProperties" gets, however many that allows
_TRACKED_KEYS = 48  # that the engine keeps from repeating without the guard, unless limits take up its bits


_Way = tuple[Expr, frozenset[int]]  # a member, and the clauses that it meets


class _State(NamedTuple):
    passed: tuple[int, ...]  # keys in each lane
    unmet: frozenset[int]  # clauses


class _Paths(NamedTuple):
    placed: set[str]  # the keys in the lanes
    steps: list[tuple[Step, Expr]]
    ends: frozenset[int]
    waiting: frozenset[int]


class ShuffledObjectWriter(ObjectWriter):
    """A key is loose, and may stand anywhere, unless it has to follow another or can meet a clause."""

    def __init__(self, shape: Object, lowering: ValueWriter) -> None:
        super().__init__(shape, lowering)
        self._left_out_scarce = False
        self._known_ways: dict[tuple[str, tuple[tuple[int, Node], ...]], list[_Way]] = {}
        self._known_others: dict[tuple[Offer, ...], list[_Way]] = {}

    def write(self) -> Expr:
        if not self._is_free():
            return super().write()
        if max(len(self._required), self._shape.least) > self._shape.most:
            return NOTHING
        for places in (_MAX_PLACES, 1):
            layouts = dict.fromkeys(self._lanes(names, places) for names in self._orders())
            paths = [path for lanes in layouts if (path := self._paths(lanes))]
            if len(paths) == len(layouts):
                options = [self._written(path) for path in paths]
                return alt([*options, super().write()] if self._left_out_scarce else options)
        return super().write()

    def _is_free(self) -> bool:
        """Whether some other order than the declared one is asked for, and sure to leave no dead end."""
        order, shape = self._lowering.key_order, self._shape
        if order == "declared" or not self._names or len(self._names) + len(self._regions) < 2:
            return False
        if order == "required" and self._required.issuperset(self._names):
            return False
        plain = not shape.clauses and shape.most == math.inf
        if not self._lowering.guarded and len(self._names) > _TRACKED_KEYS // (1 if plain else 2):
            return False
        # Undeclared keys that are owed must not run out.
        if (need := shape.least - len(self._required)) > _MAX_COUNT:
            return False
        usable = [region.keys for region, member in self._fillers.items() if member is not NOTHING]
        return need < 2 or not usable or self._algebra.strings.count(usable, need) >= need

    @cached_property
    def _fillers(self) -> dict[Region, Expr]:
        return {
            each: self._builder.member(self._lowering.other_member(each.keys, each.value))
            for each in self._regions
        }

    @cached_property
    def _bound(self) -> set[str]:
        """The keys on which some clause depends."""
        kinds = [keys for clause in self._shape.clauses for keys, _ in clause.keyed]
        holds = self._algebra.strings.holds
        keyed = (name for name in self._names if any(holds(keys, name, surely=True) for keys in kinds))
        return {*self._absent, *self._present, *keyed}

    def _lanes(self, names: list[str], places: int) -> tuple[tuple[str, ...], ...]:
        """The keys that aren't loose. Those of a lane come in its order."""
        ordered = self._required if self._lowering.key_order == "required" else set()
        first = tuple(name for name in names if name in ordered)
        bound = [name for name in names if name in self._bound and name not in ordered]
        # Those that only a rival in a union declares are seldom written, and would crowd the others out.
        aside = tuple(
            name for name in bound if name not in self._shape.properties and name not in self._required
        )
        if 2 ** len(bound) <= places // 4 or len(aside) < 2:
            aside = ()
        else:
            bound, places = [name for name in bound if name not in aside], max(places // len(aside), 1)
        count = min(len(bound), places.bit_length())
        while count > 1 and math.prod(len(bound[at::count]) + 1 for at in range(count)) > places:
            count -= 1
        lanes = [tuple(bound[at::count]) for at in range(count)]
        return first, aside, *sorted(lanes)

    def _paths(self, lanes: tuple[tuple[str, ...], ...]) -> _Paths | None:
        """None if there are too many. The first lane has the required keys that keep their order."""
        start = _State((0,) * len(lanes), frozenset(range(len(self._shape.clauses))))
        moves: dict[_State, list[tuple[Expr, _State, bool]]] = {}
        pending = [start]
        left = min(max(self._lowering.steps_for_order, _FEW_STEPS), _MAX_STEPS)
        left += len(lanes[0]) * 2
        while pending:
            if (state := pending.pop()) not in moves:
                moves[state] = list(self._steps(lanes, state))
                pending += (after for _, after, _ in moves[state])
                self._lowering.steps_for_order -= len(moves[state]) if self._bound else 0
                if (left := left - len(moves[state])) < 0:
                    return None
        states = sorted(moves, key=lambda state: (sum(state.passed), -len(state.unmet)))
        numbers = {state: number for number, state in enumerate(states)}
        steps = [
            (Step(numbers[state], numbers[after], counts), member)
            for state in states
            for member, after, counts in moves[state]
        ]
        ends = frozenset(numbers[state] for state in states if self._may_end(lanes, state))
        waiting = frozenset(numbers[state] for state in states if state.passed[0] < len(lanes[0]))
        return _Paths({name for lane in lanes for name in lane}, steps, ends, waiting)

    def _steps(
        self, lanes: tuple[tuple[str, ...], ...], state: _State
    ) -> Iterator[tuple[Expr, _State, bool]]:
        for number, lane in enumerate(lanes):
            unmet = state.unmet
            for at in range(state.passed[number], len(lane)):
                name = lane[at]
                passed = (*state.passed[:number], at + 1, *state.passed[number + 1 :])
                for member, met in self._ways(name, unmet):
                    yield member, _State(passed, unmet - met), name not in self._required
                if name in self._required:
                    break
                unmet = unmet.difference(self._absent.get(name, ()))
        # Undeclared keys wait for the first lane, or a model would make some up in place of a required one.
        if state.passed[0] == len(lanes[0]):
            for member, met in self._meeting_others(state.unmet):
                yield member, state._replace(unmet=state.unmet - met), True

    def _may_end(self, lanes: tuple[tuple[str, ...], ...], state: _State) -> bool:
        unmet = set(state.unmet)
        for lane, passed in zip(lanes, state.passed, strict=True):
            for at in range(passed, len(lane)):
                if lane[at] in self._required:
                    return False
                unmet.difference_update(self._absent.get(lane[at], ()))
        return not unmet

    def _ways(self, name: str, unmet: frozenset[int]) -> list[_Way]:
        chances = tuple(self._chances(name, unmet))
        if (name, chances) not in self._known_ways:
            value = self._algebra.value(self._shape, name, surely=False)
            choices = self._choices(value, list(chances)) if chances else [(value, set())]
            members = [(self._named(name, node), frozenset(met)) for node, met in choices]
            self._known_ways[name, chances] = [way for way in members if way[0] is not NOTHING]
        return self._known_ways[name, chances]

    def _named(self, name: str, node: Node) -> Expr:
        return self._builder.member(self._member(name, node))

    def _meeting_others(self, unmet: frozenset[int]) -> list[_Way]:
        """The undeclared members that meet some clause."""
        offers = tuple(self._offers(unmet))
        if offers not in self._known_others:
            ways = self._known_others[offers] = []
            for region in self._regions:
                for keys, met, node in self._narrowed(region.keys, list(offers)):
                    value = self._algebra.formulas.all([region.value, node])
                    if self._is_scarce(keys):  # the filler could use them up, so they keep to declared order
                        self._left_out_scarce = True
                    elif (
                        member := self._builder.member(self._lowering.other_member(keys, value))
                    ) is not NOTHING:
                        ways.append((member, met))
        return self._known_others[offers]

    def _written(self, paths: _Paths) -> Expr:
        placed, steps, ends, waiting = paths
        shape, builder = self._shape, self._builder
        loose = [name for name in self._names if name not in placed]
        required = [name for name in loose if name in self._required]
        optional = [name for name in loose if name not in self._required]
        room = shape.most - len(self._required)
        plan = ShufflePlan(
            required=tuple(map(spelling, required)),
            optional=tuple(map(spelling, optional)),
            steps=tuple([step for step, _ in steps]),
            ends=ends,
            filler=True,
            waiting=waiting,
            any_key=[region.keys for region in self._regions] == [String(other_than=frozenset(self._names))],
            least=max(shape.least - len(self._required), 0),
            most=room if room == math.inf else int(min(room, _MAX_COUNT)),
        )
        members = [
            self._named(name, self._algebra.value(shape, name, surely=False)) for name in required + optional
        ]
        filler = builder.rule(alt(self._fillers.values()))
        full = builder.shuffled(plan, [*members, *(member for _, member in steps), filler])
        return alt([full, builder.bracketed(builder.openings["{"], NOTHING, "}", plan.is_whole(Progress()))])
