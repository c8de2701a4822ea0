"""States `unevaluatedProperties` and `unevaluatedItems` with the other keywords.

What counts as evaluated depends on which subschemas a value passes. Passing one more only leaves less
unevaluated, so a value is valid if, for some choice of subschemas that it passes, the rest of it is.
"""

import math
from typing import NamedTuple

from .._errors import GrammarError, WorkBudget
from .document import REFERENCES, SchemaLocation
from .formulas import TRUE, Node
from .patterns import Pattern
from .shapes import Array, Object, String
from .subschemas import Subschemas

MAX_CASES = 5000  # combinations of subschemas that one keyword may look at


class _Case(NamedTuple):
    """What is evaluated when `condition` holds."""

    condition: Node = TRUE
    names: frozenset[str] = frozenset()
    patterns: tuple[Pattern, ...] = ()
    contained: tuple[Node, ...] = ()
    first: float = 0  # this many items; infinite for all the items, or all the keys


_NO_CASE = _Case()


class Unevaluated:
    def __init__(self, reader: Subschemas, location: SchemaLocation, keyword: str) -> None:
        self._reader = reader
        self._logic = reader.formulas
        self._location = location
        self._keyword = keyword
        self._open: set[str] = set()
        self._budget = WorkBudget(
            MAX_CASES, f"{location.where(keyword)}: it depends on too many subschemas; list what is allowed"
        )

    def formula(self) -> Node:
        rest = self._reader.child(self._location, self._keyword)
        if rest is TRUE:
            return TRUE
        cases = self._cases(self._location)
        node = self._logic.any(self._logic.all([case.condition, self._others(case, rest)]) for case in cases)
        self._logic.origins.setdefault(node, self._location.where(self._keyword))
        return node

    def _others(self, case: _Case, rest: Node) -> Node:
        if case.first == math.inf:
            return TRUE
        if self._keyword == "unevaluatedItems":
            return self._reader.only(
                Array((TRUE,) * int(case.first), self._logic.any([rest, *case.contained]))
            )
        return self._reader.only(Object(rules=((String(other_than=case.names, misses=case.patterns), rest),)))

    def _cases(self, location: SchemaLocation) -> list[_Case]:
        """For a value that passes the schema at `location`."""
        if not isinstance(location.value, dict):
            return [_NO_CASE]
        location = self._reader.visible(location)
        schema, reader = location.value, self._reader
        if location.pointer in self._open:
            raise GrammarError(f'the "$ref" recursion through {location.where()} never ends')
        self._budget.spend(1)
        if (own := self._own(location)).first == math.inf:
            return [own]
        self._open.add(location.pointer)
        factors = [
            self._cases(reader.target(location, keyword)) for keyword in REFERENCES if keyword in schema
        ]
        if "allOf" in schema:
            factors += map(self._cases, reader.locations(location, "allOf", list))
        if "anyOf" in schema:
            factors += (
                [_NO_CASE, *self._passing(part)] for part in reader.locations(location, "anyOf", list)
            )
        if "oneOf" in schema:
            factors.append(
                [case for part in reader.locations(location, "oneOf", list) for case in self._passing(part)]
            )
        if "if" in schema:
            factors.append(self._branches(location))
        if "dependentSchemas" in schema:  # but not "dependencies", which the drafts with this keyword dropped
            parts = reader.locations(location, "dependentSchemas", dict)
            for part, key in zip(parts, schema["dependentSchemas"], strict=True):
                factors.append([_NO_CASE, *self._product([[_Case(reader.having(key))], self._cases(part)])])
        self._open.remove(location.pointer)
        return self._product([[own], *factors])

    def _own(self, location: SchemaLocation) -> _Case:
        schema, reader = location.value, self._reader
        nested = self._keyword in schema and location.pointer != self._location.pointer
        if self._keyword == "unevaluatedItems":
            first, others = reader.positions(location)
            if nested or others in schema:
                return _Case(first=math.inf)
            counted = "contains" in schema and location.draft >= 2020
            return _Case(
                contained=(reader.child(location, "contains"),) if counted else (),
                first=len(self._entries(location, first, list)),
            )
        if nested or "additionalProperties" in schema:
            return _Case(first=math.inf)
        sources = self._entries(location, "patternProperties", dict)
        return _Case(
            names=frozenset(self._entries(location, "properties", dict)),
            patterns=tuple(reader.pattern(source, location, "patternProperties") for source in sources),
        )

    def _entries(self, location: SchemaLocation, keyword: str, kind: type) -> list[str]:
        """A malformed value is refused when its own schema is read."""
        return list(location.value[keyword]) if isinstance(location.value.get(keyword), kind) else []

    def _branches(self, location: SchemaLocation) -> list[_Case]:
        child = self._reader.document.child
        then, otherwise = (
            self._cases(child(location, keyword)) if keyword in location.value else [_NO_CASE]
            for keyword in ("then", "else")
        )
        failing = _Case(self._logic.negation(self._reader.child(location, "if")))
        return self._product([self._passing(child(location, "if")), then]) + self._product(
            [[failing], otherwise]
        )

    def _passing(self, location: SchemaLocation) -> list[_Case]:
        return self._product([[_Case(self._reader.schema(location))], self._cases(location)])

    def _product(self, factors: list[list[_Case]]) -> list[_Case]:
        cases = factors[0]
        for factor in factors[1:]:
            if any(case[1:] != _NO_CASE[1:] for case in factor):
                self._budget.spend(len(cases) * len(factor))
                cases = [self._both(a, b) for a in cases for b in factor]
        return cases

    def _both(self, a: _Case, b: _Case) -> _Case:
        return _Case(
            self._logic.all([a.condition, b.condition]),
            a.names | b.names,
            a.patterns + b.patterns,
            a.contained + b.contained,
            max(a.first, b.first),
        )
