"""Tensor parallelism by the model's own plan.

transformers slices the weights as it loads them, and wraps each planned module for DTensors. We take
those wrappers off again and exchange plain tensors, which is quicker and can go through shared memory.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_model_conversion_mapping

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.collectives import Collectives

_Forward = Callable[..., torch.Tensor]


def _summed(forward: _Forward, module: Any, collectives: Collectives, inputs: torch.Tensor) -> torch.Tensor:
    return collectives.all_reduce(forward(inputs))


def _split_and_summed(
    forward: _Forward, module: Any, collectives: Collectives, inputs: torch.Tensor
) -> torch.Tensor:
    return collectives.all_reduce(forward(inputs.chunk(collectives.size, -1)[collectives.rank]))


def _gathered(forward: _Forward, module: Any, collectives: Collectives, inputs: torch.Tensor) -> torch.Tensor:
    width = module.embedding_dim if isinstance(module, nn.Embedding) else module.out_features
    return collectives.join(forward(inputs), width)


def _looked_up(
    forward: _Forward, module: Any, collectives: Collectives, tokens: torch.Tensor
) -> torch.Tensor:
    local = tokens - collectives.rank * -(-module.num_embeddings // collectives.size)
    foreign = (local < 0) | (local >= len(module.weight))
    return collectives.all_reduce(forward(local.masked_fill(foreign, 0)).masked_fill(foreign[..., None], 0))


def _routed(
    forward: _Forward,
    module: Any,
    collectives: Collectives,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    here = module.num_experts  # which is also the number that stands for another rank's expert
    foreign = top_k_index // here != collectives.rank
    chosen = (top_k_index % here).masked_fill(foreign, here)
    return collectives.all_reduce(forward(hidden_states, chosen, top_k_weights.masked_fill(foreign, 0)))


# What goes round a module of each style. None where its slice of the weights is all that it takes.
_STYLES: dict[str, _Forward | None] = {
    "colwise": None,
    "packed_colwise": None,
    "unit_colwise": None,
    "grouped_gemm": None,
    "local_params": None,
    "mla_kv_a_proj": None,
    "replicate": None,
    "replicated_with_grad_allreduce": None,
    "rowwise": _summed,
    "rowwise_split_input": _split_and_summed,
    "rowwise_rep": _split_and_summed,
    "colwise_gather_output": _gathered,
    "colwise_rep": _gathered,
    "embedding_colwise": _gathered,
    "embedding_rowwise": _looked_up,
    "ep_dispatch_experts": _routed,
}


def expert_plan(model: Any) -> dict[str, str]:
    """Empty in transformers 5.17, which splits experts in a style that `check_plan` refuses."""
    return getattr(model, "ep_plan", {})


def check_plan(skeleton: Any, text: Any, ranks: int) -> None:
    plan = _plan(skeleton)
    if not any(style.startswith(("rowwise", "ep_")) for style in plan.values()):
        raise StartupError("it has no tensor-parallel plan; use --num-shard 1")
    if unknown := sorted(set(plan.values()) - _STYLES.keys()):
        raise StartupError(f"its tensor-parallel plan uses the style {unknown[0]!r}; use --num-shard 1")
    if any(getattr(text, "activation_sparsity_pattern", None) or ()):
        raise StartupError("its plan splits activations whose mean it needs; use --num-shard 1")
    for conversion in get_model_conversion_mapping(skeleton):
        parts = [target.removesuffix(".weight") for target in conversion.target_patterns]
        if len(parts) > 1 and any(name.endswith(tuple(parts)) for name in plan):
            # transformers would slice the stored tensor first, and then cut each slice into the parts.
            raise StartupError("it stores several sharded layers in one tensor; use --num-shard 1")
    counts = {"attention heads": text.num_attention_heads}
    if "unit_colwise" not in plan.values():
        counts["KV heads"] = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
    if not any(re.search(r"att(n|ention)\.", name) and style == "colwise" for name, style in plan.items()):
        counts = {}  # every rank has all the heads
    for name, style in plan.items():
        if style == "ep_dispatch_experts":
            counts["experts"] = skeleton.get_submodule(name).num_experts
    for what, count in counts.items():
        if count % ranks:
            raise StartupError(
                f"its {count} {what} can't be shared evenly by {ranks} shards; "
                "change --num-shard, or the number of processes under torchrun"
            )


def unwrap(model: Any, rank: int) -> None:
    """Leaves each module with its own `forward`, and this rank's slices as plain tensors."""
    slices: dict[DTensor, nn.Parameter] = {}  # so that tied weights stay one
    for module in model.modules():
        if getattr(module, "_is_hooked", False):
            vars(module).pop("forward", None)
        for name, value in list(module.named_parameters(recurse=False)):
            if isinstance(value, DTensor):
                setattr(module, name, slices.setdefault(value, nn.Parameter(value.to_local(), False)))
        if isinstance(module, nn.Embedding):
            module.padding_idx = None  # it matters only to gradients, and may lie in another rank's slice
    for name, style in _plan(model).items():
        module = model.get_submodule(name)
        if style.startswith("rowwise") and rank and module.bias is not None:
            module.bias = None  # it is added once, not by each rank


def connect(model: Any, collectives: Collectives) -> None:
    for name, style in _plan(model).items():
        if around := _STYLES[style]:
            module = model.get_submodule(name)
            module.forward = partial(around, module.forward, module, collectives)


@contextmanager
def connected(model: Any, collectives: Collectives) -> Iterator[None]:
    """For a while, after which the modules can be given another `forward`."""
    before = {module: module.forward for module in map(model.get_submodule, _plan(model))}
    connect(model, collectives)
    yield
    for module, forward in before.items():
        module.forward = forward


def _plan(model: Any) -> dict[str, str]:
    """The style of each module that has one, by its name."""
    rules = model.tp_plan | expert_plan(model)
    general = {name: re.sub(r"\.\d+(?=\.|$)", ".*", name) for name, _ in model.named_modules()}
    return {name: style for name, rule in general.items() if (style := rules.get(name, rules.get(rule)))}
