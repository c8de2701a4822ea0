"""The token limits, resolved from the flags, the model and the KV cache."""

from dataclasses import dataclass

from text_generation_proto.flags import BudgetFlags
from text_generation_proto.generate_pb2 import InfoResponse
from text_generation_proto.launch import token_limits
from text_generation_router.errors import ContextOverflow

# TGI checks only this much of `max_new_tokens` against the context, so its clients send huge values
# to mean "as many as fit".
_CHECKED_NEW_TOKENS = 1024


@dataclass(frozen=True)
class TokenLimits:
    max_input_tokens: int
    max_total_tokens: int

    @classmethod
    def resolve(cls, settings: BudgetFlags, info: InfoResponse) -> "TokenLimits":
        capacity = min(info.blocks * info.block_tokens, settings.max_batch_total_tokens or info.max_positions)
        return cls(*token_limits(settings, info.max_positions, capacity))

    def new_tokens(self, prompt_length: int, requested: int | None, name: str) -> int:
        """How many tokens may follow a prompt of this length. `name` is the field of `requested`."""
        if prompt_length > self.max_input_tokens:
            raise ContextOverflow(
                f"{prompt_length} tokens > {self.max_input_tokens} maximum (--max-input-tokens); "
                "shorten it or set `truncate`",
                self.max_input_tokens,
            )
        room = self.max_total_tokens - prompt_length
        if requested is not None and min(requested, _CHECKED_NEW_TOKENS) > room:
            raise ContextOverflow(
                f"it has {prompt_length} tokens and `{name}` is {requested}, but together they "
                f"may be {self.max_total_tokens} at most (--max-total-tokens)",
                self.max_total_tokens,
                name,
            )
        return min(requested or room, room)
