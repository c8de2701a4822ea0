"""What the scheduler knows of a request, and what a step takes of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from text_generation_router.scheduling.prefix_cache import BlockTable
from text_generation_router.scheduling.states import StateSlice, StateSlot
from text_generation_router.scheduling.windows import WindowSlice, WindowTable

# A caller and its `cache_salt`. Callers get equal shares, and the salts of each divide its share.
Owner = tuple[int, int]


@dataclass(eq=False, slots=True)
class SequenceState:
    id: int
    tokens: list[int]  # the engine appends each token that is chosen
    score_until: int = 0  # logprobs are wanted for the tokens before this position
    # A guess at the next tokens, which is computed too if there is room. The engine adds those that
    # turn out right to `computed`.
    draft: list[int] = field(default_factory=list)
    scope: int = 0  # it shares blocks only with sequences that have the same
    adapter: int = 0  # passed on to its slices
    forks: tuple[int, ...] = ()  # positions at which later prompts are expected to leave its prompt
    owner: Owner = (0, 0)
    group: int = 0  # its HTTP request; a later one has a higher number
    answer_forks: list[int] = field(default_factory=list)  # which the engine appends as it finds them
    computed: int = 0
    # Its next token has been asked for and has not come, so it sits the steps out. The engine sets this.
    awaited: bool = False
    cached: int | None = None  # the tokens that it found in the prefix cache, when first admitted
    steps: int = 0  # that it has had a slice in
    last_step: int = 0  # of those
    table: BlockTable = field(default_factory=BlockTable)
    announced: int = 0  # how many of its blocks the shards know
    points: set[int] = field(default_factory=set)  # to resume from
    window: WindowTable | None = None
    state: StateSlot | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        """The tokens that are known and not computed."""
        return len(self.tokens) - self.computed

    @property
    def decoding(self) -> bool:
        return self.computed >= self.prompt_length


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
