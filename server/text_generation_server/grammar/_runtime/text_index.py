"""The keys or items that a text has used, in a form that takes about as long to ask for 10 as for 10,000."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from .._engines.trail import NO_TRAIL, Trail

_PAGE = 64  # texts, at most


class _Page(NamedTuple):
    texts: tuple[bytes, ...]
    owners: tuple[int, ...]
    all_owners: int


class TextIndex:
    """Sorted texts, each with a bit for those who hold it. It never changes: versions share their pages."""

    __slots__ = ("_edges", "_pages", "log")

    def __init__(
        self,
        pages: tuple[_Page, ...] = (_Page((), (), 0),),
        edges: tuple[bytes, ...] = (),
        log: Trail = NO_TRAIL,
    ) -> None:
        self._pages = pages
        self._edges = edges  # the first text of each page but the first
        self.log = log  # of the texts as they were added

    def owners(self, text: bytes) -> int:
        texts, owners, _ = self._pages[bisect_right(self._edges, text)]
        at = bisect_left(texts, text)
        return owners[at] if at < len(texts) and texts[at] == text else 0

    def adding(self, text: bytes, bits: int = 1) -> "TextIndex":
        edges, number = self._edges, bisect_right(self._edges, text)
        texts, owners, all_owners = self._pages[number]
        at = bisect_left(texts, text)
        if at == len(texts) or texts[at] != text:
            texts, owners = (*texts[:at], text, *texts[at:]), (*owners[:at], bits, *owners[at:])
        elif bits & ~owners[at]:
            owners = (*owners[:at], owners[at] | bits, *owners[at + 1 :])
        else:
            return self
        pages: tuple[_Page, ...] = (_Page(texts, owners, all_owners | bits),)
        if len(texts) > _PAGE:
            halves = slice(_PAGE // 2), slice(_PAGE // 2, None)
            pages = tuple(_Page(texts[half], owners[half], reduce(or_, owners[half])) for half in halves)
            edges = (*edges[:number], pages[1].texts[0], *edges[number:])
        pages = self._pages[:number] + pages + self._pages[number + 1 :]
        return TextIndex(pages, edges, (text, self.log, self.log[2] + 1))

    def starting(self, prefix: bytes, among: int = -1) -> Iterator[bytes]:
        """Those with one of these owners, in order."""
        for number in range(bisect_right(self._edges, prefix), len(self._pages)):
            texts, owners, all_owners = self._pages[number]
            if all_owners & among:
                for at in range(bisect_left(texts, prefix), len(texts)):
                    if not texts[at].startswith(prefix):
                        return
                    if owners[at] & among:
                        yield texts[at]
            elif texts and texts[-1] > prefix and not texts[-1].startswith(prefix):
                return

    def has_start(self, prefix: bytes, among: int = -1) -> bool:
        return next(self.starting(prefix, among), None) is not None

    def completing(self, prefix: bytes, rests: Sequence[bytes]) -> Iterator[bytes]:
        """Those of the sorted `rests` that make `prefix` one of its texts. It skips through both."""
        at = 0
        while at < len(rests) and (text := self._from(prefix + rests[at])) and text.startswith(prefix):
            at = bisect_left(rests, rest := text[len(prefix) :], at)
            if at < len(rests) and rests[at] == rest:
                yield rest
                at += 1

    def _from(self, text: bytes) -> bytes | None:
        """The first that doesn't sort before it."""
        texts = self._pages[number := bisect_right(self._edges, text)].texts
        if (at := bisect_left(texts, text)) < len(texts):
            return texts[at]
        return self._edges[number] if number < len(self._edges) else None
