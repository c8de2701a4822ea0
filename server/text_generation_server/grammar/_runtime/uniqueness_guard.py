"""Keeps keys, and the items of unique arrays, from repeating. No context-free grammar can say that.

The guard wraps an engine's cursor and takes tokens out of its masks: those that complete a repeat, and
those after which nothing but a repeat could follow, such as a comma when every value has been used.
"""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from .._allowance import check
from .._engines.cursor import Cursor
from .._errors import GrammarError, WorkBudget
from .._ir.grammar_ir import Uniqueness
from .._tokenizer.token_index import Bitmask, TokenIndex, allowed_among
from .earley_parser import EarleyParser, Position
from .json_scanner import JsonScanner, at_risk, feed, item_risks, key_risks, risk_cost
from .json_tokens import JsonTokens
from .key_sets import KeySets

# Masks that one search for a way past a repeat may compute. A token whose search runs out is refused.
_MAX_SEARCH_MASKS = 2000
_MAX_NUMBER_LENGTH = 24  # in such a search; 1.000... never stops being 1
_MAX_WAYS_TRIED = 200  # shortest first, for one item; then the search goes depth first
_MASK_COST = 200  # microseconds

# By the text that would be a repeat, the tokens that may still stand in for it.
Untried = dict[bytes, deque[list[int]]]

_INDEXES: WeakKeyDictionary[TokenIndex, JsonTokens] = WeakKeyDictionary()


class _Arrays(NamedTuple):
    """`json_scanner.Arrays`, with the parser's positions as marks."""

    openers: frozenset[str]
    parser: Callable[[], EarleyParser]

    def open(self, mark: Position, data: bytes) -> tuple[Position, bool, Position | None]:
        position = self.parser().feed(mark, data)
        unique = tuple(item for item in position.terminals if item[1] in self.openers)
        return position, bool(unique), Position(unique) if 0 < len(unique) < len(position.terminals) else None

    def follow(self, mark: Position, data: bytes) -> Position | None:
        position = self.parser().feed(mark, data)
        return position if position.terminals else None


class UniquenessGuard:
    """A cursor."""

    def __init__(
        self,
        inner: Cursor,
        tokens: TokenIndex,
        rules: Uniqueness,
        parser: Callable[[], EarleyParser],
        key_sets: KeySets | None,
    ) -> None:
        self._inner = inner
        self._tokens = tokens
        self._index = index = _INDEXES.get(tokens) or _INDEXES.setdefault(tokens, JsonTokens(tokens.text))
        self._key_sets = key_sets
        self._arrays = _Arrays(rules.arrays, parser)
        self.looks_ahead = bool(rules.arrays or rules.scarce_keys)
        mark = parser().start if rules.arrays else None
        self._scans = [JsonScanner(mark=mark, embedded=rules.embedded)]  # after each token
        self._tried: tuple[JsonScanner, list[int], list[JsonScanner]] | None = None
        self._ways: deque[list[int]] = deque(maxlen=4)  # that have led past a repeat lately
        # Tokens that could write an earlier key whole, or begin one of the key sets.
        self._whole_keys: list[int] = index.holding_two_keys

    def fill(self, row: Bitmask) -> None:
        self._inner.fill(row)
        scan = self._scans[-1]
        if self.looks_ahead:
            suspects: Iterable[int] = self._suspects(scan, row)
        elif scan.key is not None or self._whole_keys:
            endings = self._index.ending_string
            suspects = [t for rest in key_risks(scan) for t in endings.get(rest, ())] + self._whole_keys
            if self._key_sets and scan.key is not None:
                suspects = [*suspects, *self._cornering(self._key_sets, scan, row)]
        else:
            return
        for token in suspects:
            if row[token >> 5] >> (token & 31) & 1 and not self._permits([token], self._feed(scan, token)):
                row.view(np.uint32)[token >> 5] ^= 1 << (token & 31)
        if self.looks_ahead and not row.any():
            raise GrammarError('"uniqueItems" or a limit on keys leaves nothing that could follow')

    def count_valid(self, tokens: list[int]) -> int:
        scans = self._follow(tokens[: self._inner.count_valid(tokens)])
        valid = len(scans)
        while valid and not self._permits(tokens[:valid], scans[valid - 1]):
            valid -= 1
        return valid

    def advance(self, tokens: list[int]) -> None:
        before = self._scans[-1]
        for scan in self._follow(tokens):
            if scan.frame is not before.frame:
                self._note_keys(scan)
                if self._key_sets:
                    self._note_openings(self._key_sets, scan)
            self._scans.append(before := scan)
        if before.unmarked:  # now, once, instead of for each token that is tried
            mark = self._arrays.parser().feed(before.mark, before.unmarked)
            self._scans[-1] = before._replace(mark=mark, unmarked=b"")
        self._inner.advance(tokens)

    def retreat(self, count: int) -> None:
        del self._scans[len(self._scans) - count :]
        self._inner.retreat(count)

    def is_complete(self) -> bool:
        return self._inner.is_complete()

    def forced_bytes(self) -> bytes:
        return self._inner.forced_bytes()

    def copy(self) -> "UniquenessGuard":
        twin = copy(self)
        twin._inner, twin._scans, twin._ways = self._inner.copy(), self._scans.copy(), self._ways.copy()
        return twin

    def grammar_allows(self, tokens: list[int]) -> bool:
        """Whether they may follow if repeats are overlooked."""
        return self._inner.count_valid(tokens) == len(tokens)

    def detour(self, text: bytes, work: WorkBudget, untried: Untried) -> bytes | None:
        """None if `text` repeats nothing. Else its start, and then another way that is sure not to.

        `untried` starts empty, and is kept from one detour of an ending to the next.
        """
        scan = self._scans[-1]
        start, risky = 0, scan
        for at in range(len(text)):
            work.spend(risk_cost(scan) // 4)
            if not at_risk(scan):
                start = -1
            elif start < 0:
                start, risky = at, scan
            if (following := feed(scan, text[at : at + 1], self._arrays)) is None:
                way = None
                if (before := self._tokens.fewest(text[:start])) is not None:
                    queue = untried.setdefault(text[start:at], deque([[]]))
                    way = self._next_way(before, risky, queue, work) or self._search(before, risky, work)
                if way is None:
                    raise GrammarError("no ending was found")
                return text[:start] + b"".join(self._tokens.text[token] for token in way)
            scan = following
        return None

    def _next_way(
        self, tokens: list[int], start: JsonScanner, queue: deque[list[int]], work: WorkBudget | None = None
    ) -> list[int] | None:
        """Like `_search`, but shortest first, and it goes on where the search for the last item stopped."""
        row = np.empty(self._tokens.words, np.int32)
        for _ in range(_MAX_WAYS_TRIED):
            if not queue:
                break
            path = queue.popleft()
            if work:
                work.spend(risk_cost(start) + 20)
            scan = feed(start, b"".join(self._tokens.text[token] for token in path), self._arrays)
            if scan is None or not self.grammar_allows(tokens + path):
                continue
            if not at_risk(scan):
                queue.append(path)  # to be made longer, once the others of its length are used up
                return path
            if work:
                work.spend(_MASK_COST)
            cursor = self._inner.copy()
            cursor.advance(tokens + path)
            cursor.fill(row)
            queue.extend([*path, token] for token in self._letters(row, scan))
        return None

    def _letters(self, row: Bitmask, scan: JsonScanner) -> list[int]:
        options = allowed_among(row, self._index.letters)
        if scan.in_string:
            return options
        # Optional spaces lead nowhere new.
        return [token for token in options if not self._tokens.text[token].isspace()] or options[:1]

    def _feed(self, scan: JsonScanner, token: int) -> JsonScanner | None:
        data = self._tokens.text[token]
        in_value = scan.in_string and not scan.escaped and scan.key is None and scan.mark is None
        if in_value and 0x22 not in data and 0x5C not in data:  # no quote or backslash: most tokens
            return scan
        return feed(scan, data, self._arrays)

    def _follow(self, tokens: list[int]) -> list[JsonScanner]:
        """The scans after each token, up to a repeat. The last answer is kept, for `advance` to use."""
        scan = self._scans[-1]
        if self._tried is None or self._tried[0] is not scan or self._tried[1] != tokens:
            self._tried = scan, tokens, []
            for token in tokens:
                if (following := self._feed(scan, token)) is None:
                    break
                self._tried[2].append(scan := following)
        return self._tried[2]

    def _note_keys(self, scan: JsonScanner) -> None:
        frame, holding = scan.frame, self._index.holding_string
        while frame:
            if frame.is_object and not holding.keys().isdisjoint(frame.seen):
                odd = (token for key in frame.seen & holding.keys() for token in holding[key])
                self._whole_keys = list({*self._whole_keys, *odd})
            frame = frame.parent

    def _note_openings(self, key_sets: KeySets, scan: JsonScanner) -> None:
        frame, opening = scan.frame, self._index.opening_string
        while frame:
            if frame.is_object and (spent := key_sets.spent(frame.seen)):
                keys = [key for key in frame.seen if key.startswith(spent)]
                odd = (t for key in keys for end in range(len(key)) for t in opening.get(key[: end + 1], ()))
                self._whole_keys = list({*self._whole_keys, *odd})
            frame = frame.parent

    def _cornering(self, key_sets: KeySets, scan: JsonScanner, row: Bitmask) -> list[int]:
        """The allowed tokens that take a key to where, in one of the sets, only used keys go on."""
        assert scan.frame and scan.key is not None
        if key_sets.is_cornered(scan):
            return [token for rest in key_risks(scan) for token in self._tokens.beginning(rest)]
        rests = (
            each[len(scan.key) :] for each in key_sets.spent(scan.frame.seen) if each.startswith(scan.key)
        )
        found = [tokens for rest in rests if len(tokens := self._tokens.starting(rest))]
        return allowed_among(row, np.concatenate(found)) if found else []

    def _suspects(self, scan: JsonScanner, row: Bitmask) -> list[int]:
        """The allowed tokens that might complete a repeat, or lead to where one can't be avoided."""
        index = self._index
        rests = {*key_risks(scan), *item_risks(scan)}
        if scan.embedded and scan.frame is None:
            candidates = index.opening_array_and_ending_member
        elif not rests:  # a new risk takes a new member
            candidates = index.ending_string_and_member if scan.in_string else index.ending_member
        elif scan.in_string:
            starts = [token for rest in rests for token in self._tokens.beginning(rest)]
            candidates = np.union1d(index.quoted, np.array(starts, np.int32))
        else:
            candidates = np.arange(len(self._tokens.text), dtype=np.int32)
        return [token for token in allowed_among(row, candidates) if self._tokens.text[token]]

    def _permits(self, tokens: list[int], scan: JsonScanner | None) -> bool:
        """`scan` is the one after `tokens`, which the engine allows."""
        check()
        if scan is None:
            return False
        cornered = self._key_sets is not None and self._key_sets.is_cornered(scan)
        if not (self.looks_ahead or cornered) or not at_risk(scan):
            return True
        if cornered and (verdict := self._has_new_key(tokens, scan)) is not None:
            return verdict
        for way in self._ways:
            if self.grammar_allows(tokens + way):
                after = feed(scan, b"".join(self._tokens.text[token] for token in way), self._arrays)
                if after and not at_risk(after):
                    return True
        queue: deque[list[int]] = deque([[]])
        found = self._next_way(tokens, scan, queue)
        if found is None and queue:
            found = self._search(tokens, scan)
        if found is not None:
            self._ways.appendleft(found)
        return found is not None

    def _has_new_key(self, tokens: list[int], scan: JsonScanner) -> bool | None:
        """Spares a search its walk through all the used keys; None if only that can tell."""
        assert self._key_sets
        if scan.key is not None and scan.record is None:
            for sample in self._key_sets.samples(scan):
                if (spelling := self._tokens.fewest(sample)) is None:
                    break
                if self.grammar_allows(tokens + spelling):
                    return True
            else:
                if self._key_sets.are_samples_enough:
                    return False
        if not self._key_sets.lists_forced:
            return None
        cursor = self._inner.copy()
        cursor.advance(tokens)
        return False if feed(scan, cursor.forced_bytes(), self._arrays) is None else None

    def _search(
        self, tokens: list[int], start: JsonScanner, work: WorkBudget | None = None
    ) -> list[int] | None:
        """Tokens that lead from `start`, the scan after `tokens`, to where no repeat is in sight."""
        cursor = self._inner.copy()
        cursor.advance(tokens)
        row = np.empty(self._tokens.words, np.int32)
        pending: list[tuple[list[int], JsonScanner]] = [([], start)]
        here: list[int] = []
        for _ in range(_MAX_SEARCH_MASKS):
            if not pending:
                break
            path, scan = pending.pop()
            if path:  # depth first, so all but its last token lie behind the cursor
                if len(here) >= len(path):
                    cursor.retreat(len(here) - len(path) + 1)
                cursor.advance(path[-1:])
            here = path
            cursor.fill(row)
            risky = []
            cost = risk_cost(scan)
            for token in self._letters(row, scan):
                if work:
                    work.spend(cost)
                if (after := self._feed(scan, token)) is None:
                    continue
                if not at_risk(after):
                    return [*path, token]
                if len(after.number) <= _MAX_NUMBER_LENGTH:
                    risky.append(([*path, token], after))
            pending += reversed(risky)
        return None
