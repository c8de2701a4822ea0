"""Calls of tools, of which each further one must be the model's own wish.

A model ends a line after a call whether or not it wants another, and the grammar would then force one.
So the reply may end anywhere in the text between two calls, which the router never shows.
A loop that the model does wish for is ended there too, and the reply is marked as steered.
"""

from collections import Counter

from text_generation_proto.markers import ObjectScanner
from text_generation_server.grammar import Matcher
from text_generation_server.grammar.internal import Bitmask, tokens_in
from text_generation_server.sampling.guides.guide import GrammarGuide, Guide, forbid

_MOST_REPEATS = 19  # of one call, with no new call in between
_MOST_BLANKS = 3  # tokens of further white space between two calls
_TOKENS_TO_END = 3  # after a call: the separator, and EOS


class CallWatch:
    """Finds where calls end in a text that their grammar has checked."""

    def __init__(self, before: str, middle: str, after: str) -> None:
        self.since: bytes | None = None  # the text after the last call; None until then, and in arguments
        self._before, self._middle, self._after = before.encode(), middle.encode(), after.encode()
        self._text = bytearray()  # after the last call
        self._arguments: ObjectScanner | None = None  # None before them
        self._end: int | None = None  # of the call, once its arguments are whole

    def push(self, data: bytes) -> list[bytes]:
        """Returns the calls that `data` completes."""
        calls = []
        for byte in data:
            self._text.append(byte)
            if self._arguments is None:
                if self._text.endswith(self._middle):
                    self._arguments, self.since = ObjectScanner(), None
                elif self.since is not None:
                    self.since = bytes(self._text)
            elif self._end is None and self._arguments.find_end(chr(byte)):
                self._end = len(self._text) + len(self._after)
            if self._end == len(self._text):
                calls.append(bytes(self._text).partition(self._before)[2])
                self.since, self._text, self._arguments, self._end = b"", bytearray(), None, None
        return calls


class _LoopWatch:
    """A reply loops if it repeats a call too often, or repeats one and may have no room for another."""

    def __init__(self, left: int) -> None:
        self.looping = False
        self._seen: set[bytes] = set()
        self._repeats: Counter[bytes] = Counter()
        self._left = left  # tokens, after the last call
        self._longest = 0  # of the calls, in tokens and with the gap before it

    def count(self, call: bytes, left: int) -> None:
        self._longest, self._left = max(self._longest, self._left - left), left
        if call in self._seen:
            self._repeats[call] += 1
        else:
            self._seen.add(call)
            self._repeats.clear()
        self.looping = self._repeats[call] >= (_MOST_REPEATS if left >= self._longest + _TOKENS_TO_END else 1)


class CallsGuide(GrammarGuide):
    """The texts are those of a `ToolFormat` that allows several calls."""

    def __init__(
        self, matcher: Matcher, left: int, close: bool, before: str, middle: str, after: str, between: str
    ) -> None:
        super().__init__(matcher, left if close else None)
        self._watch = CallWatch(before, middle, after)
        self._loop, self._left = _LoopWatch(left), left
        self._between = between.encode()
        self._blanks = 0

    def fill(self, row: Bitmask) -> bool:
        super().fill(row)
        if self._within_gap():
            row |= self._tokens.eos_mask
        return True

    def allows(self, token: int) -> bool:
        return (token in self._tokens.eos and self._within_gap()) or super().allows(token)

    def advance(self, token: int) -> Guide:
        self._left -= 1
        if self._is_blank(token):
            self._blanks += 1
            if self._closer:
                self._closer.skip()
        elif not (token in self._tokens.eos and self._within_gap()):
            super().advance(token)
            for call in self._watch.push(self._text[token]):
                self._loop.count(call, self._left)
            self._blanks = 0
        return self

    def is_complete(self) -> bool:
        return self._within_gap() or super().is_complete()

    def forced(self) -> tuple[list[int], list[int]]:
        return ([], []) if self._between_calls() else super().forced()

    def demands(self, token: int) -> bool:
        return not self._between_calls() and super().demands(token)

    def fits(self, token: int) -> bool:
        return self._is_blank(token) or super().fits(token)

    def way_out(self) -> int | None:
        return self._tokens.eos[0] if self._closer and self._within_gap() else super().way_out()

    def heeds(self) -> bool:
        return self._between_calls() or super().heeds()

    def heed(self, best: int, row: Bitmask) -> None:
        if not self._between_calls():
            super().heed(best, row)
            return
        rest = self._between[len(self._watch.since or b"") :]
        opening = [
            token
            for token in tokens_in(row).tolist()
            if self._text[token].startswith(rest) and self._text[token] != rest
        ]
        looping = self._loop.looping
        if looping or best not in opening:
            forbid(row, opening)
        # White space says nothing yet about what the model wants, so it may write some before it decides.
        undecided = self._is_blank(best) and self._blanks < _MOST_BLANKS
        if undecided and not (looping and self._left <= 1):
            row |= self._tokens.mask_of([best])
        elif looping and (undecided or best in opening):
            self.overruled = True

    def _between_calls(self) -> bool:
        since = self._watch.since
        return since is not None and self._between.startswith(since)

    def _is_blank(self, token: int) -> bool:
        """Whether it is white space after the separator, which the grammar doesn't see."""
        after_separator = self._watch.since == self._between
        return after_separator and 0 <= token < len(self._text) and self._text[token].isspace()

    def _within_gap(self) -> bool:
        """Whether the text that separates calls has begun. Until then, the grammar has its own ending."""
        return bool(self._watch.since) and self._between_calls()
