"""A schema as a formula of logic. Equal formulas are the same object, so their rules are shared."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any


class Op(Enum):
    SHAPES = auto()  # parts: shapes, of which a value must have one
    LINK = auto()  # one node, filled in later, as a $ref may point back up
    ALL = auto()  # in the order that gives keys theirs
    ANY = auto()
    ONE = auto()
    NOT = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python


class Node:
    __slots__ = ("op", "parts")

    def __init__(self, op: Op, parts: tuple[Any, ...]) -> None:
        self.op = op
        self.parts = parts


TRUE = Node(Op.ALL, ())
FALSE = Node(Op.ANY, ())


class Formulas:
    """Makes the nodes of one schema."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Op, tuple[Any, ...]], Node] = {}
        self.origins: dict[Node, str] = {}  # the keyword and pointer to name if a node can't be solved

    def node(self, op: Op, parts: tuple[Any, ...]) -> Node:
        return self._nodes.setdefault((op, parts), Node(op, parts))

    def all(self, nodes: Iterable[Node]) -> Node:
        """Flat and without repeats, so a recursive schema has only finitely many."""
        flat: dict[Node, None] = {}
        for node in nodes:
            if node.op is not Op.ALL:
                flat[node] = None
            elif node is not TRUE:
                flat.update(dict.fromkeys(node.parts))
        if len(flat) < 2:
            return next(iter(flat), TRUE)
        if FALSE in flat or any(node.op is Op.NOT and node.parts[0] in flat for node in flat):
            return FALSE
        return self.node(Op.ALL, tuple(flat))

    def any(self, nodes: Iterable[Node]) -> Node:
        options = tuple({node: None for node in nodes if node is not FALSE})
        if len(options) < 2:
            return options[0] if options else FALSE
        return TRUE if TRUE in options else self.node(Op.ANY, options)

    def negation(self, node: Node) -> Node:
        if node is TRUE or node is FALSE:
            return FALSE if node is TRUE else TRUE
        return node.parts[0] if node.op is Op.NOT else self.node(Op.NOT, (node,))
