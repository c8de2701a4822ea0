"""Writes large JSON in pieces, as `json` keeps the GIL for the whole of a value."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

_PIECE_VALUES = 4096  # about a millisecond
_MAX_DEPTH = 16  # to which it is cut up, as each level is measured anew
_CHARACTERS_PER_VALUE, _BITS_PER_VALUE = 32, 16


@dataclass(slots=True)
class LazyArray:
    """Each item is made as it is written, and dropped again, so millions of them never exist at once."""

    make: Callable[[Any], Any]
    sources: Sequence[Any]
    item_values: int  # about how many JSON values an item holds

    def __iter__(self) -> Iterator[Any]:
        return map(self.make, self.sources)

    def __len__(self) -> int:
        return len(self.sources)


def is_small(root: Any) -> bool:
    """Whether it is written in one piece. To find that out takes less time than such a piece."""
    room, pending = _PIECE_VALUES, [root]
    for value in pending:
        if (kind := type(value)) is str:
            room -= len(value) // _CHARACTERS_PER_VALUE
        elif kind is dict or kind is list or kind is tuple:
            if (room := room - len(value)) < 0:
                return False
            pending += value
            if kind is dict:
                pending += value.values()
        elif kind is int:
            room -= value.bit_length() // _BITS_PER_VALUE
        elif kind is LazyArray:
            room -= len(value) * value.item_values
    return room >= 0


class JsonWriter(json.JSONEncoder):
    """It gives the same text as its base. A `LazyArray` is an array."""

    def default(self, o: Any) -> Any:
        return list(o) if isinstance(o, LazyArray) else super().default(o)

    def encode(self, o: Any) -> str:
        return super().encode(o) if is_small(o) else "".join(self.pieces(o))

    def pieces(self, value: Any, depth: int = 0) -> Iterator[str]:
        whole = super().encode
        if self.indent is not None or type(value) is int or depth == _MAX_DEPTH or is_small(value):
            yield whole(value)
        elif isinstance(value, str):
            size = _PIECE_VALUES * _CHARACTERS_PER_VALUE
            yield '"'
            yield from (whole(value[at : at + size])[1:-1] for at in range(0, len(value), size))
            yield '"'
        else:
            is_object, separator = isinstance(value, dict), ""
            items = iter((sorted if self.sort_keys else iter)(value.items()) if is_object else value)
            length = _PIECE_VALUES // (2 * value.item_values if type(value) is LazyArray else 16) or 1
            yield "{" if is_object else "["
            while run := list(islice(items, length)):
                if is_small(run):
                    yield separator + whole(dict(run) if is_object else run)[1:-1]
                    separator = self.item_separator
                    continue
                for item in run:
                    yield separator + whole({item[0]: 0})[1:-2] if is_object else separator
                    yield from self.pieces(item[1] if is_object else item, depth + 1)
                    separator = self.item_separator
            yield "}" if is_object else "]"


def dumps(value: Any, **options: Any) -> str:
    return JsonWriter(**options).encode(value)
