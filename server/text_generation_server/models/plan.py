"""What is decided before any weight is read: a model's config, its backend, and whether the flags suit it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from text_generation_proto.launch import ShardSettings, token_limits
from text_generation_server.models.backends import Backend, choose_backend
from text_generation_server.models.config import ModelConfig, read_config
from text_generation_server.models.gguf.file import is_gguf, open_gguf
from text_generation_server.models.quantization import quantized_already, rounding_for

if TYPE_CHECKING:
    from text_generation_server.kernels import Runtime


class Plan(NamedTuple):
    config: ModelConfig
    backend: Backend
    settings: ShardSettings  # whose `quantize` is what is left to do


def plan_model(settings: ShardSettings, runtime: "Runtime | None") -> Plan:
    folder = Path(settings.model_folder)
    config = read_config(
        folder,
        trust_remote_code=settings.trust_remote_code,
        rope_scaling=settings.rope_scaling,
        rope_factor=settings.rope_factor or 1.0,
        max_total_tokens=settings.max_total_tokens,
    )
    token_limits(settings, config.max_positions, settings.max_batch_total_tokens or config.max_positions)
    settings = replace(settings, quantize=rounding_for(settings.quantize, config.scheme, is_gguf(folder)))
    if settings.quantize and is_gguf(folder) and (types := open_gguf(folder).quantized_types()):
        raise quantized_already(types[0])
    return Plan(config, choose_backend(config, settings, runtime), settings)
