"""Where an answer stands after some tokens, and what that does to the scores of the next one."""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from copy import deepcopy

import numpy as np
from numpy.typing import NDArray

from text_generation_server.grammar import Matcher, Vocabulary
from text_generation_server.grammar.internal import Closer, token_index, tokens_in
from text_generation_server.integrations._constraint import Constraint
from text_generation_server.sampling.guides import endings
from text_generation_server.sampling.guides.calls import CallWatch
from text_generation_server.sampling.guides.guide import forbid, holds
from text_generation_server.sampling.steering import Scores, keep_fitting

_logger = logging.getLogger(__name__)

# A host draws after we have masked, so near the end of the budget every token that stays is checked first.
_CHECKED = 64  # of the best; more than the usual top_k
_CHECKED_WITHOUT_SCORES = 2048  # of the lowest ids, which are the commonest tokens

# For each byte of a bitmask, the most that its eight scores may be.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


class AnswerState:
    """It never moves, so beams and drafts can share it. Methods raise GrammarError past a work limit."""

    __slots__ = ("_calls", "_closer", "_last", "_matcher", "_tokens", "at_start", "lost")

    def __init__(
        self,
        matcher: Matcher,
        closer: Closer | None,
        calls: CallWatch | None,
        at_start: bool,
        lost: bool = False,
        last: bytes = b"",
    ) -> None:
        self._matcher = matcher
        self._tokens = token_index(matcher)
        self._closer = closer
        self._calls = calls
        self._last = last  # the last token's text
        self.at_start = at_start
        self.lost = lost  # a token that the grammar forbids was taken all the same

    @classmethod
    def start(
        cls, constraint: Constraint, vocabulary: Vocabulary, budget: int | None = None
    ) -> "AnswerState":
        """Compiles the grammar, or finds it in the cache. The answer may take `budget` tokens."""
        if budget is not None and (isinstance(budget, bool) or not isinstance(budget, int) or budget < 1):
            raise ValueError(f"the limit of new tokens must be a positive integer or None, not {budget!r}")
        matcher = constraint.compile(vocabulary).matcher()
        closer = Closer(matcher, budget) if budget and constraint.closes else None
        if closer and not closer.has_room() and closer.fork(matcher).way_out() is None:
            _logger.warning("No answer was found that fits in %d new tokens, so it may be cut off", budget)
        calls = CallWatch(constraint.calls) if constraint.calls else None
        return cls(matcher, closer, calls, at_start=True)

    @property
    def over(self) -> bool:
        """Whether only EOS can follow, because it has come already or the state is lost."""
        return self.lost or self._matcher.is_terminated()

    @property
    def complete(self) -> bool:
        """Whether the text so far is a whole answer."""
        return not self.lost and self._matcher.is_complete()

    def after(self, token: int) -> "AnswerState":
        if self.over:  # hosts go on with padding
            return self
        matcher = self._matcher.copy()
        closer = self._closer.fork(matcher) if self._closer else None
        if self.at_start and self._is_control(token):
            if closer:
                closer.skip()
            return AnswerState(matcher, closer, self._calls, at_start=True)
        if not matcher.validate_tokens([token]):
            return AnswerState(matcher, None, None, at_start=False, lost=True)
        if closer and token not in self._tokens.eos:
            closer.advance(token)
        matcher.accept_tokens([token])
        if calls := deepcopy(self._calls):
            calls.push(self._tokens.text[token])
        return AnswerState(matcher, closer, calls, at_start=False, last=self._tokens.text[token])

    def restrict(self, scores: Scores) -> None:
        """Sets what may not come next to -inf, and leaves at least one score finite.

        `scores` may be wider or narrower than the vocabulary. Raises ValueError if it holds NaN.
        """
        if self.at_start and self._forces_a_control_token(scores):
            return
        row = self._bitmask()
        if self._calls and self._calls.since is not None and not self._calls.since.strip():
            self._heed(int(scores.argmax()), row)
        elif endings.in_number(self._last, row, self._tokens):
            row = self._end_number(scores, row)
        ceilings = _CEILINGS.take(row.view(np.uint8), axis=0).ravel()[: len(scores)]
        known = scores[: len(ceilings)]
        np.minimum(known, ceilings, out=known)
        scores[len(ceilings) :] = -np.inf
        best = int(known.argmax())
        if np.isnan(known[best]) and not self.over:
            raise ValueError("the logits hold NaN")
        if not known[best] > -np.inf:  # an earlier processor has forbidden all that the grammar allows
            np.minimum(ceilings, 0, out=known)
            if known[best := int(known.argmax())] < 0:
                raise ValueError(f"no token that the grammar allows is among these {len(scores)} logits")
        if self._closer and not self.over:
            _steer(self._closer, known, best)

    def allowed(self) -> list[int]:
        """For hosts that show no scores. It is never empty."""
        row = self._bitmask()
        tokens: list[int] = tokens_in(row).tolist()
        closer = self._closer
        if not closer or self.over or closer.has_room() or (way_out := closer.way_out()) is None:
            return tokens
        eos = tokens_in(row & self._tokens.eos_mask).tolist()
        return sorted({way_out, *eos, *closer.fitting(tokens[:_CHECKED_WITHOUT_SCORES])})

    def _bitmask(self) -> NDArray[np.int32]:
        if self.over:
            return self._tokens.eos_mask
        row = np.empty(self._tokens.words, dtype=np.int32)
        self._matcher.fill_bitmask(row)
        return row

    def _heed(self, best: int, row: NDArray[np.int32]) -> None:
        """After a call, another begins only if the model prefers that to all else, as on the server."""
        text = self._tokens.text
        tokens = tokens_in(row).tolist()
        opening = [token for token in tokens if text[token].strip() and not self.after(token).complete]
        if best not in opening and len(opening) < len(tokens):
            wants_words = self.complete and best < len(text) and text[best].strip()
            forbid(row, [token for token in tokens if text[token]] if wants_words else opening)

    def _end_number(self, scores: Scores, row: NDArray[np.int32]) -> NDArray[np.int32]:
        """As on the server, unless that would leave only what closing or an earlier processor rules out."""
        text, best = self._tokens.text, int(scores.argmax())
        if best >= len(text) or holds(row, best):
            return row
        left = endings.end_number(text[best], row, self._tokens)
        if self._closer and (way_out := self._closer.way_out()) is not None and not holds(left, way_out):
            return row
        tokens = tokens_in(left)
        return left if (scores[tokens[tokens < len(scores)]] > -np.inf).any() else row

    def _is_control(self, token: int) -> bool:
        text = self._tokens.text
        return 0 <= token < len(text) and not text[token] and token not in self._tokens.eos

    def _forces_a_control_token(self, scores: Scores) -> bool:
        """Such as BOS or a language's token, which comes before the answer."""
        return self._is_control(int(scores.argmax())) and np.count_nonzero(scores > -np.inf) == 1


def _steer(closer: Closer, scores: Scores, best: int) -> None:
    """Leaves only tokens after which the text can end in time, if any is known."""
    sure = best if closer.fits(best) else closer.way_out()
    if sure is None or (sure == best and closer.has_room()):
        return

    def fitting(ranked: list[int]) -> list[int]:
        return closer.fitting(token for token in ranked if token not in (best, sure))

    if not keep_fitting(scores, sure, fitting, _CHECKED) and sure < len(scores):
        score = scores[best]  # an earlier processor has forbidden the way out
        scores[:] = -np.inf
        scores[sure] = score


class StateCache:
    """The states of one grammar, found by the tokens that lead there, since rows change their meaning."""

    def __init__(self, start: AnswerState, capacity: int = 64, restart: AnswerState | None = None) -> None:
        """`capacity` is the number of states that are kept. Others are worked out again.

        With `restart`, a forbidden token leads there instead of to a lost state.
        """
        self.capacity = capacity
        self._start, self._restart = start, restart
        self._states: OrderedDict[tuple[int, ...], AnswerState] = OrderedDict()

    def at(self, generated: Sequence[int]) -> AnswerState:
        key = tuple(generated)
        known = len(key)
        while known and key[:known] not in self._states:
            known -= 1
        state = self._start
        if known:
            self._states.move_to_end(key[:known])
            state = self._states[key[:known]]
        for token in key[known:]:
            state = state.after(token)
            if state.lost and self._restart:
                state = self._restart
        if key:
            self._states[key] = state
        while len(self._states) > self.capacity:
            self._states.popitem(last=False)
        return state
