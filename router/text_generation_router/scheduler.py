"""Decides what each step computes. It knows no model, socket or clock.

A sequence has tokens *known* and tokens *computed*, and a step lets the second catch up with the
first under a token budget. Prefill, chunked prefill, decoding and recomputing after preemption are
all that one case.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from text_generation_router.blocks import BlockAllocator

# Prompt tokens that one step gives logprobs for. Each takes a whole row of logits.
_SCORED_PER_STEP = 128


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]  # the owner appends each token that is chosen
    score_until: int = 0  # logprobs are wanted for the tokens before this position
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    announced: int = 0  # how many of `blocks` the shards know


class Slice(NamedTuple):
    """The fields of the message of the same name."""

    id: int
    start: int
    tokens: list[int]
    kept_blocks: int
    new_blocks: list[int]
    choose: bool
    scored: list[int]


class Scheduler:
    """First come, first served. Each sequence must fit the cache when it has it to itself."""

    def __init__(self, allocator: BlockAllocator, step_tokens: int, max_running: int | None = None) -> None:
        self.preemptions = 0
        self._allocator = allocator
        self._step_tokens = step_tokens
        self._max_running = max_running or step_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its blocks are free for the next step. One that is under way may still write to them."""
        (self._running if sequence.blocks else self._waiting).remove(sequence)
        self._allocator.release(sequence.blocks)

    def unused_from(self) -> int:
        """The number after that of the highest block in use."""
        return max((max(sequence.blocks) + 1 for sequence in self._running), default=0)

    def schedule(self) -> list[Slice]:
        """The next step, whose tokens count as computed from now on. Empty when there is no work."""
        slices: list[Slice] = []
        budget, scoring = self._step_tokens, _SCORED_PER_STEP
        # Admission stops when a budget is spent, so only the newest sequence can be mid-prompt,
        # and every older one gets its token first.
        while budget and scoring and (len(slices) < len(self._running) or self._admit()):
            sequence = self._running[len(slices)]
            if not self._make_room(sequence):
                break
            slices.append(_take(sequence, budget, scoring))
            budget -= len(slices[-1].tokens)
            scoring -= len(slices[-1].scored)
        return slices

    def _admit(self) -> bool:
        if not self._waiting or len(self._running) == self._max_running:
            return False
        sequence = self._waiting[0]
        # A spare block for each running sequence, or the newcomer would soon be preempted again.
        if self._allocator.missing([], len(sequence.tokens)) + len(self._running) > self._allocator.free:
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts the newest sequences as needed. False if this one was among them."""
        while not self._allocator.grow(sequence.blocks, len(sequence.tokens)):
            victim = self._running.pop()
            self._allocator.release(victim.blocks)
            victim.computed = victim.announced = 0
            self._waiting.appendleft(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True


def _take(sequence: Sequence, budget: int, scoring: int) -> Slice:
    start, kept = sequence.computed, sequence.announced
    if sequence.score_until - (start + 1) > scoring:
        budget = min(budget, scoring)
    end = sequence.computed = min(start + budget, len(sequence.tokens))
    sequence.announced = len(sequence.blocks)
    return Slice(
        id=sequence.id,
        start=start,
        tokens=sequence.tokens[start:end],
        kept_blocks=kept,
        new_blocks=sequence.blocks[kept:],
        choose=end == len(sequence.tokens),
        scored=sequence.tokens[start + 1 : min(end + 1, sequence.score_until)],
    )
