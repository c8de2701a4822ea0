"""Finds what a `$ref` points to, inside the one document. Nothing is ever fetched."""

from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from ._errors import GrammarError, brief

# What the root is called until an $id says otherwise. `urljoin` needs a scheme that it knows.
_ROOT_URI = "file:///schema"
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})
_MAP_KEYWORDS = frozenset({"$defs", "definitions", "patternProperties", "properties"})


class Place(NamedTuple):
    """A value in the document, its JSON pointer, and the URI that references in it start from."""

    value: Any
    pointer: str
    base: str


class Document:
    def __init__(self, root: Any) -> None:
        dialect = root.get("$schema") if isinstance(root, dict) else None
        self.dialect = dialect if isinstance(dialect, str) else ""
        self._id_keyword = "id" if "draft-04" in self.dialect else "$id"
        self.root = self._place(root, "#", _ROOT_URI)
        self._named: dict[str, Place] | None = None

    def child(self, parent: Place, key: str | int) -> Place:
        step = str(key).replace("~", "~0").replace("/", "~1")
        return self._place(parent.value[key], f"{parent.pointer}/{step}", parent.base)

    def resolve(self, reference: str, origin: Place) -> Place:
        address, _, fragment = reference.partition("#")
        uri, fragment = _join(origin.base, address), unquote(fragment)
        if fragment and not fragment.startswith("/"):
            place, steps = self._find(f"{uri}#{fragment}"), []
        else:
            place, steps = self.root if uri == self.root.base else self._find(uri), fragment.split("/")[1:]
        if place is None and uri != origin.base:
            raise GrammarError(f'{brief(reference)} is remote and is never fetched; copy it into "$defs"')
        for step in steps:
            place = place and self._step(place, step.replace("~1", "/").replace("~0", "~"))
        if place is None:
            raise GrammarError(f"{brief(reference)} points to nothing in this schema")
        return place

    def _step(self, place: Place, key: str) -> Place | None:
        if isinstance(place.value, dict) and key in place.value:
            return self.child(place, key)
        if isinstance(place.value, list) and key.isdecimal() and int(key[:10]) < len(place.value):
            return self.child(place, int(key[:10]))
        return None

    def _place(self, value: Any, pointer: str, base: str) -> Place:
        if isinstance(value, dict) and isinstance(name := value.get(self._id_keyword), str):
            base = _join(base, name.partition("#")[0])
        return Place(value, pointer, base)

    def _find(self, uri: str) -> Place | None:
        if self._named is None:
            self._named = {}
            self._index(self.root, self._named)
        return self._named.get(uri)

    def _index(self, place: Place, named: dict[str, Place], is_map: bool = False) -> None:
        value = place.value
        if isinstance(value, list):
            for index in range(len(value)):
                self._index(self.child(place, index), named)
        elif isinstance(value, dict):
            named.setdefault(place.base, place)
            for anchor in (value.get("$anchor"), str(value.get(self._id_keyword)).partition("#")[2]):
                if anchor and isinstance(anchor, str):
                    named.setdefault(f"{place.base}#{anchor}", place)
            for key in value:
                if is_map or key not in _DATA_KEYWORDS:
                    self._index(self.child(place, key), named, not is_map and key in _MAP_KEYWORDS)


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:
        raise GrammarError(f"{brief(address)} is not a URI") from None
