"""Gives experts' tensors one kind of name, however a family stores them: `mlp.experts.7.gate_proj.weight`."""

import re
from collections.abc import Iterator, Mapping

from text_generation_server.models.weights.stored import Stored

_RENAMES = {
    ".block_sparse_moe.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".block_sparse_moe.output_linear.weight": ".mlp.experts.down_proj",
    ".block_sparse_moe.router.layer.": ".mlp.router.",
    ".block_sparse_moe.": ".mlp.",
    ".moe.experts.": ".experts.",  # vLLM's name for Gemma 4's, which quantizers take
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}
# Of gpt-oss. MXFP4's parts get the names that they have in compressed-tensors.
_PARTS = {"_bias": "bias", "_blocks": "weight_packed", "_scales": "weight_scale"}
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?(\w*)")  # such as "_scale_inv"


def by_expert(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Further names for the tensors of mixtures, and for each expert's part of those that hold them all."""
    found = {}
    for name, stored in tensors.items():
        if ".experts." in name or ".block_sparse_moe." in name:
            for theirs, ours in _RENAMES.items():
                name = name.replace(theirs, ours)
            found[name] = stored
    for name, stored in list(found.items()):
        if (match := _STACK.fullmatch(name)) and len(stored.shape) > 1:
            # Of our families only gpt-oss has biases, and only it interleaves its gates.
            is_gpt_oss = f"{match[1]}.down_proj_bias" in tensors
            transposed = match[3] not in _PARTS and (is_gpt_oss or _has_inputs_first(found, match[1]))
            found |= _unstack(stored, match[1], match[2], match[3], transposed, is_gpt_oss)
    return found


def _has_inputs_first(tensors: Mapping[str, Stored], owner: str) -> bool:
    """As Qwen3-VL's stacks may have."""
    gate_up, down = (tensors.get(f"{owner}.{matrix}") for matrix in ("gate_up_proj", "down_proj"))
    return bool(gate_up and down and len(down.shape) == 3 and gate_up.shape[-1] == 2 * down.shape[1])


def _unstack(
    stack: Stored, owner: str, matrix: str, part: str, transposed: bool, is_gpt_oss: bool
) -> Iterator[tuple[str, Stored]]:
    kind = _PARTS.get(part, f"weight{part}")
    for index in range(stack.shape[0]):
        own = stack.at(index)
        if part == "_blocks":
            own = own.flattened()
        elif transposed:
            own = own.transposed()
        if matrix == "down_proj":
            yield f"{owner}.{index}.down_proj.{kind}", own
            continue
        height = own.shape[0]
        halves = (range(0, height, 2), range(1, height, 2))
        halves = halves if is_gpt_oss else (range(height // 2), range(height // 2, height))
        for name, rows in zip(("gate_proj", "up_proj"), halves, strict=True):
            yield f"{owner}.{index}.{name}.{kind}", own.rows(rows)
