"""Beginnings of keys that only used keys go on from, in objects with more keys than the engine can track."""

from bisect import bisect_left
from collections.abc import Iterator

from .._engines.trail import Trail
from .._ir.grammar_ir import Uniqueness
from .json_scanner import JsonScanner
from .text_index import TextIndex

_ODD_ENDING = b'~^|"'  # makes a used key into one that only an object which takes any key would allow
_MOST_REMEMBERED = 1024  # objects' states


class KeySets:
    """One for each grammar. It can't tell which object the text is in, so what it finds are only suspects."""

    def __init__(self, rules: Uniqueness, lists_forced: bool) -> None:
        self._sets = rules.key_sets
        self._declared = rules.declared_keys
        self.are_samples_enough = not rules.limited_keys  # to tell that no new key can follow
        self.lists_forced = lists_forced  # whether the engine may be asked for forced text
        self._spent: dict[int, tuple[Trail, tuple[bytes, ...]]] = {}  # by the id of the used keys' log

    def is_cornered(self, scan: JsonScanner) -> bool:
        if scan.frame is None or (scan.key is None and not scan.wants_key):
            return False
        return (scan.key or b"").startswith(self.spent(scan.frame.seen))

    def samples(self, scan: JsonScanner) -> Iterator[bytes]:
        """Ways to end a cornered key as a new one: as each that is declared anywhere, or as an odd one."""
        assert scan.frame
        begun = scan.key or b""
        for key in _starting(self._declared, begun):
            if not scan.frame.seen.owners(key):
                yield key[len(begun) :]
        yield next(scan.frame.seen.starting(begun))[len(begun) : -1] + _ODD_ENDING

    def spent(self, seen: TextIndex) -> tuple[bytes, ...]:
        """The shortest beginnings that no unused key of some set has. They are built on an earlier answer."""
        log, new, known = seen.log, [], None
        while log[2] and not (known := self._spent.get(id(log))):
            new.append(log[0])
            log = log[1]
        spent = known[1] if known else ()
        for key in new:
            for keys in self._sets:
                if (start := _spent_start(keys, key, seen)) is not None and not start.startswith(spent):
                    spent = (*(each for each in spent if not each.startswith(start)), start)
        if len(self._spent) >= _MOST_REMEMBERED:
            self._spent.clear()
        self._spent[id(seen.log)] = seen.log, spent
        return spent


def _spent_start(keys: tuple[bytes, ...], key: bytes, seen: TextIndex) -> bytes | None:
    """The shortest beginning of a used key that no unused one has; None if it is not among `keys`."""
    if key not in _starting(keys, key):
        return None
    while key and all(map(seen.owners, reversed(_starting(keys, key[:-1])))):
        key = key[:-1]
    return key


def _starting(keys: tuple[bytes, ...], begun: bytes) -> tuple[bytes, ...]:
    return keys[bisect_left(keys, begun) : bisect_left(keys, begun + b"\xff")]
