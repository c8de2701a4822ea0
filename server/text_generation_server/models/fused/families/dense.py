"""Llama, and the families that differ from it in a few settings."""

from typing import Any

from text_generation_server.models.fused.architecture import Sublayer
from text_generation_server.models.fused.blocks.attention import Rope
from text_generation_server.models.fused.families.layer import Family, Layer, Unsupported
from text_generation_server.models.fused.loader import Norm


def _llama(layer: Layer) -> list[Sublayer]:
    config = layer.config
    return layer.pre_norm(layer.attention(bias=config.attention_bias), layer.mlp(bias=config.mlp_bias))


def _mistral(layer: Layer) -> list[Sublayer]:
    return layer.pre_norm(layer.attention(window=layer.config.sliding_window), layer.mlp())


def _ministral(layer: Layer) -> list[Sublayer]:
    return layer.pre_norm(layer.attention(window=layer.window), layer.mlp())


def _ministral3(layer: Layer) -> list[Sublayer]:
    rope = layer.config.rope_parameters
    growth = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if None in growth:
        raise Unsupported("its RoPE lacks llama_4_scaling_beta or original_max_position_embeddings")
    return layer.pre_norm(layer.attention(window=layer.config.sliding_window, growth=growth), layer.mlp())


def _qwen2(layer: Layer) -> list[Sublayer]:
    return layer.pre_norm(layer.attention(bias=True, out_bias=False, window=layer.window), layer.mlp())


def _qwen3(layer: Layer) -> list[Sublayer]:
    bias = layer.config.attention_bias
    return layer.pre_norm(
        layer.attention(bias=bias, window=layer.window, norms=layer.head_norms()), layer.mlp()
    )


def _smollm3(layer: Layer) -> list[Sublayer]:
    config = layer.config
    unturned = {} if config.no_rope_layers[layer.index] else {"rope": Rope()}
    attention = layer.attention(bias=config.attention_bias, window=layer.window, **unturned)
    return layer.pre_norm(attention, layer.mlp(bias=config.mlp_bias))


def _phi3(layer: Layer) -> list[Sublayer]:
    attention = layer.attention(projections=("qkv_proj",) * 3, window=layer.config.sliding_window)
    return layer.pre_norm(attention, layer.mlp(parts=("gate_up_proj", "gate_up_proj", "down_proj")))


def _granite(layer: Layer) -> list[Sublayer]:
    config = layer.config
    attention = layer.attention(bias=config.attention_bias, scale=config.attention_multiplier)
    return layer.pre_norm(attention, layer.mlp(bias=config.mlp_bias), config.residual_multiplier)


def granite_ends(config: Any) -> dict[str, float]:
    return {"embedding_scale": config.embedding_multiplier, "logit_scale": 1 / config.logits_scaling}


def _olmo(layer: Layer) -> list[Sublayer]:
    config = layer.config
    return layer.pre_norm(layer.attention(bias=config.attention_bias, clip=config.clip_qkv or 0), layer.mlp())


def _olmo2(layer: Layer, window: int = 0) -> list[Sublayer]:
    attention = layer.attention(bias=layer.config.attention_bias, window=window, **layer.norms_over_heads())
    return [
        Sublayer(None, attention, layer.norm("post_attention_layernorm")),
        Sublayer(None, layer.mlp(), layer.norm("post_feedforward_layernorm")),
    ]


FAMILIES = {
    "granite": Family(_granite, ends=granite_ends),
    "llama": Family(_llama),
    "ministral": Family(_ministral),
    "ministral3": Family(_ministral3),
    "mistral": Family(_mistral),
    "olmo": Family(_olmo, norm=lambda _config, _name, width: Norm(None, width, 1e-5, centered=True)),
    "olmo2": Family(_olmo2),
    "olmo3": Family(lambda layer: _olmo2(layer, layer.window)),
    "phi3": Family(_phi3, partial_rope=True),
    "qwen2": Family(_qwen2),
    "qwen3": Family(_qwen3),
    "smollm3": Family(_smollm3),
}
