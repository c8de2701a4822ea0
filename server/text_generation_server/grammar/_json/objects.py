"""The rules for the members of an object: named keys in a fixed order, then any others."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._errors import GrammarError
from .._ir.expr import EMPTY, NOTHING, Expr, Repeat, Seq, alt, children, repeat, seq
from .algebra import Algebra
from .formulas import FALSE, TRUE, Node
from .patterns import Pattern
from .shapes import STRING, Clause, Object, String, intersect_strings
from .strings import is_scarce, is_writable
from .value_writer import ValueWriter


class ObjectState(NamedTuple):
    """What is still asked of the keys to come. Required ones are counted from the start."""

    need: int
    room: float
    unmet: frozenset[int]  # clauses


class Region(NamedTuple):
    """Undeclared keys to which the same rules apply."""

    keys: String
    value: Node


Offer = tuple[int, String, Node]  # a clause, and the kind of key and value that would meet it

_FREE = ObjectState(0, math.inf, frozenset())
_LONG_RULE = 64  # symbols
_FEW_KEYS = 12  # that can meet a clause are each given a place, so that none is used up in vain


class ObjectWriter:
    def __init__(self, shape: Object, lowering: ValueWriter) -> None:
        self._shape = shape = _with_tag(shape, lowering.algebra) if lowering.tagged else shape
        self._lowering = lowering
        self._algebra = lowering.algebra
        self._builder = lowering.builder
        self._required = set(shape.required)
        # For each key, the clauses that its absence meets, and those that its value can.
        self._absent: dict[str, set[int]] = {}
        self._present: dict[str, list[tuple[int, Node]]] = {}
        for number, clause in enumerate(shape.clauses):
            for name in clause.absent:
                self._absent.setdefault(name, set()).add(number)
            for name, node in clause.named:
                self._present.setdefault(name, []).append((number, node))
        self._names = self._find_names()
        self._regions = self._find_regions()
        counts_keys = shape.least - len(self._required) > 1 or any(clause.keyed for clause in shape.clauses)
        if self._regions and counts_keys and not lowering.guarded:
            raise GrammarError(
                "undeclared keys can't be counted in this model's syntax for calls; "
                'lower "minProperties", or list the keys in "properties"'
            )
        self._tails: dict[ObjectState, Expr] = {}
        # Once no required key is left, an undeclared one needn't shut out the optional ones that are.
        self._mingling = bool(self._regions) and not any(clause.keyed for clause in shape.clauses)
        self._others: Expr = EMPTY
        self._separator: Expr = self._builder.comma

    def write(self) -> Expr:
        content, may_be_empty = self._content()
        return self._builder.bracketed(self._builder.openings["{"], content, "}", may_be_empty)

    def _content(self) -> tuple[Expr, bool]:
        """One member or more; and whether there may be none."""
        shape, count = self._shape, len(self._required)
        if max(count, shape.least) > shape.most:
            return NOTHING, False
        start = ObjectState(
            max(shape.least - count, 0), shape.most - count, frozenset(range(len(shape.clauses)))
        )
        self._mingling &= (
            bool(self._names) and start.room == math.inf and not self._required.issuperset(self._names)
        )
        if self._mingling and (other := self._tail(_FREE)) is not NOTHING:
            self._others = self._builder.rule(repeat(seq([other, self._builder.comma]), 0, None))
            self._separator = self._builder.rule(seq([self._builder.comma, self._others]))
        options = []
        for names in self._orders():
            content, may_be_empty = (
                self._unrestricted(names) if start == _FREE else self._counted(names, start)
            )
            options.append(content if count or start.need else seq([self._others, content]))
        return alt(options), may_be_empty

    def _orders(self) -> list[list[str]]:
        """As merged from left to right; and, if that would break it up, with the longest list first."""
        longest = self._shape.longest
        if list(longest) == self._names[: len(longest)]:
            return [self._names]
        return [self._names, list(dict.fromkeys([*longest, *self._names]))]

    def _unrestricted(self, names: list[str]) -> tuple[Expr, bool]:
        """One rule for each optional key."""
        rest, may_end = self._tail(_FREE), True
        for name in reversed(names):
            member = self._member(name, self._algebra.value(self._shape, name, surely=False))
            if name in self._required:
                if member is NOTHING:
                    return NOTHING, False
                rest = rest if isinstance(rest, Seq) else self._builder.rule(rest)
                rest, may_end = self._then(member, rest, may_end, mingled=may_end), False
            elif member is not NOTHING:
                rest = self._builder.rule(rest)
                rest = alt([self._then(member, rest, may_end, mingled=may_end), rest])
        return self._builder.rule(rest), may_end

    def _counted(self, names: list[str], start: ObjectState) -> tuple[Expr, bool]:
        """One rule for each key and each state that it can be reached in."""
        position = {name: index for index, name in enumerate(names)}
        last_chance = [_last_chance(clause, position) for clause in self._shape.clauses]
        levels: list[dict[ObjectState, list[tuple[Expr | None, ObjectState]]]] = []
        reached = [start]
        for index, name in enumerate(names):
            left = math.inf if self._regions else len(names) - index - 1
            value = self._algebra.value(self._shape, name, surely=False)
            level = {}
            for state in reached:
                level[state] = [
                    (member, after if after.room < left else after._replace(room=math.inf))
                    for member, after in self._moves(name, value, state)
                    if after.need <= left and all(last_chance[clause] > index for clause in after.unmet)
                ]
            levels.append(level)
            reached = list({after: None for moves in level.values() for _, after in moves})

        last_required = max((position[name] for name in self._required), default=0)
        following = {state: (self._tail(state), not state.need and not state.unmet) for state in reached}
        for index in reversed(range(len(levels))):
            current = {}
            for state, moves in levels[index].items():
                options = [
                    following[after][0]
                    if member is None
                    else self._then(
                        member, *following[after], mingled=index >= last_required and not after.need
                    )
                    for member, after in moves
                ]
                may_end = any(member is None and following[after][1] for member, after in moves)
                current[state] = self._builder.rule(alt(options)), may_end
            following = current
        return following[start]

    def _moves(self, name: str, value: Node, state: ObjectState) -> Iterator[tuple[Expr | None, ObjectState]]:
        """The ways to leave a key out (None) or to write it."""
        need, room, unmet = state
        if name not in self._required:
            yield None, ObjectState(need, room, unmet.difference(self._absent.get(name, ())))
            if not room:
                return
            need, room = max(need - 1, 0), room - 1
        for node, met in self._choices(value, self._chances(name, unmet)):
            if (member := self._member(name, node)) is not NOTHING:
                yield member, ObjectState(need, room, unmet - met)

    def _chances(self, name: str, unmet: frozenset[int]) -> list[tuple[int, Node]]:
        """The clauses that a key can meet, each with the values that do."""
        chances = [(number, node) for number, node in self._present.get(name, ()) if number in unmet]
        holds = self._algebra.strings.holds
        return chances + [
            (n, node) for n, keys, node in self._offers(unmet) if holds(keys, name, surely=True)
        ]

    def _offers(self, unmet: frozenset[int]) -> list[Offer]:
        return [(number, *rule) for number in sorted(unmet) for rule in self._shape.clauses[number].keyed]

    def _choices(self, value: Node, chances: list[tuple[int, Node]]) -> list[tuple[Node, set[int]]]:
        """Narrower schemas for a value, and the clauses that each meets."""
        algebra, logic = self._algebra, self._algebra.formulas
        meeting: dict[Node, set[int]] = {}
        for number, node in chances:
            meeting.setdefault(node, set()).add(number)
        # A choice is of use only if some value meets its clauses and no others, which `cell` tracks.
        choices = [(value, value, meeting.pop(TRUE, set()))]
        for node, numbers in meeting.items():
            algebra.spend(5 * len(choices))
            split = []
            for cell, narrowed, met in choices:
                if not algebra.is_empty(inside := logic.all([cell, node])):
                    split.append((inside, logic.all([narrowed, node]), met | numbers))
                if not algebra.is_empty(outside := logic.all([cell, logic.negation(node)])):
                    split.append((outside, narrowed, met))
            choices = split
        algebra.spend(5)
        return [(narrowed, met) for _, narrowed, met in choices]

    def _member(self, name: str, node: Node) -> Expr:
        return self._lowering.member(name, node) if is_writable(name) else NOTHING

    def _then(self, member: Expr, rest: Expr, may_end: bool, mingled: bool = False) -> Expr:
        if rest is NOTHING:
            return member if may_end else NOTHING
        more: tuple[Expr, ...] = (self._separator if mingled else self._builder.comma, rest)
        if may_end:
            return Seq((*children(member), Repeat(Seq(more), 0, 1)))
        if isinstance(rest, Seq):  # a run of required keys
            more = (
                (more[0], *rest.items)
                if len(rest.items) < _LONG_RULE
                else (more[0], self._builder.rule(rest))
            )
        return Seq((*children(member), *more))

    def _tail(self, state: ObjectState) -> Expr:
        """One undeclared member or more."""
        if not self._regions or not state.room:
            return NOTHING
        if state not in self._tails:
            self._algebra.spend(5)
            self._tails[state] = self._builder.rule(self._meeting(state) if state.unmet else self._run(state))
        return self._tails[state]

    def _run(self, state: ObjectState) -> Expr:
        members = {region: self._lowering.other_member(region.keys, region.value) for region in self._regions}
        if state.need > 1:
            # One more for each clause, as a key that met one can't be used again.
            wanted = state.need + sum(bool(clause.keyed) for clause in self._shape.clauses)
            usable = [region.keys for region, member in members.items() if member is not NOTHING]
            if self._algebra.strings.count(usable, wanted) < wanted:
                return NOTHING
        elif state.need and any(clause.keyed for clause in self._shape.clauses):
            members = {
                region: member for region, member in members.items() if not self._is_scarce(region.keys)
            }
        member = self._builder.rule(alt(members.values()))
        if self._mingling and not state.need:  # any more stand in the separator before it
            return member
        most = None if state.room == math.inf else int(state.room) - 1
        return seq([member, repeat(seq([self._builder.comma, member]), max(state.need - 1, 0), most)])

    def _meeting(self, state: ObjectState) -> Expr:
        options, scarce = [], False
        # Keys that may have gone into meeting clauses already. The next must be able to differ from them.
        used = sum(bool(c.keyed) and n not in state.unmet for n, c in enumerate(self._shape.clauses))
        offers = self._offers(state.unmet)
        for region in self._regions:
            for keys, met, node in self._narrowed(region.keys, offers):
                after = ObjectState(max(state.need - 1, 0), state.room - 1, state.unmet - met)
                scarce |= self._is_scarce(keys)
                if used and self._algebra.strings.count([keys], used + 1) <= used:
                    self._lowering.left_out = f"{self._algebra.blamed} asks for several keys of one small set"
                    continue
                member = self._lowering.other_member(keys, self._algebra.formulas.all([region.value, node]))
                if member is not NOTHING:
                    options.append(self._then(member, self._tail(after), not after.need and not after.unmet))
        if state.room < math.inf or state.need or scarce:
            return alt(options)
        # Keys that are plentiful can't be used up, so others may come before them.
        before = alt(self._lowering.other_member(region.keys, region.value) for region in self._regions)
        return seq([repeat(seq([before, self._builder.comma]), 0, None), alt(options)])

    def _narrowed(self, keys: String, offers: list[Offer]) -> list[tuple[String, frozenset[int], Node]]:
        """Each way for one key to meet some clauses."""
        ways: list[tuple[String, frozenset[int], Node]] = [(keys, frozenset(), TRUE)]
        for number, wanted, node in offers:
            self._algebra.spend(5 * len(ways))
            for before, met, value in ways.copy():
                both = None if number in met else intersect_strings(before, wanted)
                if both is not None and self._language(both) is not NOTHING:
                    if met and both == before and node is TRUE:
                        ways.remove((before, met, value))
                    ways.append((both, met | {number}, self._algebra.formulas.all([value, node])))
        return ways[1:]

    def _language(self, keys: String) -> Expr:
        return self._algebra.strings.language(keys)

    def _is_scarce(self, keys: String) -> bool:
        return is_scarce(self._language(keys))

    def _find_names(self) -> list[str]:
        shape = self._shape
        names = dict.fromkeys([*shape.properties, *shape.required, *shape.asides])
        for clause in shape.clauses:
            names.update(dict.fromkeys([*(name for name, _ in clause.named), *clause.absent]))
            for keys, _ in clause.keyed:
                names.update(dict.fromkeys(self._algebra.strings.all_of(keys, _FEW_KEYS)))
        for keys, _ in shape.rules:  # those that a rule exempts
            names.update(dict.fromkeys(sorted(keys.other_than.difference(names))))
        return list(names)

    def _find_regions(self) -> list[Region]:
        """Splits the keys by the patterns. One on which validators would disagree is in no region."""
        shape, logic = self._shape, self._algebra.formulas
        if shape.closed() is not None or self._lowering.keeps_to_listed_keys(shape):
            return []
        patterns = list({p: None for keys, _ in shape.rules for p in keys.patterns + keys.misses})
        unnamed = String(other_than=frozenset(self._names))
        if not patterns and shape.names is TRUE:
            return [Region(unnamed, logic.all([node for _, node in shape.rules]))]
        starts = [STRING] if shape.names is TRUE else self._algebra.key_shapes(shape.names)
        regions = []
        for inside in self._overlaps(patterns):
            nodes = [
                node
                for keys, node in shape.rules
                if all(p in inside for p in keys.patterns) and not any(p in inside for p in keys.misses)
            ]
            if (value := logic.all(nodes)) is FALSE:
                continue
            outside = tuple(p for p in patterns if p not in inside and self._may_overlap(inside, p))
            for start in starts:
                keys = intersect_strings(start, unnamed._replace(patterns=inside, misses=outside))
                if keys is not None and self._language(keys) is not NOTHING:
                    regions.append(Region(keys, value))
        return regions

    def _overlaps(self, patterns: list[Pattern]) -> list[tuple[Pattern, ...]]:
        """The sets of patterns that one key may match together."""
        sets: list[tuple[Pattern, ...]] = [()]
        for pattern in patterns:
            self._algebra.spend(20 * len(sets))
            sets += [(*inside, pattern) for inside in sets if self._may_overlap(inside, pattern)]
        return sets

    def _may_overlap(self, inside: tuple[Pattern, ...], pattern: Pattern) -> bool:
        return all(self._algebra.strings.overlap(other, pattern) for other in inside)


def _with_tag(shape: Object, algebra: Algebra) -> Object:
    """Requires the optional key that, whatever its value, meets the most clauses; if that is several."""
    logic = algebra.formulas
    meeting: dict[str, list[Clause]] = {}
    for clause in shape.clauses:
        for name, node in clause.named:
            value = algebra.value(shape, name, surely=True)
            if node is not TRUE and algebra.is_empty(logic.all([value, logic.negation(node)])):
                meeting.setdefault(name, []).append(clause)
    tags = [name for name in meeting if name in shape.properties and name not in shape.required]
    tag = max(tags, key=lambda name: len(meeting[name]), default=None)
    if tag is None or len(meeting[tag]) < 2:
        return shape
    clauses = tuple(clause for clause in shape.clauses if clause not in meeting[tag])
    return shape._replace(required=(*shape.required, tag), clauses=clauses)


def _last_chance(clause: Clause, position: dict[str, int]) -> float:
    """The last key at which the clause can be met."""
    if clause.keyed:
        return math.inf
    return max(position[name] for name in (*clause.absent, *(name for name, _ in clause.named)))
