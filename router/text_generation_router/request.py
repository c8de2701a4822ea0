"""The one form that every route parses its request into."""

from dataclasses import dataclass

from text_generation_proto.generate_pb2 import Sampling, WarperCall


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling
    grammar: str = ""  # as JSON
    warpers: tuple[WarperCall, ...] = ()
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    score_prompt: bool = False
