"""Reads slices of tensors from a model's safetensors files, single or split."""

import json
import logging
import re
from collections.abc import Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from text_generation_proto.launch import StartupError
from text_generation_server.models.gguf.file import is_gguf
from text_generation_server.models.multimodal import LANGUAGE_NAMES
from text_generation_server.models.weights.gguf_checkpoint import GgufCheckpoint

logger = logging.getLogger(__name__)


class Checkpoint:
    def __init__(self, folder: Path, shapes: dict[str, tuple[int, ...]], optional: Set[str]) -> None:
        """Checks that the files hold a tensor of each name and shape in `shapes`, bar the optional."""
        self._files: dict[str, tuple[Path, str]] = {}  # and the name that the tensor has there
        stored: set[str] = set()
        for path in _weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    keys = {own_name(key): key for key in file.keys()}  # noqa: SIM118
                    for name in shapes.keys() & keys:
                        tensor = file.get_slice(keys[name])
                        if (shape := tuple(tensor.get_shape())) != shapes[name]:
                            raise StartupError(
                                f"{name} has the shape {shape}, but config.json implies {shapes[name]}"
                            )
                        stored.add(tensor.get_dtype())
                        self._files[name] = path, keys[name]
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from error
        if missing := sorted(shapes.keys() - self._files.keys() - optional):
            raise StartupError(
                f"the checkpoint lacks {len(missing)} of the model's tensors, such as {missing[0]}"
            )
        if quantized := stored - {"BF16", "F16", "F32", "F64"}:
            raise StartupError(
                f"weights of type {min(quantized)} are not supported; choose an unquantized model"
            )
        if rounded := stored - {"BF16"}:
            logger.info("The checkpoint's %s weights are rounded to bfloat16", " and ".join(sorted(rounded)))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def matrix(
        self, name: str, rows: range | None = None, columns: range | None = None
    ) -> NDArray[np.uint16]:
        """The bits of a slice in bfloat16. It may be a view of the file: copy what is to be kept."""
        return self._read(name, rows, columns).to(torch.bfloat16).view(torch.uint16).numpy()

    def tensor(
        self, name: str, dtype: torch.dtype, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        """A slice of a matrix, which may be a view of the file."""
        return self._read(name, rows, columns).to(dtype)

    def vector(self, name: str, part: range | None = None) -> NDArray[np.float32]:
        return self._read(name, part).to(torch.float32, copy=True).numpy()

    def _read(self, name: str, *parts: range | None) -> torch.Tensor:
        index = tuple(slice(None) if part is None else slice(part.start, part.stop) for part in parts)
        # The tensor is a mapping of the file, so only the slice is ever read; and as each tensor has
        # its own mapping, the pages leave this process when the tensor does.
        path, key = self._files[name]
        with safe_open(path, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(key)
        return tensor[index]


def open_checkpoint(
    model: Path, shapes: dict[str, tuple[int, ...]], optional: Set[str]
) -> Checkpoint | GgufCheckpoint:
    return (GgufCheckpoint if is_gguf(model) else Checkpoint)(model, shapes, optional)


def stored_slices(folder: Path) -> dict[str, Any]:
    """Each tensor as its file names and stores it, unread."""
    slices: dict[str, Any] = {}
    for path in _weight_files(folder):
        try:
            file = safe_open(path, "pt")
            slices |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error
    return slices


def own_name(key: str) -> str:
    """The language half of a vision-language model is read as if it were the whole."""
    for prefix, own in LANGUAGE_NAMES.items():
        key = re.sub(prefix, own, key)
    return key


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise StartupError(f"{folder} has no model.safetensors or model.safetensors.index.json")
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, KeyError) as error:
        raise StartupError(f"cannot read {index}: {error!r}") from error
