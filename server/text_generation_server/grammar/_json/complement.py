"""The values of one shape that are not in another."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Protocol

from .formulas import FALSE, TRUE, Formulas, Node
from .shapes import Array, Clause, Count, Members, Number, Object, Shape, String, Word
from .strings import Strings


class Solver(Protocol):
    """What a complement asks of the algebra about the values inside a shape."""

    formulas: Formulas
    strings: Strings

    def is_empty(self, node: Node) -> bool: ...

    def value(self, shape: Object, name: str, surely: bool) -> Node: ...

    def key_shapes(self, node: Node) -> list[String]: ...

    def both(self, a: Shape, b: Shape) -> list[Shape]: ...

    def spend(self, steps: int) -> None: ...


class Complement:
    def __init__(self, algebra: Solver) -> None:
        self._algebra = algebra
        self._logic = algebra.formulas

    def minus(self, shape: Shape, other: Any) -> list[Shape]:
        """`other` is of the same type, and as the reader made it."""
        ways: Iterator[Shape]
        if isinstance(shape, Word):
            return [Word(rest)] if (rest := shape.among - other.among) else []
        if isinstance(shape, Object):
            ways = self._objects(shape, other)
        elif isinstance(shape, Array):
            ways = self._arrays(shape, other)
        else:
            ways = _strings(other) if isinstance(shape, String) else _numbers(other)
        shapes = [each for way in ways for each in self._algebra.both(shape, way)]
        return [shape] if shape in shapes else shapes

    def _arrays(self, shape: Array, other: Array) -> Iterator[Array]:
        negation = self._logic.negation
        if other.least:
            yield Array(most=other.least - 1)
        if other.most < math.inf:
            yield Array(least=int(other.most) + 1)
        for index, node in enumerate(other.prefix):
            if node is not TRUE:
                yield Array((*[TRUE] * index, negation(node)), least=index + 1)
        start = len(other.prefix)
        if other.rest is FALSE:
            yield Array(least=start + 1)
        elif any(self._can_fail(node, other.rest) for node in (*shape.prefix[start:], shape.rest)):
            yield Array(least=start + 1, counts=(Count(start, negation(other.rest), 1, math.inf),))
        for count in other.counts:
            if count.least == 1:
                yield Array(rest=negation(count.node))
            elif count.least:
                yield Array(counts=(count._replace(least=0, most=count.least - 1),))
            if count.most < math.inf:
                yield Array(counts=(count._replace(least=int(count.most) + 1, most=math.inf),))
        if other.unique:
            yield Array(least=2, repeating=other.unique)

    def _objects(self, shape: Object, other: Object) -> Iterator[Object]:
        negation = self._logic.negation
        if other.least:
            yield Object(most=other.least - 1)
        if other.most < math.inf:
            yield Object(least=int(other.most) + 1)
        for clause in other.clauses:
            if clause not in shape.clauses:
                failing = Members({name: negation(node) for name, node in clause.named})
                yield Object(required=clause.absent, asides=failing)

        # Every other way to fail goes into one clause, so that many rivals don't multiply the shapes.
        required = set(shape.required)
        absent = tuple(name for name in other.required if name not in required)
        named = list(other.properties.items())
        keyed = [rule for rule in other.rules if rule not in shape.rules]
        if other.names is not shape.names:
            keyed += [(keys, FALSE) for keys in self._algebra.key_shapes(negation(other.names))]
        if (allowed := shape.closed()) is not None:
            for rule in keyed.copy():
                keys, node = rule
                names = [
                    name for name in sorted(allowed) if self._algebra.strings.holds(keys, name, surely=False)
                ]
                if all(self._algebra.strings.holds(keys, name, surely=True) for name in names):
                    named += [(name, node) for name in names]
                    keyed.remove(rule)
        self._algebra.spend(len(named))
        named = [
            (name, negation(node))
            for name, node in named
            if self._can_fail(self._algebra.value(shape, name, surely=True), node)
        ]
        if keyed or len(absent) + len(named) > 1:
            kinds = tuple((keys, negation(node)) for keys, node in keyed)
            yield Object(clauses=(Clause(absent, tuple(named), kinds),))
        elif absent:
            yield Object(asides=Members({absent[0]: FALSE}))
        elif named:
            yield Object(required=(named[0][0],), asides=Members(named))

    def _can_fail(self, node: Node, test: Node) -> bool:
        return not self._algebra.is_empty(self._logic.all((node, self._logic.negation(test))))


def _strings(other: String) -> Iterator[String]:
    if other.among is not None:
        yield String(other_than=other.among)
    if other.least:
        yield String(most=other.least - 1)
    if other.most < math.inf:
        yield String(least=int(other.most) + 1)
    for pattern in other.patterns:
        yield String(misses=(pattern,))


def _numbers(other: Number) -> Iterator[Number]:
    if other.among is not None:
        yield Number(other_than=other.among)
    if other.low[0] > -math.inf:
        yield Number(high=other.low)
    if other.high[0] < math.inf:
        yield Number(low=other.high)
    if other.integer:
        yield Number(off_steps=(Fraction(1),))
    if other.step:
        yield Number(off_steps=(other.step,))
