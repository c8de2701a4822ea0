"""Free text that a marker ends: the words before calls of tools, or a model's thinking."""

from collections.abc import Callable
from functools import cache

from text_generation_proto.markers import markers_of
from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.grammar.internal import Bitmask, token_index
from text_generation_server.sampling.guides.fixed_text import FixedText, begun_with
from text_generation_server.sampling.guides.guide import Guide, GuideFactory, forbid, is_garbage


class MarkerWatch:
    """Knows which tokens complete one of some markers, however it is cut into tokens."""

    def __init__(
        self, vocabulary: Vocabulary, markers: tuple[bytes, ...], may_come: Callable[[bytes], bool]
    ) -> None:
        self._vocabulary, self._tokens = vocabulary, token_index(vocabulary)
        self._markers = markers_of(markers)
        self._may_come = cache(may_come)  # a marker, with what the token that completes it adds
        self._tail = b""  # the end of the text, as far as it begins a marker

    def completed(self, token: int) -> bytes | None:
        """The marker that the token completes, and what it adds after that; None if there is none."""
        seen = self._tail + self._tokens.text[token]
        start, end = self._markers.find(seen)
        return None if end is None else seen[start:]

    def allows(self, token: int) -> bool:
        found = self.completed(token)
        return found is None or found in self._markers.texts or self._may_come(found)

    def forbidden(self) -> list[int]:
        suspects = [token for marker in self._markers.texts for token in self._tokens.holding(marker)]
        for rest in self._markers.rests(self._tail):
            suspects += self._tokens.extending(rest).tolist()
        return [token for token in suspects if not self.allows(token)]

    def advance(self, token: int) -> None:
        seen = b"" if is_garbage(self._vocabulary, token) else self._tail + self._tokens.text[token]
        self._tail = seen[self._markers.find(seen)[0] :]


class TextUntilTrigger(Guide):
    """Any text, up to a trigger. From the trigger's start on, it must be a text of `then`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        triggers: tuple[bytes, ...],
        then: GuideFactory,
        left: int,
    ) -> None:
        tokens = token_index(vocabulary)
        self._tokens, self._then, self._left = tokens, then, left
        self._watch = MarkerWatch(
            vocabulary, triggers, lambda text: begun_with(tokens, then, left, text) is not None
        )

    def fill(self, row: Bitmask) -> bool:
        if forbidden := self._watch.forbidden():
            row[:] = -1
            forbid(row, forbidden)
        return bool(forbidden)

    def allows(self, token: int) -> bool:
        return self._watch.allows(token)

    def advance(self, token: int) -> Guide:
        self._left -= 1
        if (begun := self._watch.completed(token)) is None:
            self._watch.advance(token)
            return self
        return _sure(begun_with(self._tokens, self._then, self._left, begun))


class ThinkingGuide(Guide):
    """Any text but EOS, up to `closing` and then `gap`.

    They are written for the model after `budget` tokens, or when only `reserve` tokens would be left.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        closing: bytes,
        gap: bytes,
        then: GuideFactory,
        left: int,
        budget: int | None,
        reserve: int | None,
    ) -> None:
        tokens = token_index(vocabulary)
        self._tokens, self._closing, self._gap, self._then, self._left = tokens, closing, gap, then, left
        self._watch = MarkerWatch(vocabulary, (closing,), self._may_come)
        self._steered = reserve is not None
        self._spent_at = -1 if budget is None else left - budget
        self._hurry_at = -1 if reserve is None else reserve + len(tokens.spell(closing) + tokens.spell(gap))

    def fill(self, row: Bitmask) -> bool:
        row[:] = ~self._tokens.eos_mask
        forbid(row, self._watch.forbidden())
        return True

    def allows(self, token: int) -> bool:
        return token not in self._tokens.eos and self._watch.allows(token)

    def advance(self, token: int) -> Guide:
        self._left -= 1
        if (written := self._watch.completed(token)) is not None:
            return _sure(self._after_closing(written))
        self._watch.advance(token)
        return self.unless_over()

    def is_complete(self) -> bool:
        return False

    def unless_over(self) -> Guide:
        """Itself while the model may think on."""
        if self._left > max(self._spent_at, self._hurry_at):
            return self
        ending = FixedText(self._tokens, self._closing, lambda left: self._after(self._gap, left), self._left)
        ending.overruled = self._left > self._spent_at
        return ending

    def _may_come(self, written: bytes) -> bool:
        return self._after_closing(written) is not None

    def _after_closing(self, written: bytes) -> Guide | None:
        """Steering has no place for a token that reaches into the reply."""
        if (whole := self._closing + self._gap).startswith(written):
            return self._after(whole[len(written) :], self._left)
        if self._steered or not written.startswith(whole):
            return None
        return begun_with(self._tokens, self._then, self._left, written[len(whole) :])

    def _after(self, gap: bytes, left: int) -> Guide:
        return FixedText(self._tokens, gap, self._then, left) if gap else self._then(left)


def _sure(guide: Guide | None) -> Guide:
    if guide is None:
        raise GrammarError("it refused the text after a marker, which its own mask allowed")
    return guide
