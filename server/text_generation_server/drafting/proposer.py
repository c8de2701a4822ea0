"""What a proposer is, and what its guesses are worth. Times are in units of the served model's `scale`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from text_generation_server.sampling.state import SamplingState

# A token that a draft gains would else have come from a later step, which has drafts too. This also
# leaves a margin for errors in the costs and the chances.
_DISCOUNT = 0.85


@dataclass(slots=True)
class Draft:
    """One request's guessed tokens. Each takes a row of the next step."""

    request: int
    state: SamplingState
    most: int
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that the draft holds up to and including each
    idle: set[int] = field(default_factory=set)  # the tokens, by index, whose successor a grammar forces

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1

    def add(self, token: int, chance: float) -> None:
        """`chance` is that of this token, if those before it hold."""
        self.chances.append(self.chance * chance)
        self.tokens.append(token)

    def cut(self, length: int) -> None:
        del self.tokens[length:], self.chances[length:]


class Prices:
    """Of the next step, which has `rows` rows without drafts and chooses tokens for `requests`."""

    def __init__(self, step: Callable[[int], float], rows: int, requests: int) -> None:
        self._step, self._rows = step, rows
        self.step = step(rows)
        self.token = _DISCOUNT * step(requests) / requests  # what one that is gained saves
        self.least_chance = self.row(0) / self.token

    def row(self, drafted: int) -> float:
        """Of one more, after so many drafted ones."""
        return self._step(self._rows + drafted + 1) - self._step(self._rows + drafted)

    def worth(self, draft: Draft, index: int) -> float:
        """What a token saves if it holds. An idle one saves only the row that it would take later."""
        return self.row(0) if index in draft.idle else self.token


class Proposer(Protocol):
    def propose(self, drafts: Sequence[Draft], prices: Prices) -> None:
        """Adds to the batch's drafts, or replaces the ends that it expects to guess better."""

    def release(self, requests: Sequence[int]) -> None: ...


def keep_what_pays(drafts: Sequence[Draft], prices: Prices) -> None:
    """Rows get dearer as they add up, so they go to the likeliest tokens of the whole batch."""
    offers = [(draft, index) for draft in drafts for index in range(len(draft.tokens))]
    offers.sort(key=lambda offer: -offer[0].chances[offer[1]])
    gains = [0.0]
    for taken, (draft, index) in enumerate(offers):
        gains.append(gains[-1] + draft.chances[index] * prices.worth(draft, index) - prices.row(taken))
    for draft, index in offers[gains.index(max(gains)) :]:
        draft.cut(index)
