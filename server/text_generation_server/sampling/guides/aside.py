"""A line of words where only calls or an answer in JSON may come. The router leaves it out.

A model that wants words may mean to answer, or to announce a call. A mask alone picks the call, as a brace is
even less likely, and an agent then runs its last tool again. After the line, it is plain which was meant.
"""

from collections.abc import Callable, Sequence

from text_generation_server.grammar import Vocabulary
from text_generation_server.grammar.internal import Bitmask, token_index
from text_generation_server.sampling.guides.fork import Fork
from text_generation_server.sampling.guides.free_text import MarkerWatch, TextUntilTrigger
from text_generation_server.sampling.guides.guide import Guide, GuideFactory, holds

ROOM_FOR_AN_ASIDE = 256  # tokens that must be left

_MOST_WORDS = 64  # tokens
_MOST_BLANKS = 2  # tokens of further white space after the line


class _AtFork(Guide):
    """The first token of calls or an answer, unless `heed` lets another come."""

    def __init__(self, vocabulary: Vocabulary, fork: Fork) -> None:
        self._tokens, self._fork = token_index(vocabulary), fork

    def fill(self, row: Bitmask) -> bool:
        return self._fork.fill(row)

    def allows(self, token: int) -> bool:
        return self._fork.allows(token)

    def is_complete(self) -> bool:
        return False

    def heeds(self) -> bool:
        return True


class BeforeAside(_AtFork):
    ranks = 20

    def __init__(self, vocabulary: Vocabulary, fork: Fork, aside: GuideFactory, left: int) -> None:
        super().__init__(vocabulary, fork)
        self._start_aside, self._left = aside, left

    def heed_ranking(self, ranking: Sequence[int], row: Bitmask) -> None:
        """Where the mask would lead to the answer anyway, that comes at once: an aside can mislead it."""
        best, allowed = ranking[0], next((token for token in ranking if holds(row, token)), None)
        is_word = (first := self._tokens.text[best][:1]).isalpha() or not first.isascii()
        if is_word and allowed != best and (allowed is None or not self._fork.is_plain(allowed)):
            row |= self._tokens.mask_of([best])  # the others stay, for a warper that forbids this one

    def advance(self, token: int) -> Guide:
        return (self._fork if self._fork.allows(token) else self._start_aside(self._left)).advance(token)


class Aside(TextUntilTrigger):
    def __init__(
        self,
        vocabulary: Vocabulary,
        triggers: tuple[bytes, ...],
        calls: GuideFactory,
        fork: Callable[[int], Fork],
        left: int,
    ) -> None:
        super().__init__(vocabulary, triggers, calls, left)
        self._vocabulary, self._start_fork = vocabulary, fork
        self._line = MarkerWatch(vocabulary, (b"\n",), bytes.isspace)
        self._line_break = self._tokens.mask_of(self._tokens.spell(b"\n"))
        self._spent_at = left - _MOST_WORDS
        self._barred = self._tokens.eos_mask | self._tokens.mask_of(self._line.forbidden())

    def fill(self, row: Bitmask) -> bool:
        if not super().fill(row):
            row[:] = -1
        row &= self._line_break if self._left <= self._spent_at else ~self._barred
        return True

    def is_complete(self) -> bool:
        return False

    def heeds(self) -> bool:
        return True

    def heed(self, best: int, row: Bitmask) -> None:
        if best in self._tokens.eos:
            row[:] = self._line_break

    def advance(self, token: int) -> Guide:
        if (after := super().advance(token)) is self and self._line.completed(token):
            return _AfterAside(self._vocabulary, self._start_fork(self._left))
        return after


class _AfterAside(_AtFork):
    """A call begins only if the model likes that best of all."""

    _blanks = 0

    def heed(self, best: int, row: Bitmask) -> None:
        if self._is_blank(best) or not holds(row, best):
            self._fork.fill_plain(row)
        if self._is_blank(best) and self._blanks < _MOST_BLANKS:
            row |= self._tokens.mask_of([best])

    def advance(self, token: int) -> Guide:
        if not self._is_blank(token):
            return self._fork.advance(token)
        self._blanks += 1
        return self

    def _is_blank(self, token: int) -> bool:
        return token >= 0 and self._tokens.text[token].isspace()
