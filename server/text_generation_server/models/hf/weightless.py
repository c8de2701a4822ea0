"""Tries a stock model without its weights, to learn early what loading it would refuse.

Each weight is a view of one zero. Operations on the large ones are only worked out for their shapes, and give
zeros. The rest of the model runs as ever, so its masks are real, and its code may branch on values.
"""

from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

from text_generation_server.models.hf.attention_probe import AttentionProbe, probe_attention
from text_generation_server.models.weights.onednn import is_stand_in

_LARGE_WEIGHTS = 1 << 16
_LARGE_RESULT = 1 << 22  # more than the probe's logits, so it is a weight in another form


def probe_skeleton(skeleton: Any, positions: int) -> AttentionProbe:
    """It fills the skeleton with zeros."""
    for module in skeleton.modules():
        for name, value in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
            dtype = torch.bfloat16 if value.is_floating_point() else value.dtype
            zeros = torch.zeros((), dtype=dtype).expand(value.shape)
            setattr(module, name, nn.Parameter(zeros, False) if isinstance(value, nn.Parameter) else zeros)
    with torch.no_grad(), _ShapesOnly():  # type: ignore[no-untyped-call]
        return probe_attention(skeleton.eval(), positions)


class _ShapesOnly(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.is_view or not tree_any_only(torch.Tensor, _is_large_weight, args):
            return operation(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, _zeros, operation(*args, **kwargs | _device(kwargs)))


def _is_large_weight(tensor: torch.Tensor) -> bool:
    return tensor.numel() >= _LARGE_WEIGHTS and is_stand_in(tensor)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _device(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"device": torch.device("meta")} if "device" in kwargs else {}


def _zeros(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape if like.numel() < _LARGE_RESULT else (), dtype=like.dtype).expand(
        like.shape
    )
