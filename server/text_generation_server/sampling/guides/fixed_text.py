"""Texts that must come between the parts of a reply."""

from collections.abc import Mapping

from text_generation_server.grammar import GrammarError
from text_generation_server.grammar.internal import Bitmask, TokenIndex
from text_generation_server.sampling.guides.guide import Guide, GuideFactory


def begun_with(tokens: TokenIndex, then: GuideFactory, left: int, text: bytes) -> Guide | None:
    """The next part's guide, if a token has reached `text` into it. None if that part can't begin so.

    Guides match bytes, so any spelling of what the model wrote leads to the same place.
    """
    if (spelling := tokens.fewest(text)) is None:
        return None
    guide = then(left + len(spelling))
    for token in spelling:
        if not guide.allows(token):
            return None
        guide = guide.advance(token)
    return guide


class FixedText(Guide):
    """One text, in the tokenizer's own split."""

    def __init__(self, tokens: TokenIndex, text: bytes, then: GuideFactory, left: int) -> None:
        self._tokens, self._text, self._then, self._left = tokens, text, then, left

    def fill(self, row: Bitmask) -> bool:
        row[:] = self._tokens.mask_of([self._next()])
        return True

    def allows(self, token: int) -> bool:
        return token == self._next()

    def advance(self, token: int) -> Guide:
        self._left -= 1
        self._text = self._text[len(self._tokens.text[token]) :]
        return self if self._text else self._then(self._left)

    def is_complete(self) -> bool:
        return False

    def forced(self) -> tuple[list[int], list[int]]:
        return self._tokens.spell(self._text), []

    def demands(self, token: int) -> bool:
        return True

    def _next(self) -> int:
        if not (spelling := self._tokens.spell(self._text)):
            raise GrammarError(f"this model has no token for {self._text.decode(errors='replace')!r}")
        return spelling[0]


class OneOfTexts(Guide):
    """One of some texts, in any split, and then what belongs to it. None of them starts with another."""

    def __init__(
        self, tokens: TokenIndex, options: Mapping[bytes, GuideFactory], left: int, reserve: int | None = None
    ) -> None:
        """`reserve` is what the guide after them needs, if it is steered."""
        self._tokens, self._rests, self._left, self._reserve = tokens, options, left, reserve
        self.steers = reserve is not None

    def fill(self, row: Bitmask) -> bool:
        options = [token for rest in self._rests for token in self._tokens.beginning(rest)]
        options += filter(
            self._beyond, (t for rest in self._rests for t in self._tokens.extending(rest).tolist())
        )
        if not options:
            raise GrammarError(f"this model has no token for {min(self._rests).decode(errors='replace')!r}")
        row[:] = self._tokens.mask_of(options)
        return True

    def allows(self, token: int) -> bool:
        return bool(self._after(token) or self._beyond(token))

    def advance(self, token: int) -> Guide:
        if beyond := self._beyond(token):
            return beyond
        self._left -= 1
        self._rests = self._after(token)
        return self._rests[b""](self._left) if b"" in self._rests else self

    def is_complete(self) -> bool:
        return False

    def fits(self, token: int) -> bool:
        return self._reserve is None or len(self._shortest(self._after(token))) + self._reserve < self._left

    def way_out(self) -> int | None:
        return next(iter(self._shortest(self._rests)), None) if self.steers else None

    def reserve(self) -> int | None:
        return None if self._reserve is None else self._reserve + len(self._shortest(self._rests))

    def _after(self, token: int) -> dict[bytes, GuideFactory]:
        text = self._tokens.text[token]
        return {
            rest[len(text) :]: then for rest, then in self._rests.items() if text and rest.startswith(text)
        }

    def _beyond(self, token: int) -> Guide | None:
        """What follows a token that goes on past the text. Steering has no place for one."""
        text = self._tokens.text[token]
        for rest, then in () if self.steers else self._rests.items():
            if text != rest and text.startswith(rest):
                return begun_with(self._tokens, then, self._left - 1, text[len(rest) :])
        return None

    def _shortest(self, rests: Mapping[bytes, GuideFactory]) -> list[int]:
        return min((self._tokens.fewest(rest) or [] for rest in rests), key=len, default=[])
