"""Free text that a marker ends: the words before calls of tools, or a model's thinking."""

from collections.abc import Callable
from functools import cache

from text_generation_proto.markers import find_marker, partial_matches
from text_generation_server.grammar import Grammar, GrammarError, Vocabulary
from text_generation_server.grammar.internal import Bitmask, TokenIndex, token_index
from text_generation_server.sampling.guides.guide import Guide, GuideFactory, forbid, is_garbage


class _MarkerWatch:
    """Knows which tokens complete a marker, however it is cut into tokens."""

    def __init__(self, vocabulary: Vocabulary, marker: bytes, may_follow: Callable[[bytes], bool]) -> None:
        self._vocabulary, self._tokens = vocabulary, token_index(vocabulary)
        self._marker = marker
        self._may_follow = cache(may_follow)  # what one token may add after the marker
        self._tail = b""  # the end of the text, as far as it begins the marker

    def beyond(self, token: int) -> bytes | None:
        """What the token adds after the marker; None if it doesn't complete it."""
        seen = self._tail + self._tokens.text[token]
        start, found = find_marker(seen, self._marker)
        return seen[start + len(self._marker) :] if found else None

    def allows(self, token: int) -> bool:
        return not (rest := self.beyond(token)) or self._may_follow(rest)

    def forbidden(self) -> list[int]:
        suspects = list(self._tokens.holding(self._marker))
        for start in partial_matches(self._tail, self._marker):
            suspects += self._tokens.extending(self._marker[len(self._tail) - start :]).tolist()
        return [token for token in suspects if not self.allows(token)]

    def advance(self, token: int) -> None:
        seen = b"" if is_garbage(self._vocabulary, token) else self._tail + self._tokens.text[token]
        self._tail = seen[find_marker(seen, self._marker)[0] :]


class TextUntilTrigger(Guide):
    """Any text, up to a trigger. From the trigger's start on, it must be a text of `calls`."""

    def __init__(
        self, vocabulary: Vocabulary, trigger: bytes, calls: Grammar, then: GuideFactory, left: int
    ) -> None:
        tokens = token_index(vocabulary)
        self._tokens, self._trigger, self._then, self._left = tokens, trigger, then, left
        start = calls.matcher()

        def may_follow(rest: bytes) -> bool:
            spelling = tokens.fewest(trigger + rest)
            return spelling is not None and start.validate_tokens(spelling) == len(spelling)

        self._watch = _MarkerWatch(vocabulary, trigger, may_follow)

    def fill(self, row: Bitmask) -> bool:
        if forbidden := self._watch.forbidden():
            row[:] = -1
            forbid(row, forbidden)
        return bool(forbidden)

    def allows(self, token: int) -> bool:
        return self._watch.allows(token)

    def advance(self, token: int) -> Guide:
        self._left -= 1
        if (rest := self._watch.beyond(token)) is None:
            self._watch.advance(token)
            return self
        # Grammars match bytes, so any spelling of what the model wrote leads to the same place.
        spelling = self._tokens.fewest(self._trigger + rest) or []
        guide = self._then(self._left + len(spelling))
        for each in spelling:
            guide = guide.advance(each)
        return guide


class FixedText(Guide):
    """A fixed text. A `canonical` one comes in the tokenizer's own split, and any other in any split."""

    def __init__(
        self, tokens: TokenIndex, text: bytes, then: GuideFactory, left: int, canonical: bool
    ) -> None:
        self._tokens, self._text, self._then, self._left = tokens, text, then, left
        self._canonical = canonical

    def fill(self, row: Bitmask) -> bool:
        row[:] = self._tokens.mask_of(self._options())
        return True

    def allows(self, token: int) -> bool:
        return token in self._options()

    def advance(self, token: int) -> Guide:
        self._left -= 1
        self._text = self._text[len(self._tokens.text[token]) :]
        return self if self._text else self._then(self._left)

    def is_complete(self) -> bool:
        return False

    def forced(self) -> tuple[list[int], list[int]]:
        return self._tokens.spell(self._text) if self._canonical else [], []

    def demands(self, token: int) -> bool:
        return True

    def _options(self) -> list[int]:
        options = (
            self._tokens.spell(self._text)[:1] if self._canonical else self._tokens.beginning(self._text)
        )
        if not options:
            raise GrammarError(f"this model has no token for {self._text.decode()!r}")
        return options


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
        self._watch = _MarkerWatch(vocabulary, closing, gap.startswith)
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
        if (rest := self._watch.beyond(token)) is not None:
            return self._after(self._gap[len(rest) :], self._left)
        self._watch.advance(token)
        return self.unless_over()

    def is_complete(self) -> bool:
        return False

    def unless_over(self) -> Guide:
        """Itself while the model may think on."""
        if self._left > max(self._spent_at, self._hurry_at):
            return self
        ending = FixedText(
            self._tokens, self._closing, lambda left: self._after(self._gap, left), self._left, canonical=True
        )
        ending.overruled = self._left > self._spent_at
        return ending

    def _after(self, gap: bytes, left: int) -> Guide:
        return FixedText(self._tokens, gap, self._then, left, canonical=True) if gap else self._then(left)
