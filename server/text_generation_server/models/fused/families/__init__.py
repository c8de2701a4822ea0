"""Describes a model from its config, as transformers' own classes read it.

Those would say the same, but importing one takes over 100 MB.
"""

from text_generation_proto.launch import StartupError
from text_generation_server.models.config import ModelConfig
from text_generation_server.models.fused.architecture import Architecture
from text_generation_server.models.fused.families import dense, experts, gemma, hybrid
from text_generation_server.models.fused.families.layer import Family, Unsupported

FAMILIES: dict[str, Family] = dense.FAMILIES | experts.FAMILIES | gemma.FAMILIES | hybrid.FAMILIES


def why_not_fused(source: ModelConfig) -> str | None:
    """What keeps the fused decoder from computing this model exactly, if anything does."""
    try:
        _describe(source)
    except Unsupported as obstacle:
        return str(obstacle)
    return None


def read_architecture(source: ModelConfig) -> Architecture:
    try:
        return _describe(source)
    except Unsupported as obstacle:
        raise StartupError(f"the fused decoder can't run this model: {obstacle}") from None


def _describe(source: ModelConfig) -> Architecture:
    if (kind := source.decoder.model_type) not in FAMILIES:
        raise Unsupported(f"it runs the model types {', '.join(sorted(FAMILIES))}, and this is {kind}")
    if source.remote_code:
        raise Unsupported("the model brings its own code")
    return FAMILIES[kind].describe(source)
