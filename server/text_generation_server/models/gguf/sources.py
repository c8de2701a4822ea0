"""Where a GGUF file has each of a model's tensors, after all that llama.cpp's converter does to them."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from gguf import MODEL_ARCH_NAMES, GGMLQuantizationType, get_tensor_name_map
from numpy.typing import NDArray

from text_generation_server.models.gguf.config import family_of
from text_generation_server.models.gguf.file import GgufFile, StoredTensor
from text_generation_server.models.gguf.hyperparameters import Hyperparameters
from text_generation_server.models.gguf.rope import ROPE_TENSORS

Shapes = dict[str, tuple[int, ...]]
Places = NDArray[np.intp]

_IN_MODEL, _IN_FILE = re.compile(r"model\.layers\.(\d+)\.(.*)"), re.compile(r"(blk\.\d+\.)?([^.]*)(.*)")
_EXPERT = re.compile(r"experts\.(\d+)\.(gate|up|down)_proj(.*)")  # the file stacks all of a layer's
# Within a layer, the names that the gguf package does not map.
_KEYS = {
    **dict.fromkeys(("linear_attn.dt_bias", "mamba.dt_bias", "mixer.dt_bias"), "ssm_dt.bias"),
    **dict.fromkeys(("feed_forward.expert_bias", "mixer.gate.e_score_correction_bias"), "exp_probs_b.bias"),
    **dict.fromkeys(("block_sparse_moe.router.weight", "mlp.router.weight"), "ffn_gate_inp.weight"),
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "shared_mlp.input_linear.weight": "ffn_up_shexp.weight",
    "shared_mlp.output_linear.weight": "ffn_down_shexp.weight",
}
# A file may have the rows of these parts in one tensor.
_MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ssm_in": ("attn_qkv", "attn_gate"),
}
_KEYS_AND_VALUES = ("attn_k", "attn_k_norm", "attn_v")


@dataclass(frozen=True)
class Source:
    tensors: tuple[StoredTensor, ...]  # whose rows are counted one after the other
    rows: range | Places  # where those have each of the model's
    columns: Places | None = None  # likewise, if they are reordered
    shift: float = 0  # that was added
    is_decay: bool = False  # if so, the file has -exp(x)

    @property
    def type(self) -> GGMLQuantizationType:
        kinds = {tensor.type for tensor in self.tensors}
        return kinds.pop() if len(kinds) == 1 else GGMLQuantizationType.F32


def find_sources(file: GgufFile, shapes: Shapes, optional: Set[str]) -> dict[str, Source]:
    """Checks that the file holds the tensors of `shapes`, bar the optional, and no others."""
    finder = _Finder(file, shapes)
    names = (name for name in shapes if name not in optional or finder.keys[name] in file.tensors)
    sources = {name: finder.source(name) for name in names}
    used = {tensor.name for source in sources.values() for tensor in source.tensors} | ROPE_TENSORS
    if unused := [key for key in file.tensors.keys() - used if not finder.is_spare(key)]:
        raise file.unplaced(min(unused))
    return sources


class _Finder:
    def __init__(self, file: GgufFile, shapes: Shapes) -> None:
        self._file, self._shapes, self._family = file, shapes, family_of(file)
        self._stated = stated = Hyperparameters(file)
        architecture = next(key for key, name in MODEL_ARCH_NAMES.items() if name == stated.architecture)
        self._known = get_tensor_name_map(architecture, len(stated.layers))
        self.keys = {name: self._key(name) for name in shapes}
        self._heights = {key: shapes[name][0] for name, key in self.keys.items()}

    def source(self, name: str) -> Source:
        part, source = _split(self.keys[name])[1], self._stored(name)
        is_shifted = name.endswith("norm.weight") and part != "ssm_norm"
        source = replace(source, shift=self._family.norm_shift * is_shifted, is_decay=part == "ssm_a")
        if self._family.interleaved and part in ("attn_q", "attn_k"):
            head_dim = self._heights[f"{_split(self.keys[name])[0]}attn_q.weight"] // self._heads
            return _reordered(source, _swapped(len(source.rows), head_dim // 2, 2, 1))
        if self._family.tiled and ".linear_attn." in name and part != "ssm_norm":
            return self._untiled(source, part)
        return source

    def is_spare(self, key: str) -> bool:
        """A layer that drafts has no use here, nor have the keys of one that attends to another's."""
        block, part, _ = _split(key)
        layer, count = int(block.split(".")[1]) if block else -1, len(self._stated.layers)
        if part in _KEYS_AND_VALUES:
            count -= self._stated.get("attention.shared_kv_layers", int) or 0
        return count <= layer < self._stated.need("block_count", int)

    @cached_property
    def _heads(self) -> int:
        return self._stated.size("attention.head_count")

    def _key(self, name: str) -> str:
        if name == "lm_head.weight":
            return "output.weight"
        if match := _IN_MODEL.fullmatch(name):
            block, within = f"blk.{match[1]}.", match[2]
            if expert := _EXPERT.search(within):
                return f"{block}ffn_{expert[2]}_exps{expert[3]}"
            if key := _KEYS.get(within):  # without experts, Granite's shared one is a plain MLP
                is_dense = f"{block}ffn_down.weight" in self._file.tensors
                return block + (key.replace("_shexp", "") if is_dense else key)
        spellings = (name, name.replace("model.", "backbone.", 1))
        return next(filter(None, (self._known.get_name(s, (".weight", ".bias")) for s in spellings)), name)

    def _stored(self, name: str) -> Source:
        key, (height, *rest), file = self.keys[name], self._shapes[name], self._file
        expert = _EXPERT.search(name)

        def tensor(key: str, height: int) -> StoredTensor:
            if not expert:
                return file.tensor(key, (height, *rest))
            return file.tensor(key, (self._stated.need("expert_count", int), height, *rest)).at(
                int(expert[1])
            )

        if name.endswith("input_linear.weight"):
            halves = (tensor(each, height // 2) for each in (key.replace("ffn_up", "ffn_gate"), key))
            return Source(tuple(halves), range(height))
        block, part, suffix = _split(key)
        for whole, parts in () if key in file.tensors else _MERGED.items():
            if part in parts and f"{block}{whole}{suffix}" in file.tensors:
                heights = [self._heights.get(f"{block}{each}{suffix}", 0) for each in parts]
                merged, first = (
                    tensor(f"{block}{whole}{suffix}", sum(heights)),
                    sum(heights[: parts.index(part)]),
                )
                return Source((merged,), self._merged_rows(whole, heights)[first : first + height])
        return Source((tensor(key, height),), range(height))

    def _merged_rows(self, whole: str, heights: Sequence[int]) -> range | Places:
        """Of the parts in turn. Qwen3-Next has together all that belongs to one key head."""
        if whole not in ("ssm_ba", "ssm_in"):
            return range(sum(heights))
        groups = self._stated.size("ssm.group_count")
        if whole == "ssm_in":  # queries, keys, values and gates
            keys = groups * self._stated.size("ssm.state_size")
            heights = keys, keys, heights[1], heights[1]
        by_group = np.arange(sum(heights)).reshape(groups, -1)
        return np.concatenate([each.ravel() for each in np.split(by_group, np.cumsum(heights) // groups, 1)])

    def _untiled(self, source: Source, part: str) -> Source:
        """The value heads take up the last of the rows, or all the columns of the output's matrix."""
        keys, values, width = (
            self._stated.size(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size")
        )
        if keys == values:
            return source
        count = width if part in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out") else values
        places = _swapped(count, values // keys, keys, count // values)
        if part == "ssm_out":
            return replace(source, columns=places)
        first = len(source.rows) - count
        return _reordered(source, np.concatenate([np.arange(first), first + places]))


def _split(key: str) -> tuple[str, str, str]:
    """Such as "blk.0.", "attn_q" and ".weight"."""
    match = _IN_FILE.match(key)
    assert match
    return match[1] or "", match[2], match[3]


def _swapped(count: int, outer: int, inner: int, run: int) -> Places:
    """The file has [..., outer, inner, run], and the model has the middle two the other way round."""
    return np.arange(count).reshape(-1, outer, inner, run).swapaxes(1, 2).ravel()


def _reordered(source: Source, places: Places) -> Source:
    return replace(source, rows=np.asarray(source.rows)[places])
