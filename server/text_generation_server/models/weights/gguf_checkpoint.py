"""Reads slices of a GGUF file's tensors, under transformers' names and with its order of rows."""

import re
from collections.abc import Set
from pathlib import Path

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, MODEL_ARCH_NAMES, GGMLQuantizationType, dequantize, get_tensor_name_map
from numpy.typing import NDArray

from text_generation_server.models.gguf.config import FAMILIES, ROPE_TENSORS
from text_generation_server.models.gguf.file import StoredTensor, open_gguf

_EXPERT = re.compile(r"(?<=\.experts\.)(\d+)\.")  # in a name. The file has all of a layer's in one tensor
_CHUNK_WEIGHTS = 1 << 18  # decoded at a time, so that their float32 stays in the processor's cache


class GgufCheckpoint:
    def __init__(self, path: Path, shapes: dict[str, tuple[int, ...]], optional: Set[str]) -> None:
        """Checks that the file holds the tensors of `shapes`, bar the optional, and no others."""
        file = open_gguf(path)
        family = file.need("general.architecture", str)
        architecture = next(key for key, name in MODEL_ARCH_NAMES.items() if name == family)
        names = get_tensor_name_map(architecture, file.need(f"{family}.block_count", int))
        self._tensors: dict[str, StoredTensor] = {}
        for name, shape in shapes.items():
            key = names.get_name(_EXPERT.sub("", name), (".weight", ".bias")) or name
            if expert := _EXPERT.search(name):
                stack = file.tensor(key, (file.need(f"{family}.expert_count", int), *shape))
                self._tensors[name] = stack.matrix_at(int(expert[1]))
            elif key in file.tensors or name not in optional:
                self._tensors[name] = file.tensor(key, shape)
        if unused := file.tensors.keys() - {each.name for each in self._tensors.values()} - ROPE_TENSORS:
            raise file.refusal(f"it has the tensor {min(unused)}, for which a {family} model has no place")
        for kind, tensor in {each.type: each for each in file.tensors.values()}.items():
            if not _can_decode(kind):
                raise file.refusal(f"{tensor.name} has the type {kind.name}, which gguf can't decode")

        self._norm_shift = np.float32(FAMILIES[family].norm_shift)
        self._head_dim = 0  # if rows are interleaved
        if FAMILIES[family].interleaved:
            queries = file.tensors["blk.0.attn_q.weight"].shape[0]
            self._head_dim = queries // file.need(f"{family}.attention.head_count", int)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def blocks(self, name: str, rows: range | None = None) -> tuple[str, NDArray[np.uint8]]:
        """The name of a matrix's GGML type, and these rows as they are stored: [rows, bytes]."""
        tensor = self._tensors[name]
        rows = range(tensor.shape[0]) if rows is None else rows
        if not (rows and self._is_interleaved(name)):
            return tensor.type.name, tensor.read(rows)
        places = self._places(rows)
        first = int(places.min())
        return tensor.type.name, tensor.read(range(first, int(places.max()) + 1))[places - first]

    def matrix(
        self, name: str, rows: range | None = None, columns: range | None = None
    ) -> NDArray[np.uint16]:
        """The bits of a slice in bfloat16."""
        return self.tensor(name, torch.bfloat16, rows, columns).view(torch.uint16).numpy()

    def vector(self, name: str, part: range | None = None) -> NDArray[np.float32]:
        values = self._tensors[name].vector()
        if name.endswith("norm.weight"):
            values = values - self._norm_shift
        part = range(len(values)) if part is None else part
        return values[self._places(part) if self._is_interleaved(name) else np.array(part, np.intp)]

    def tensor(
        self, name: str, dtype: torch.dtype, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        tensor = self._tensors[name]
        height, width = tensor.shape
        rows, columns = range(height) if rows is None else rows, range(width) if columns is None else columns
        result, step = torch.empty(len(rows), len(columns), dtype=dtype), max(1, _CHUNK_WEIGHTS // width)
        for start in range(0, len(rows), step):
            values = tensor.decode(self.blocks(name, rows[start : start + step])[1])
            result[start : start + step] = torch.from_numpy(values)[:, columns.start : columns.stop]
        return result

    def _is_interleaved(self, name: str) -> bool:
        return bool(self._head_dim) and name.split(".")[-2] in ("q_proj", "k_proj")

    def _places(self, rows: range) -> NDArray[np.intp]:
        """Where the file has these rows of queries or keys."""
        head, within = np.divmod(np.array(rows, np.intp), self._head_dim)
        half, pair = np.divmod(within, self._head_dim // 2)
        return np.asarray(head * self._head_dim + 2 * pair + half)


def _can_decode(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
