"""Decides what each step computes. It knows no model, socket or clock.

A sequence has tokens *known* and tokens *computed*, and a step lets the second catch up with the
first under a token budget. Prefill, chunked prefill, decoding, forced tokens and recomputing after
preemption are all that one case.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from text_generation_router.scheduling.prefix_cache import BlockTable, CachedBlock, PrefixCache
from text_generation_router.scheduling.resume_points import add_shared_point, resume_points
from text_generation_router.scheduling.states import States, StateSlice, StateSlot
from text_generation_router.scheduling.windows import Windows, WindowSlice, WindowTable

# Prompt tokens that one step gives logprobs for. Each takes a whole row of logits.
_SCORED_PER_STEP = 128
_COMPARED = 8  # waiting sequences, with each prompt that is being computed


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
    forks: tuple[int, ...] = ()  # positions at which later prompts are expected to leave its prompt
    answer_forks: list[int] = field(default_factory=list)  # which the owner appends as it finds them
    computed: int = 0
    # Its next token has been asked for and has not come, so it sits the steps out. The owner sets this.
    awaited: bool = False
    cached: int | None = None  # the tokens that it found in the prefix cache, when first admitted
    table: BlockTable = field(default_factory=BlockTable)
    announced: int = 0  # how many of its blocks the shards know
    points: set[int] = field(default_factory=set)  # to resume from
    window: WindowTable | None = None
    state: StateSlot | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)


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
    window: WindowSlice | None
    state: StateSlice | None


class Scheduler:
    """First come, first served. Each sequence must fit the cache when it has it to itself."""

    def __init__(
        self,
        cache: PrefixCache,
        step_tokens: int,
        max_running: int | None = None,
        windows: Windows | None = None,
        states: States | None = None,
    ) -> None:
        """`windows` and `states` are for a model with windowed layers, and with recurrent ones."""
        self.admissions = self.preemptions = 0
        self.cache, self.windows, self.states = cache, windows, states
        self._step_tokens = step_tokens
        self._max_running = max_running or step_tokens
        self._waiting: deque[SequenceState] = deque()
        self._running: list[SequenceState] = []  # oldest first

    @property
    def running(self) -> tuple[SequenceState, ...]:
        return tuple(self._running)

    @property
    def sequences(self) -> tuple[SequenceState, ...]:
        return *self._running, *self._waiting

    @property
    def needs_forks(self) -> bool:
        """Without recurrent or windowed layers, a sequence can start from any block."""
        return bool(self.windows or self.states) and self.cache.shares

    @property
    def unused_from(self) -> tuple[int, int, int]:
        """The block, the window block and the slot from which on none is in use."""
        return (
            self.cache.allocator.unused_from,
            self.windows.pool.allocator.unused_from if self.windows else 0,
            self.states.pool.allocator.unused_from if self.states else 0,
        )

    @property
    def free_slots(self) -> list[int]:
        """Those below the highest in use."""
        return self.states.pool.allocator.gaps if self.states else []

    def add(self, sequence: SequenceState) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: SequenceState) -> None:
        """Its blocks are free for the next step. One that is under way may still write to them."""
        (self._running if sequence.table.blocks else self._waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Slice]:
        """The next step, whose tokens count as computed from now on. Empty when there is no work."""
        if self.windows or self.states:
            self._begin_step()
        slices: list[Slice] = []
        budget, scoring = self._step_tokens, _SCORED_PER_STEP
        place = 0
        while budget and scoring and (place < len(self._running) or self._admit()):
            sequence = self._running[place]
            place += 1
            if sequence.awaited:
                continue
            if not self._make_room(sequence):
                break
            # However much this one has to catch up on, every later one still gets a token.
            later = len(self._running) - place
            slices.append(self._take(sequence, budget - later, scoring, later))
            budget -= len(slices[-1].tokens)
            scoring -= len(slices[-1].scored)
        return slices

    def _begin_step(self) -> None:
        size = self.cache.block_tokens
        for sequence in self.running:
            if sequence.awaited:  # how much of its draft has held is not yet known
                continue
            sequence.points.update(fork // size * size for fork in sequence.answer_forks)
            if sequence.state and sequence.computed < sequence.state.certain:  # a replay's draft has failed
                self._preempt(sequence)
            elif self.windows and sequence.window:
                self.cache.publish(sequence.table, sequence.tokens, sequence.computed)  # drafts that held
                self.windows.slide(sequence.window, sequence.table.chain, sequence.computed)
        if self.windows:
            self.windows.trim(len(self._running))
        if self.states:
            self.states.begin_step()

    def _admit(self) -> bool:
        sequence = next((each for each in self._waiting if not each.awaited), None)
        if sequence is None or len(self._running) == self._max_running:
            return False
        cache, windows, states = self.cache, self.windows, self.states
        matched = [] if sequence.score_until else cache.find(sequence.tokens, sequence.scope)
        found = self._resumable(matched)
        needed = cache.blocks_for(len(sequence.tokens)) - sum(cached.users > 0 for cached in found)
        # A spare block for each running sequence, or the newcomer would soon be preempted again.
        spare = len(self._running)
        if (
            needed + spare > cache.available
            or (windows and not windows.can_start(found, len(sequence.tokens), spare))
            or (states and not states.can_start(found))
        ):
            return False
        sequence.table = cache.share(found, sequence.scope)
        sequence.computed = len(found) * cache.block_tokens
        if windows or states:
            prompt, size = sequence.prompt_length, cache.block_tokens
            points = resume_points(prompt, sequence.forks, sequence.computed, len(matched) * size, size)
            sequence.points = points  # which its window and its state share, as more are found later
            sequence.window = windows.start(found, points) if windows else None
            sequence.state = states.start(found, points, prompt) if states else None
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self._waiting.remove(sequence)
        self._running.append(sequence)
        self.admissions += 1
        return True

    def _resumable(self, matched: list[CachedBlock]) -> list[CachedBlock]:
        """As many of these blocks as all kinds of layers can go on from."""
        with_window = self.windows.resumable(matched) if self.windows else range(len(matched) + 1)
        for count in range(len(matched), 0, -1):
            if count in with_window and (not self.states or self.states.can_resume(matched, count)):
                return matched[:count]
        return []

    def _expect_waiting(self, sequence: SequenceState) -> None:
        """Adds the points from which the next sequences can go on, or they would compute all that again."""
        size = self.cache.block_tokens
        for other in islice(self._waiting, _COMPARED):
            if other.scope == sequence.scope and not other.score_until:
                add_shared_point(sequence.points, sequence.tokens, sequence.cached or 0, other.tokens, size)

    def _make_room(self, sequence: SequenceState) -> bool:
        """Preempts the newest sequences as needed. False if this one was among them."""
        while not self.cache.grow(sequence.table, len(sequence.tokens)) or (
            self.windows
            and sequence.window
            and self.windows.grow(sequence.window, sequence.computed + 1) <= sequence.computed
        ):
            self._preempt(victim := self._running[-1])
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: SequenceState) -> None:
        self._running.remove(sequence)
        self._release(sequence)
        self._waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: SequenceState) -> None:
        self.cache.publish(sequence.table, sequence.tokens, min(sequence.computed, len(sequence.tokens)))
        if self.windows and sequence.window:
            self.windows.release(sequence.window, sequence.table.chain)
        if self.states and sequence.state:
            self.states.release(sequence.state)
        self.cache.release(sequence.table)
        sequence.table, sequence.computed, sequence.announced = BlockTable(), 0, 0
        sequence.window = sequence.state = None

    def _take(self, sequence: SequenceState, budget: int, scoring: int, later: int) -> Slice:
        start, kept, known, table = sequence.computed, sequence.announced, sequence.tokens, sequence.table
        windows, window, states, state = self.windows, sequence.window, self.states, sequence.state
        if sequence.score_until - (start + 1) > scoring:
            budget = min(budget, scoring)
        if start < sequence.prompt_length and self.needs_forks:
            self._expect_waiting(sequence)
        if windows and window:
            wanted = min(start + budget, len(known) + len(sequence.draft))
            budget = min(budget, windows.grow(window, wanted, spare=later) - start)
        end = sequence.computed = min(start + budget, len(known))
        self.cache.publish(table, known, end)
        if draft := sequence.draft[: start + budget - end]:
            # A guess is not worth a block that another sequence may need.
            spare = self.cache.available > len(self._running) + self.cache.blocks_for(len(draft))
            if not (spare and self.cache.grow(table, end + len(draft))):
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
            window=windows.advance(window, table.chain) if windows and window else None,
            state=states.advance(state, table.chain, start, end, len(draft)) if states and state else None,
        )
