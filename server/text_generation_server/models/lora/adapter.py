"""An adapter's files, read and matched to a model's layers."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from text_generation_server.models.config import ModelConfig
from text_generation_server.models.lora.matching import Layers, match_adapter, refusal
from text_generation_server.models.lora.settings import MERGE, Unfit, parse_settings

_COMPARED_ROWS = 4096
# The share of a row's length by which it may be off in the model, for rounding alone.
_ROUNDING, _QUANTIZING = 2**-7, 0.15


class Lora(NamedTuple):
    """Adds `scale * b @ a @ inputs` to a layer's outputs."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    loras: dict[str, Lora]  # by layer
    copies: dict[tuple[str, str], torch.Tensor]  # see `Match`

    def check_copy(
        self, layer: str, saved: torch.Tensor, read: Callable[[range], torch.Tensor], is_quantized: bool
    ) -> None:
        """Refuses one of `copies`, or a slice of it, unless `read` gives the same rows from the model."""
        for start in range(0, len(saved), _COMPARED_ROWS):
            ours = read(range(len(saved))[start : start + _COMPARED_ROWS]).float().cpu()
            error = (saved[start : start + _COMPARED_ROWS] - ours).norm(dim=1)
            if (error > ours.norm(dim=1) * (_QUANTIZING if is_quantized else _ROUNDING) + 1e-5).any():
                raise refusal(self.name, f"it has other weights for {layer} than the model has; {MERGE}")


def read_adapters(folders: Mapping[str, str], layers: Layers, config: ModelConfig) -> list[Adapter]:
    return [_read(name, Path(folder), layers, config) for name, folder in folders.items()]


def check_adapters(folders: Mapping[str, str], layers: Layers | None, config: ModelConfig) -> None:
    """Of those whose weights are yet to be downloaded, only the settings."""
    for name, folder in folders.items():
        if layers and any(Path(folder).glob("adapter_model.*")):
            _read(name, Path(folder), layers, config)
            continue
        try:
            parse_settings(json.loads((Path(folder) / "adapter_config.json").read_bytes()))
        except (Unfit, OSError, ValueError) as error:
            raise refusal(name, error) from error


def _read(name: str, folder: Path, layers: Layers, config: ModelConfig) -> Adapter:
    path = folder / "adapter_config.json"
    try:
        settings = json.loads(path.read_bytes())
        path, pickled = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
        if pickled.exists() and not path.exists():
            tensors = torch.load(path := pickled, "cpu", weights_only=True)
        else:
            tensors = load_file(path)
        shapes = {str(key): value.shape for key, value in tensors.items()}
    except Exception as error:  # a damaged pickle fails in any way
        raise refusal(name, f"cannot read {path}: {error}") from error
    match = match_adapter(name, settings, shapes, layers, config)

    def checked(key: str) -> torch.Tensor:
        values: torch.Tensor = tensors[key].detach()
        if not values.is_floating_point() or values.itemsize < 2:
            raise refusal(name, f"{key} has the type {values.dtype}; save it with floats of 16 or 32 bits")
        if not all(end.bfloat16().isfinite() for end in values.aminmax()):
            raise refusal(name, f"{key} holds NaN or an infinity")
        return values

    loras = {layer: Lora(checked(a), checked(b), scale) for layer, (a, b, scale) in match.targets.items()}
    return Adapter(name, loras, {place: checked(key) for place, key in match.copies.items()})
