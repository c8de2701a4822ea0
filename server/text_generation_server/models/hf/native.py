"""A stock model's linear layers and attention on the C++ kernels. The rest of it then computes in float32."""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from text_generation_server.kernels import Runtime, head_words
from text_generation_server.kernels.memory import Arena
from text_generation_server.models.hf.attention import Attend
from text_generation_server.models.hf.attention_metadata import AttentionMetadata
from text_generation_server.models.hf.paged import Heads
from text_generation_server.models.kv_cache import HostCache
from text_generation_server.models.weights.onednn import Packer, Product, is_stand_in, stand_in
from text_generation_server.models.weights.packed import (
    Packed,
    activation_type,
    format_for,
    pack,
    pad_outputs,
    padded,
)


def native_packer(runtime: Runtime, quantize: str | None, vocabulary_share: int) -> Packer:
    """A layer with at least `vocabulary_share` outputs counts as the head."""
    arena = Arena()

    def pack_one(weight: torch.Tensor, bias: torch.Tensor | None) -> Product:
        outputs, inputs = weight.shape
        format = format_for(quantize, inputs, is_vocabulary=outputs >= vocabulary_share)
        packed = pack(runtime, arena, weight.bfloat16().contiguous().view(torch.uint16).numpy(), format)
        return native_product(runtime, packed, outputs, bias)

    return pack_one


def native_product(runtime: Runtime, packed: Packed, outputs: int, bias: torch.Tensor | None) -> Product:
    offsets = None if bias is None else pad_outputs(bias.float().numpy())
    width, wants_floats = padded(outputs), activation_type(runtime) is np.float32

    def product(given: torch.Tensor) -> torch.Tensor:
        rows = nn.functional.pad(given, (0, 1)) if given.shape[-1] < packed.inputs else given.contiguous()
        rows = rows.float() if wants_floats else rows.bfloat16().view(torch.uint16)
        result = np.empty((*given.shape[:-1], width), np.float32)
        runtime.linear(rows.numpy().reshape(-1, packed.inputs), packed, offsets, result.reshape(-1, width))
        products = torch.from_numpy(result if width == outputs else result[..., :outputs].copy())
        return products if given.dtype == torch.float32 else products.to(given.dtype)

    return product


def widen(model: nn.Module) -> None:
    """Turns what is not packed into float32, bar the tables of embeddings, which are only looked up."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) and not is_stand_in(module.weight):
            module.register_forward_hook(lambda _module, _inputs, output: output.float())
            continue
        for name, value in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
            if value.is_floating_point():
                wide = stand_in(value.shape, torch.float32) if is_stand_in(value) else value.float()
                setattr(module, name, nn.Parameter(wide, False) if isinstance(value, nn.Parameter) else wide)


def can_attend(heads: Heads) -> bool:
    return heads.key_size == heads.value_size and heads.key_size % 2 == 0 and not heads.indexer


def layer_bytes(heads: Heads, int8_cache: bool) -> int:
    return heads.keys * head_words(heads.key_size, int8_cache) * 4


def native_layers(runtime: Runtime, layers: Sequence[Heads], cache: HostCache, rows: int) -> list[Attend]:
    arena = Arena()

    @functools.cache
    def buffers(queries: int, keys: int, size: int) -> tuple[NDArray[Any], ...]:
        qkv = arena.zeros((rows, (queries + 2 * keys) * size), np.float32)
        return qkv, arena.zeros((rows, padded(queries * size)), activation_type(runtime))

    def layer(index: int, heads: Heads) -> Attend:
        size = heads.key_size
        qkv, output = buffers(heads.queries, heads.keys, size)
        program = runtime.program()
        program.attention(
            qkv,
            qkv[:, :0],  # no angles: the model has turned its queries and keys already
            cache.layer(index),
            output,
            group_sizes=[heads.queries // heads.keys] * heads.keys,
            head_dim=size,
            window=heads.window,
            chunk=heads.chunk,
            scale=heads.scale,
            softcap=heads.softcap,
            sinks=None if heads.sinks is None else heads.sinks.detach().float().numpy(),
            int8_cache=cache.layout.int8,
        )
        inputs = torch.from_numpy(qkv).view(rows, -1, size)
        results = torch.from_numpy(output)[:, : heads.queries * size].view(rows, heads.queries, size)
        if results.dtype == torch.uint16:
            results = results.view(torch.bfloat16)

        def attend(
            query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, step: AttentionMetadata
        ) -> torch.Tensor:
            torch.cat([query, key, value], 1, out=inputs[: len(query)])
            program.run(step.spans, [])
            return results[: len(query)].to(torch.float32, copy=True)

        return attend

    return [layer(index, heads) for index, heads in enumerate(layers)]
