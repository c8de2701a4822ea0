"""Where an MLP has no gate to fold its scales into, AWQ stores them, and divides the activation by them."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.weights.checkpoint import stored_slices


def scale_activations(model: Any, folder: Path, group: RankGroup, device: torch.device) -> None:
    slices, modules = stored_slices(folder), dict(model.named_modules())
    for key, stored in slices.items():
        owner, _, part = key.rpartition(".")
        if part != "scales" or f"{owner}.qweight" in slices:
            continue
        if owner not in modules:
            raise StartupError(f"{key} scales an activation that this model does not have")
        scales = stored[...].to(device, torch.float32, copy=True)
        if not (scales.isfinite() & (scales != 0)).all():
            raise StartupError(f"the file is corrupt: {key} holds 0, NaN or an infinity")
        modules[owner].register_forward_hook(partial(_divided, scales, scales.chunk(group.size)[group.rank]))


def _divided(
    whole: torch.Tensor, share: torch.Tensor, _module: Any, _inputs: Any, output: torch.Tensor
) -> torch.Tensor:
    """The model's plan may or may not split the MLP."""
    return (output / (whole if output.shape[-1] == len(whole) else share)).to(output.dtype)
