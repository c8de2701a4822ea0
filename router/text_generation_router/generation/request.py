"""The one form that every route parses its request into."""

from dataclasses import dataclass

from text_generation_proto.formats import ToolFormat
from text_generation_proto.generate_pb2 import Sampling, Structure, WarperCall
from text_generation_router.images.image import ImagePlaceholder


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    images: tuple[ImagePlaceholder, ...] = ()
    structure: Structure | None = None
    tool_format: ToolFormat | None = None  # of the structure's calls
    warpers: tuple[WarperCall, ...] = ()
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    strip_stop: bool = False
    ignore_eos: bool = False
    score_prompt: bool = False
    cache_scope: int = 0  # of 256 bits; only requests with the same one reuse each other's work

    @property
    def constrained(self) -> bool:
        """Whether it has a grammar or tools."""
        structure = self.structure
        return structure is not None and bool(structure.grammar or structure.HasField("calls"))

    @property
    def guided(self) -> bool:
        """Whether the shards must enforce the structure. Thinking alone only has to be read."""
        return self.constrained or (self.structure is not None and self.structure.thinking.HasField("budget"))

    @property
    def stoppable(self) -> bool:
        """Whether the reply may be free text. `stop` and `stop_ids` would break any other."""
        structure = self.structure
        return not (structure and self.constrained) or bool(
            not structure.grammar and (structure.calls.openers or structure.calls.trigger)
        )
