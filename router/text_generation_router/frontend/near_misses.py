"""Finds the field that an unknown name was meant to be."""

import re
from collections.abc import Iterable

from text_generation_router.errors import InvalidRequest

_MAX_COMPARED = 2000  # different names in one body, up to 100 µs each
_LONG, _SHORT = 10, 5  # letters from which a name may have two slips, and up to which it keeps its first
_SEPARATORS = re.compile(r"[\W_]+")

Compared = dict[tuple["FieldNames", str], str | None]


class FieldNames:
    """Two names are near if dropping a letter from either or both makes them equal.

    That covers a letter too many, too few, wrong or out of place. Case and separators don't count.
    """

    def __init__(self, names: Iterable[str]) -> None:
        """Of two that are equally near, the earlier is suggested."""
        self._by_form: dict[str, str] = {}
        folded = {name: _fold(name) for name in names}
        for drops in range(3):
            for name, word in folded.items():
                if drops <= _slips(word):
                    self._by_form = dict.fromkeys(_without(word, drops), name) | self._by_form
        self._longest = max(map(len, folded.values())) + 2

    def likely(self, key: str, compared: Compared) -> str | None:
        """`compared` holds the results for one body, so that its cost is bounded."""
        if len(key) > 2 * self._longest or len(word := _fold(key)) > self._longest or not word.isalpha():
            return None
        if (self, word) not in compared:
            if len(compared) == _MAX_COMPARED:
                raise InvalidRequest(f"the body has more than {_MAX_COMPARED} unknown fields; leave them out")
            compared[self, word] = self._nearest(word)
        return compared[self, word]

    def _nearest(self, word: str) -> str | None:
        for drops in range(_slips(word) + 1):
            for form in sorted(self._by_form.keys() & _without(word, drops)):
                meant = _fold(name := self._by_form[form])
                if word == meant or (len(meant) > 2 and (len(meant) > _SHORT or word[0] == meant[0])):
                    return name
        return None


def _fold(name: str) -> str:
    return _SEPARATORS.sub("", name).lower()


def _slips(word: str) -> int:
    return 2 if len(word) >= _LONG else 1


def _without(word: str, drops: int) -> set[str]:
    forms = {word}
    for _ in range(drops):
        forms = {form[:at] + form[at + 1 :] for form in forms for at in range(len(form))}
    return forms
