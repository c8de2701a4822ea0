"""Gemma 2, 3 and 4, which have a norm on both sides of each block."""

from dataclasses import replace
from typing import Any

from text_generation_server.models.fused.architecture import Block, Sublayer
from text_generation_server.models.fused.blocks.attention import Attention
from text_generation_server.models.fused.blocks.experts import MlpAndExperts
from text_generation_server.models.fused.blocks.layer_inputs import LayerEmbeddings, LayerInput
from text_generation_server.models.fused.blocks.mlp import Mlp
from text_generation_server.models.fused.families.experts import experts, router
from text_generation_server.models.fused.families.layer import (
    Family,
    Layer,
    Unsupported,
    rms_norm,
    zero_centered_norm,
)


def _ends(config: Any) -> dict[str, float]:
    return {"embedding_scale": config.hidden_size**0.5, "logit_softcap": config.final_logit_softcapping or 0}


def _attention(layer: Layer, **differences: Any) -> Attention:
    if layer.config.use_bidirectional_attention not in (None, False, "vision"):
        raise Unsupported("its attention is not causal")
    return layer.attention(bias=layer.config.attention_bias, window=layer.window, **differences)


def _sandwich(layer: Layer, attention: Block, feed_forward: Block) -> list[Sublayer]:
    return [
        Sublayer(layer.norm("input_layernorm"), attention, layer.norm("post_attention_layernorm")),
        Sublayer(
            layer.norm("pre_feedforward_layernorm"), feed_forward, layer.norm("post_feedforward_layernorm")
        ),
    ]


def _gemma2(layer: Layer) -> list[Sublayer]:
    config = layer.config
    scale, softcap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping or 0
    attention = _attention(layer, scale=scale, softcap=softcap)
    return _sandwich(layer, attention, layer.mlp(activation=config.hidden_activation))


def _gemma3(layer: Layer) -> list[Sublayer]:
    config = layer.config
    attention = _attention(layer, scale=config.query_pre_attn_scalar**-0.5, norms=layer.head_norms())
    return _sandwich(layer, attention, layer.mlp(activation=config.hidden_activation))


def _gemma4(layer: Layer) -> list[Sublayer]:
    config = layer.config
    attention = _attention(layer, scale=1.0, norms=layer.head_norms(), value_norm=True)
    if config.attention_k_eq_v and layer.kind != "sliding_attention":
        attention = replace(attention, projections=("q_proj", "k_proj", "k_proj"))
    size, first_shared = config.intermediate_size, config.num_hidden_layers - config.num_kv_shared_layers
    if layer.index >= first_shared:
        if not (alike := [i for i in range(first_shared) if config.layer_types[i] == layer.kind]):
            raise Unsupported(f"no {layer.kind} layer has keys of its own")
        attention = replace(attention, keys_from=f"model.layers.{alike[-1]}.self_attn")
        size *= 2 if config.use_double_wide_mlp else 1
    mlp = layer.mlp(size=size, activation=config.hidden_activation)
    feed_forward = _with_experts(layer, mlp) if getattr(config, "enable_moe_block", False) else mlp
    *sublayers, last = _with_layer_input(layer, _sandwich(layer, attention, feed_forward))
    return [*sublayers, replace(last, scalar=f"{layer.name}.layer_scalar")]


def _with_experts(layer: Layer, mlp: Mlp) -> Block:
    config, scales = layer.config, f"{layer.name}.router.per_expert_scale"
    gate = router(layer, "router.proj", config.num_experts, config.top_k_experts, scales=scales)
    return MlpAndExperts(
        mlp,
        experts(layer, gate, config.moe_intermediate_size, "experts", config.hidden_activation),
        (layer.norm("post_feedforward_layernorm_1"), layer.norm("post_feedforward_layernorm_2")),
        layer.norm("pre_feedforward_layernorm_2"),
        f"{layer.name}.router.scale",
    )


def _with_layer_input(layer: Layer, sublayers: list[Sublayer]) -> list[Sublayer]:
    config = layer.config
    if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
        return sublayers
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise Unsupported("some tokens have no per-layer embedding")
    norm = rms_norm(config, "model.per_layer_projection_norm", size)
    embeddings = LayerEmbeddings(
        config.vocab_size_per_layer_input, config.hidden_size, config.num_hidden_layers, norm
    )
    own = LayerInput(layer.name, embeddings, layer.index, layer.activation(config.hidden_activation))
    first = [] if layer.index else [Sublayer(None, embeddings)]
    return [*first, *sublayers, Sublayer(None, own, layer.norm("post_per_layer_input_norm"))]


FAMILIES = {
    "gemma2": Family(_gemma2, zero_centered_norm, ends=_ends),
    "gemma3_text": Family(_gemma3, zero_centered_norm, ends=_ends),
    "gemma4_text": Family(_gemma4, ends=_ends),
    "gemma4_unified_text": Family(_gemma4, ends=_ends),
}
