"""Carries data that holds expressions from one process to another."""

import io
import pickle
from typing import Any

from .._ir.expr import EMPTY, NOTHING, Expr, children

_SINGLETONS = (EMPTY, NOTHING)  # compared by identity


def pack(value: object) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    return pickle.loads(data)


class _Pickler(pickle.Pickler):
    """Writes a tree's nodes bottom up, so that each finds its children written and nothing recurses."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._listed: set[Expr] = set(_SINGLETONS)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Expr):
            return NotImplemented
        if value in _SINGLETONS:
            return _singleton, (_SINGLETONS.index(value),)
        fields = tuple(getattr(value, name) for name in value.__match_args__)
        if below := self._unlisted_below(value):
            return _node, (below, type(value), fields)
        return type(value), fields

    def _unlisted_below(self, root: Expr) -> list[Expr]:
        self._listed.add(root)
        order: list[Expr] = []
        path = [(root, iter(children(root)))]
        while path:
            for child in path[-1][1]:
                if child not in self._listed:
                    self._listed.add(child)
                    path.append((child, iter(children(child))))
                    break
            else:
                order.append(path.pop()[0])
        return order[:-1]


def _singleton(index: int) -> Expr:
    return _SINGLETONS[index]


def _node(below: list[Expr], kind: type[Expr], fields: tuple[Any, ...]) -> Expr:
    return kind(*fields)
