"""Solves a formula into shapes, one level of the value at a time.

Negations wait until everything else about a shape is known, as most then turn out to exclude nothing.
Every test for emptiness here errs towards "not empty": the exact answer comes from the finished rules.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from .._errors import GrammarError
from .complement import Complement
from .formulas import FALSE, TRUE, Formulas, Node, Op
from .shapes import EVERYTHING, Array, Object, Shape, String, Word, intersect
from .strings import Strings

MAX_SHAPES = 1000  # that intersections and complements may make for one value

_MANY_TERMS = 8  # beyond this, a product is cleared of its empty terms as it grows
_LOOK_DOWN = 8  # levels of a value that a test for emptiness visits

# A shape, and the formulas that its values must fail.
Term = tuple[Shape, tuple[Node, ...]]


class Algebra:
    def __init__(self, formulas: Formulas, strings: Strings, steps: int) -> None:
        self.formulas = formulas
        self.strings = strings
        self.complement = Complement(self)
        self._terms: dict[Node, list[Term] | None] = {TRUE: [(shape, ()) for shape in EVERYTHING]}
        self._shapes: dict[Node, list[Shape]] = {}
        self._key_shapes: dict[Node, list[String]] = {}
        self._empty: dict[Node, bool] = {TRUE: False, FALSE: True}
        self._depth = 0
        self._steps_left = steps
        self.blamed = "the schema"  # the last keyword that multiplied cases

    def shapes(self, node: Node) -> list[Shape]:
        """The values of `node`. The shapes may overlap, and some may have no value."""
        if node.op is Op.SHAPES:
            return list(node.parts)
        if node.op is Op.LINK and node.parts[0].op is Op.SHAPES:
            return list(node.parts[0].parts)
        if (shapes := self._shapes.get(node)) is None:
            shapes = self._shapes[node] = self._settled(self._expand(node))
        return shapes

    def is_empty(self, node: Node) -> bool:
        if (empty := self._empty.get(node)) is None:
            if self._depth >= _LOOK_DOWN or self._terms.get(node, ()) is None:
                return False
            self._empty[node] = False  # for a recursive schema to find
            self._depth += 1
            try:
                empty = self._empty[node] = all(map(self.is_void, self.shapes(node)))
            except _Cycle:
                empty = False  # it is being expanded further up
            finally:
                self._depth -= 1
        return empty

    def is_void(self, shape: Shape) -> bool:
        if isinstance(shape, Object):
            return any(self.is_empty(self.value(shape, name, surely=True)) for name in shape.required)
        if isinstance(shape, Array):
            return any(self.is_empty(shape.item(i)) for i in range(min(shape.least, len(shape.prefix) + 1)))
        if isinstance(shape, String) and shape.among is not None:
            return not any(self.strings.holds(shape, text, surely=False) for text in shape.among)
        return False

    def value(self, shape: Object, name: str, surely: bool) -> Node:
        """The schema of a key's value, from the rules that surely apply to it, or from all that may."""
        nodes = [shape.properties.get(name, TRUE)]
        if name in shape.asides:
            nodes.append(shape.asides[name])
        for keys, node in shape.rules:
            if name not in keys.other_than and self.strings.holds(keys, name, surely):
                nodes.append(node)
        if shape.names is not TRUE:
            allowed = self.key_shapes(shape.names)
            if not any(self.strings.holds(keys, name, not surely) for keys in allowed):
                return FALSE
        return nodes[0] if len(nodes) == 1 else self.formulas.all(nodes)

    def key_shapes(self, node: Node) -> list[String]:
        """The strings of `node`. Its objects are left alone, as they may be what is being solved."""
        if (shapes := self._key_shapes.get(node)) is None:
            settled = self._settled(term for term in self._expand(node) if isinstance(term[0], String))
            shapes = self._key_shapes[node] = [shape for shape in settled if isinstance(shape, String)]
        return shapes

    def both(self, a: Shape, b: Shape) -> list[Shape]:
        """The intersection, unless it is known to be empty."""
        self.spend(1)
        shape = intersect(a, b, self.formulas) if type(a) is type(b) else None
        return [] if shape is None or self.is_void(shape) else [shape]

    def spend(self, steps: int, shapes: int = 0) -> None:
        self._steps_left -= steps
        if self._steps_left < 0 or shapes > MAX_SHAPES:
            raise (OutOfSteps if self._steps_left < 0 else GrammarError)(
                f"{self.blamed}: too many cases arise from it and the keywords around it; "
                "tell alternatives apart by a required constant, or use fewer conditions"
            )

    def _expand(self, node: Node) -> list[Term]:
        if node in self._terms:
            if (known := self._terms[node]) is None:
                where = self.formulas.origins.get(node, "the schema")
                raise _Cycle(f'{where}: its "$ref" recursion never ends; move it into a property or an item')
            return known
        self._terms[node] = None
        try:
            terms = self._terms_of(node)
        finally:
            del self._terms[node]
        self._terms[node] = terms
        return terms

    def _terms_of(self, node: Node) -> list[Term]:
        if node.op is Op.SHAPES:
            return [(shape, ()) for shape in node.parts]
        if node.op is Op.LINK:
            return self._expand(node.parts[0])
        options = [self._expand(part) for part in node.parts]
        if node.op is Op.NOT:
            self._blame(node)
            return [(shape, node.parts) for shape in EVERYTHING]
        if node.op is Op.ANY:
            return list(dict.fromkeys(term for option in options for term in option))
        if node.op is Op.ONE:
            self._blame(node)
            return self._exclusive(node.parts, options)
        terms = options[0]
        for part, option in zip(node.parts[1:], options[1:], strict=True):
            self._blame(part)
            terms = self._product(terms, option)
        return terms

    def _product(self, left: list[Term], right: list[Term]) -> list[Term]:
        terms: list[Term] = []
        for a, without_a in left:
            self.spend(len(right))
            for b, without_b in right:
                if type(a) is type(b) and (shape := intersect(a, b, self.formulas)) is not None:
                    terms.append((shape, without_a + without_b))
        if len(terms) > max(_MANY_TERMS, len(left), len(right)):
            blamed = self.blamed
            terms = [term for term in dict.fromkeys(terms) if self._is_possible(term)]
            self.blamed = blamed
            self.spend(0, len(terms) if len(terms) > max(len(left), len(right)) else 0)
        return terms

    def _is_possible(self, term: Term) -> bool:
        shape, without = term
        try:
            return not self.is_void(shape) and all(self._minus(shape, node) for node in without)
        except _Cycle:
            return True

    def _exclusive(self, nodes: tuple[Node, ...], options: list[list[Term]]) -> list[Term]:
        """Each option without the others. An index by constants keeps a tagged union linear."""
        indexes: dict[tuple[type, str | None], dict[Hashable, set[int]]] = {}
        terms = []
        for own, option in enumerate(options):
            for shape, without in option:
                tags = shape.required if isinstance(shape, Object) else ()
                tag = next((name for name in tags if self._constants(shape, name)), None)
                if (index := indexes.get((type(shape), tag))) is None:
                    index = indexes[type(shape), tag] = defaultdict(set)
                    for number, other in ((n, s) for n, each in enumerate(options) for s, _ in each):
                        if type(other) is type(shape):
                            for constant in self._constants(other, tag) or [None]:
                                index[constant].add(number)
                constants = self._constants(shape, tag)
                rivals = set().union(*(index[each] for each in ([None, *constants] if constants else index)))
                self.spend(len(rivals))
                terms.append((shape, without + tuple(nodes[n] for n in sorted(rivals) if n != own)))
        return terms

    def _constants(self, shape: Shape, tag: str | None) -> list[Hashable]:
        """All the values of a scalar shape, or of an object's `tag`, if they are listed."""
        shapes = [shape]
        if isinstance(shape, Object) and tag is not None:
            try:
                shapes = [each for each, _ in self._expand(shape.properties.get(tag, TRUE))]
            except _Cycle:
                return []
        listed: list[Any] = [getattr(each, "among", None) for each in shapes]
        return [] if None in listed else [constant for among in listed for constant in among]

    def _settled(self, terms: Iterable[Term]) -> list[Shape]:
        shapes = [each for shape, without in terms for each in self._minus_all([shape], without)]
        return list(dict.fromkeys(shapes)) if len(shapes) > 1 else shapes

    def _minus_all(self, shapes: list[Shape], nodes: Iterable[Node]) -> list[Shape]:
        for node in nodes:
            shapes = list(dict.fromkeys(each for shape in shapes for each in self._minus(shape, node)))
            self.spend(1, len(shapes))
        return shapes

    def _minus(self, shape: Shape, node: Node) -> list[Shape]:
        """The values of `shape` that fail `node`."""
        self._blame(node)
        if node.op is Op.SHAPES:
            shapes = [shape]
            for other in node.parts:
                if type(other) is type(shape):
                    shapes = [each for one in shapes for each in self._minus_shape(one, other)]
                    self.spend(1, len(shapes))
            return shapes
        if node.op is Op.NOT:
            return self._within(shape, node.parts[0])
        if node.op in (Op.LINK, Op.ANY):
            return self._minus_all([shape], node.parts)
        if not any(self.both(shape, other) for other, _ in self._expand(node)):
            return [shape]
        if node.op is Op.ALL:
            ways = [self._minus(shape, part) for part in node.parts]
            return [shape] if [shape] in ways else [each for way in ways for each in way]
        shapes = self._minus_all([shape], node.parts)
        for index, first in enumerate(node.parts):
            for one in self._within(shape, first):
                shapes += (two for second in node.parts[index + 1 :] for two in self._within(one, second))
        return shapes

    def _minus_shape(self, shape: Shape, other: Shape) -> list[Shape]:
        if isinstance(shape, Word) or self.both(shape, other):
            return self.complement.minus(shape, other)
        return [shape]

    def _within(self, shape: Shape, node: Node) -> list[Shape]:
        terms = self._expand(node)
        return self._settled((each, without) for other, without in terms for each in self.both(shape, other))

    def _blame(self, node: Node) -> None:
        node = node.parts[0] if node.op is Op.LINK else node
        self.blamed = self.formulas.origins.get(node, self.blamed)


class OutOfSteps(GrammarError):
    """The whole schema took too much work, though no one value had too many shapes."""


class _Cycle(GrammarError):
    """A formula was needed to expand itself."""
