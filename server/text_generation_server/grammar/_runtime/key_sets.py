"""Beginnings of keys that only used keys go on from, in objects with more keys than the engine can track."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from os.path import commonprefix

from .._ir.grammar_ir import Uniqueness
from .json_scanner import JsonScanner
from .text_index import TextIndex

_ODD_ENDING = b'~^|"'  # makes a used key into one that only an object which takes any key would allow


class KeySets:
    """One for each grammar. It can't tell which object the text is in, so what it finds are only suspects."""

    def __init__(self, rules: Uniqueness, lists_forced: bool) -> None:
        self._sets = sets = rules.key_sets
        self._declared = rules.declared_keys
        self.are_samples_enough = not rules.limited_keys  # to tell that no new key can follow
        self.lists_forced = lists_forced  # whether the engine may be asked for forced text
        self.keys = frozenset(key for keys in sets for key in keys)
        self.spent = lru_cache(64)(self._spent)

    def is_cornered(self, scan: JsonScanner) -> bool:
        if scan.frame is None or (scan.key is None and not scan.wants_key):
            return False
        return (scan.key or b"").startswith(self.spent(scan.frame.seen))

    def samples(self, scan: JsonScanner) -> Iterator[bytes]:
        """Ways to end a cornered key as a new one: as each that is declared anywhere, or as an odd one."""
        assert scan.frame
        begun, keys = scan.key or b"", self._declared
        for key in keys[bisect_left(keys, begun) : bisect_left(keys, begun + b"\xff")]:
            if not scan.frame.seen.owners(key):
                yield key[len(begun) :]
        yield next(scan.frame.seen.starting(begun))[len(begun) : -1] + _ODD_ENDING

    def _spent(self, seen: TextIndex) -> tuple[bytes, ...]:
        """The shortest beginnings that no unused key of some set has."""
        used = [key for key in seen.starting(b"") if key in self.keys]
        return tuple({start for keys in self._sets for start in _spent_in(keys, used)} if used else ())


def _spent_in(keys: tuple[bytes, ...], used: list[bytes]) -> Iterator[bytes]:
    """The unused keys that share most with a used one are those on either side of its run."""
    places = [at for key in used if (at := bisect_left(keys, key)) < len(keys) and keys[at] == key]
    first = 0
    for last, at in enumerate(places):
        if places[last + 1 : last + 2] != [at + 1]:
            beside = [keys[n] for n in (places[first] - 1, at + 1) if 0 <= n < len(keys)]
            for key in keys[places[first] : at + 1]:
                shared = (len(commonprefix([key, other])) for other in beside)  # noqa: RUF071 (no paths)
                yield key[: max(shared, default=-1) + 1]
            first = last + 1
