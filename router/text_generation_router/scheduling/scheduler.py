"""Decides what each step computes. It knows no model, socket or clock.

A sequence has tokens *known* and tokens *computed*, and a step lets the second catch up with the
first under a token budget. Prefill, chunked prefill, decoding, forced tokens and recomputing after
preemption are all that one case.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from text_generation_router.scheduling.prefix_cache import BlockTable, PrefixCache

# Prompt tokens that one step gives logprobs for. Each takes a whole row of logits.
_SCORED_PER_STEP = 128


@dataclass(eq=False, slots=True)
class SequenceState:
    id: int
    tokens: list[int]  # the owner appends each token that is chosen
    score_until: int = 0  # logprobs are wanted for the tokens before this position
    # A guess at the next tokens, which is computed too if there is room. The owner adds those that
    # turn out right to `computed`.
    draft: list[int] = field(default_factory=list)
    scope: int = 0  # it shares blocks only with sequences that have the same
    adapter: int = 0  # passed on to its slices
    computed: int = 0
    cached: int | None = None  # the tokens that it found in the prefix cache, when first admitted
    table: BlockTable = field(default_factory=BlockTable)
    announced: int = 0  # how many of its blocks the shards know


class Slice(NamedTuple):
    """The fields of the message of the same name."""

    id: int
    start: int
    tokens: list[int]
    kept_blocks: int
    new_blocks: list[int]
    choose: bool
    scored: list[int]
    drafted: int
    adapter: int


class Scheduler:
    """First come, first served. Each sequence must fit the cache when it has it to itself."""

    def __init__(self, cache: PrefixCache, step_tokens: int, max_running: int | None = None) -> None:
        self.admissions = self.preemptions = 0
        self.cache = cache
        self._step_tokens = step_tokens
        self._max_running = max_running or step_tokens
        self._waiting: deque[SequenceState] = deque()
        self._running: list[SequenceState] = []  # oldest first

    @property
    def running(self) -> tuple[SequenceState, ...]:
        return tuple(self._running)

    def add(self, sequence: SequenceState) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: SequenceState) -> None:
        """Its blocks are free for the next step. One that is under way may still write to them."""
        (self._running if sequence.table.blocks else self._waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Slice]:
        """The next step, whose tokens count as computed from now on. Empty when there is no work."""
        slices: list[Slice] = []
        budget, scoring = self._step_tokens, _SCORED_PER_STEP
        while budget and scoring and (len(slices) < len(self._running) or self._admit()):
            sequence = self._running[len(slices)]
            if not self._make_room(sequence):
                break
            # However much this one has to catch up on, every later one still gets a token.
            later = len(self._running) - len(slices) - 1
            slices.append(self._take(sequence, budget - later, scoring))
            budget -= len(slices[-1].tokens)
            scoring -= len(slices[-1].scored)
        return slices

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) == self._max_running:
            return False
        sequence, cache = self._waiting[0], self.cache
        found = [] if sequence.score_until else cache.find(sequence.tokens, sequence.scope)
        needed = cache.blocks_for(len(sequence.tokens)) - sum(cached.users > 0 for cached in found)
        # A spare block for each running sequence, or the newcomer would soon be preempted again.
        if needed + len(self._running) > cache.available:
            return False
        sequence.table = cache.share(found, sequence.scope)
        sequence.computed = len(found) * cache.block_tokens
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self._running.append(self._waiting.popleft())
        self.admissions += 1
        return True

    def _make_room(self, sequence: SequenceState) -> bool:
        """Preempts the newest sequences as needed. False if this one was among them."""
        while not self.cache.grow(sequence.table, len(sequence.tokens)):
            victim = self._running.pop()
            self._release(victim)
            self._waiting.appendleft(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _release(self, sequence: SequenceState) -> None:
        self.cache.publish(sequence.table, sequence.tokens, min(sequence.computed, len(sequence.tokens)))
        self.cache.release(sequence.table)
        sequence.table, sequence.computed, sequence.announced = BlockTable(), 0, 0

    def _take(self, sequence: SequenceState, budget: int, scoring: int) -> Slice:
        start, kept, known, table = sequence.computed, sequence.announced, sequence.tokens, sequence.table
        if sequence.score_until - (start + 1) > scoring:
            budget = min(budget, scoring)
        end = sequence.computed = min(start + budget, len(known))
        self.cache.publish(table, known, end)
        draft = sequence.draft[: start + budget - end]
        # A guess is not worth a block that another sequence may need.
        spare = self.cache.available > len(self._running) + self.cache.blocks_for(len(draft))
        if draft and not (spare and self.cache.grow(table, end + len(draft))):
            del draft[len(table.blocks) * self.cache.block_tokens - end :]
        sequence.announced = len(table.blocks)
        return Slice(
            id=sequence.id,
            start=start,
            tokens=known[start:end] + draft,
            kept_blocks=kept,
            new_blocks=table.blocks[kept:],
            choose=end == len(known),
            scored=known[start + 1 : min(end + 1, sequence.score_until)],
            drafted=len(draft),
            adapter=sequence.adapter,
        )
