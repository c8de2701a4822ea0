"""Endings of a deeply nested text, of which only the inner part is spelt and checked for each token."""

from collections.abc import Callable
from typing import NamedTuple

from .._errors import GrammarError
from .._tokenizer.token_index import TokenIndex
from .cost_search import CostMeasure
from .earley_parser import EarleyParser, Exit, Position

DEEP = 64  # open rules. With fewer, an ending is simply spelt whole
_STRETCH = 24  # rules whose text is kept together
_NEAR = 12  # rules that are always spelt anew, as the next token may change what the guard allows in them


class _Tail(NamedTuple):
    """The checked tokens for all that is owed from `start` on."""

    start: Exit | None
    tokens: list[int]  # of its first stretch
    outer: "_Tail | None"
    length: int


_NO_TAIL = _Tail(None, [], None, 0)


class DeepEndings:
    """What the outer rules are owed stays the same, whatever is written inside them.

    That doesn't hold where the guard looks ahead: an item's inner text decides whether its end is a repeat.
    """

    def __init__(self, parser: EarleyParser, tokens: TokenIndex) -> None:
        self._parser, self._tokens = parser, tokens
        self._tails: dict[int, _Tail] = {}  # by the id of their start, which would be slow to hash

    def plan(self, position: Position, left: int, is_valid: Callable[[list[int]], bool]) -> list[int] | None:
        """None if no ending fits. Raises GrammarError if the cheapest is not valid as it stands."""
        for measure in CostMeasure:
            texts, exits, tail = [], [], _NO_TAIL
            for text, owed in self._parser.ending_by_rule(position, measure):
                texts.append(text)
                exits.append(owed)
                if len(texts) > _NEAR and (tail := self._tails.get(id(owed), _NO_TAIL)).start:
                    break
            head = self._spelt(texts)
            fits, has_stretch = len(head) + tail.length <= left, len(texts) > _NEAR + 2 * _STRETCH
            if (fits or has_stretch) and not is_valid(head if tail.start else [*head, self._tokens.eos[0]]):
                raise GrammarError("no ending was found")
            self._keep(texts, exits, tail)
            if fits:
                while tail.outer:
                    head += tail.tokens
                    tail = tail.outer
                return head
        return None

    def _keep(self, texts: list[bytes], exits: list[Exit], tail: _Tail) -> None:
        end = len(texts)
        while end > _NEAR + 2 * _STRETCH:
            start = end - _STRETCH
            tokens = self._spelt(texts[start:end])
            # A stretch takes in what its first token has room for, so that the cut costs no token.
            while start > end - 2 * _STRETCH and len(more := self._spelt(texts[start - 1 : end])) <= len(
                tokens
            ):
                start, tokens = start - 1, more
            tail = _Tail(exits[start - 1], tokens, tail, len(tokens) + tail.length)
            self._tails[id(tail.start)], end = tail, start

    def _spelt(self, texts: list[bytes]) -> list[int]:
        if (tokens := self._tokens.fewest(b"".join(texts))) is None:
            raise GrammarError("no ending was found")
        return tokens
