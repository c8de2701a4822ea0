"""Guesses a request's next tokens from where its last ones have stood before, in prompt or output."""

from collections.abc import Sequence

_LONGEST_SEARCH = 4  # tokens; a match that is this long is followed until it fails
# How often a match of 1, 2, 3, 4 to 7, and more tokens goes on, until the request's own record says more.
_PRIORS = (0.2, 0.35, 0.5, 0.65, 0.8)
_KINDS = (0, 0, 1, 2, 3, 3, 3, 3, 4)  # by the length of a match
_LEARNING_RATE = 0.15


class NgramIndex:
    def __init__(self, prompt: Sequence[int]) -> None:
        self._text = "".join(map(chr, prompt))  # a character for each token, as strings are quick to search
        self._at = 0  # where the match goes on
        self._length = 0  # of the match
        self._chances = list(_PRIORS)
        self._search()

    def observe(self, token: int, forced: bool) -> None:
        """Every token tests the guess that would have been made for it, so no draft is needed to learn."""
        right = self._length > 0 and ord(self._text[self._at]) == token
        if self._length and not forced:
            kind = _kind(self._length)
            self._chances[kind] += _LEARNING_RATE * (right - self._chances[kind])
        self._text += chr(token)
        self._at, self._length = (self._at + 1, self._length + 1) if right else (0, 0)
        self._search()

    def guess(self, most: int, least_chance: float) -> tuple[list[int], list[float]]:
        """Tokens, and the chances that they are right up to each, none of which is below the least."""
        draft: list[int] = []
        chances = []
        chance, period = 1.0, len(self._text) - self._at
        while self._length and len(draft) < most:
            chance *= self._chances[_kind(self._length + len(draft))]
            if chance < least_chance:
                break
            draft.append(ord(self._text[self._at + len(draft) % period]))
            chances.append(chance)
        return draft, chances

    def _search(self) -> None:
        text = self._text
        for length in range(self._length + 1, _LONGEST_SEARCH + 1):
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            self._at, self._length = start + length, length


def _kind(length: int) -> int:
    return _KINDS[min(length, len(_KINDS) - 1)]
