"""Refuses models whose weights don't fit in memory, from their configs and the sizes of their files.

Where that leaves a doubt, the smaller size is taken, so that no model is refused that would have run.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from text_generation_proto.launch import StartupError, gigabytes
from text_generation_server import kernels
from text_generation_server.models.backends import weight_type
from text_generation_server.models.gguf.file import is_gguf, open_gguf
from text_generation_server.models.host_memory import available_memory, available_swap
from text_generation_server.models.plan import Plan
from text_generation_server.models.weights.checkpoint import weight_files

if TYPE_CHECKING:
    from text_generation_server.kernels import Runtime

logger = logging.getLogger(__name__)

Shape = tuple[int, ...]


def check_memory(plan: Plan, draft: Plan | None = None) -> None:
    """Call it before any shard of this host reads the weights."""
    gpu = plan.backend.gpu
    available = gpu.free_bytes() if gpu else available_memory() + available_swap()
    beside = _share(draft) if draft else 0
    if (needed := _share(plan)) + beside <= available:
        return
    what = "the weights of the model and its draft model" if draft else "the model's weights"
    remedies = list(_remedies(plan, available - beside))
    if needed <= available:
        remedies.append("drop --draft-model")
    remedies.append("use more GPUs (--num-shard)" if gpu else "split it over more hosts with torchrun")
    raise StartupError(
        f"{what} need {gigabytes(needed + beside)} of {'memory on each GPU' if gpu else 'memory'}, and "
        f"{gigabytes(available)} are available; {', '.join(remedies)}, or choose a smaller model"
    )


def weight_bytes(plan: Plan) -> int:
    """Of all shards together, as they hold the weights."""
    config, (_, dtype, runtime, _), settings = plan
    if runtime is None:
        return sum(map(math.prod, _shapes(plan))) * int(getattr(torch, dtype).itemsize)

    from text_generation_server.models.weights.matrices import format_for_stored

    def size(shape: Shape, stored: str) -> int:
        is_vocabulary = shape[0] >= config.text.vocab_size
        if config.scheme and not is_vocabulary:
            stored = "MXFP4" if config.scheme.least_bits < 8 else "Q8_0"  # the first is the smallest
        return _packed_bytes(
            runtime, shape, format_for_stored(stored, settings.quantize, shape[-1], is_vocabulary)
        )

    if is_gguf(config.folder):
        return sum(size(each.shape, each.type.name) for each in open_gguf(config.folder).tensors.values())
    total = sum(size(shape, "BF16") for shape in _shapes(plan))
    # A quantizer may have given some layers fewer bits than its settings say.
    return (
        min(total, sum(path.stat().st_size for path in weight_files(config.folder)))
        if config.scheme
        else total
    )


def _share(plan: Plan) -> int:
    """That of this GPU, or of this host."""
    shards = 1 if plan.backend.gpu else plan.settings.local_shards
    return weight_bytes(plan) * shards // plan.settings.num_shard


def _packed_bytes(runtime: "Runtime", shape: Shape, format: str) -> int:
    if len(shape) < 2 or shape[-1] < 32:  # such as a norm or a convolution
        return 2 * math.prod(shape)
    return math.prod(shape[:-1]) * runtime.column_bytes(format, shape[-1] + shape[-1] % 2)


def _shapes(plan: Plan) -> list[Shape]:
    config, backend, settings = plan
    if backend.name == "fused":
        from text_generation_server.models.fused.architecture import HEAD
        from text_generation_server.models.fused.families import read_architecture

        model = read_architecture(config)
        tied = f"{HEAD}.weight" if model.tied_embeddings else None
        return [shape for name, shape in model.shapes.items() if name != tied]

    from text_generation_server.models.hf.loading import build_skeleton, is_quantized

    try:
        skeleton = build_skeleton(config)
    except Exception:  # which loading reports
        logger.debug("The model's size is not known", exc_info=True)
        return []
    tied_keys = skeleton.all_tied_weights_keys
    uncounted = set(tied_keys)
    if not (backend.gpu or settings.quantize or is_quantized(config)):  # tables may stay in the mapped file
        tables = (name for name, each in skeleton.named_modules() if isinstance(each, torch.nn.Embedding))
        uncounted |= {f"{name}.weight" for name in tables} - set(tied_keys.values())
    parameters = {id(each): each for name, each in skeleton.named_parameters() if name not in uncounted}
    return [tuple(each.shape) for each in parameters.values()]


def _remedies(plan: Plan, room: int) -> Iterator[str]:
    config, backend, settings = plan
    if backend.gpu:
        return
    if not backend.runtime:
        yield "leave --dtype out" if kernels.BUILT else "install again with a C++17 compiler"
    elif weight_type(backend, config, replace(settings, quantize=None)) == backend.dtype:
        sizes = {
            each: _share(plan._replace(settings=replace(settings, quantize=each)))
            for each in ("int8", "int4")
        }
        if fitting := next((each for each, size in sizes.items() if size <= room), None):
            yield f"use --quantize {fitting} ({gigabytes(sizes[fitting])})"
        else:
            yield f"find room for --quantize int4 ({gigabytes(sizes['int4'])})"
    if backend.runtime and is_gguf(config.folder):
        share, sizes = settings.local_shards / settings.num_shard, settings.gguf_sizes
        tags = sorted((tag for tag, size in sizes.items() if size * share <= room), key=sizes.__getitem__)
        listed = (f"{tag} ({gigabytes(sizes[tag])})" for tag in tags[::-1][:3])
        yield f"use the tag {' or '.join(listed)}" if tags else "use a GGUF file of fewer bits"
