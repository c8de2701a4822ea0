"""Llama 4 sharpens its attention along a sequence, and takes a token's row for its position.

It adds the length of its cache to the row, so it gets a cache that holds nothing and makes up the difference.
"""

from typing import Any

import torch
from torch import nn


def tune_by_position(model: nn.Module) -> None:
    if tuned := [module for module in model.modules() if getattr(module, "attn_temperature_tuning", False)]:
        cache = _EmptyCache()
        model.register_forward_pre_hook(cache.begin, with_kwargs=True)
        for module in tuned:
            module.register_forward_pre_hook(cache.hand_over, with_kwargs=True)


class _EmptyCache:
    _offsets: torch.Tensor | int = 0

    def begin(self, _model: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        if (positions := kwargs.get("position_ids")) is None:
            self._offsets = 0
        else:
            self._offsets = positions[0] - torch.arange(positions.shape[1], device=positions.device)

    def hand_over(self, _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        name = "cache" if "cache" in kwargs else "past_key_values"  # by the version of transformers
        return args, kwargs | {name: self}

    def get_seq_length(self, _layer: int) -> torch.Tensor | int:
        return self._offsets

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, ...]:
        return keys, values
