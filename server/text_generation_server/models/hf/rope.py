"""Fixes the frequencies of the kinds of RoPE that would follow the longest sequence in each step."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

logger = logging.getLogger(__name__)


def fix_frequencies(model: nn.Module, longest: int) -> None:
    for module in model.modules():
        kind: Any = getattr(module, "rope_type", None)
        kinds = kind.values() if isinstance(kind, dict) else [kind]
        if changing := {"dynamic", "longrope"}.intersection(kinds):
            module.forward = _tabulated(module.forward, longest)
            logger.info("The %s RoPE is set for %d tokens (--max-total-tokens)", changing.pop(), longest)


def _tabulated(forward: Callable[..., Any], longest: int) -> Callable[..., Any]:
    tables: dict[tuple[Any, ...], tuple[torch.Tensor, ...]] = {}

    def look_up(x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Qwen3.5 gives each token a position on three axes, which differ only within an image.
        axes, positions = position_ids.shape[:-1], position_ids.flatten(0, -2)[:1]
        if (key := (x.dtype, *args, *kwargs.values())) not in tables:  # the arguments name a kind of layer
            tables[key] = forward(
                x, torch.arange(longest, device=x.device).expand(*axes, -1), *args, **kwargs
            )
        return tuple(table[0][positions] for table in tables[key])

    return look_up
