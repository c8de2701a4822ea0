"""Mixtures of experts. weights/experts.py gives their tensors the names that are used here."""

from dataclasses import replace
from typing import Any

from text_generation_server.models.fused.architecture import Block, Sublayer
from text_generation_server.models.fused.blocks.experts import Experts, Router
from text_generation_server.models.fused.families.dense import granite_ends
from text_generation_server.models.fused.families.layer import Family, Layer, Unsupported


def router(layer: Layer, name: str, experts: int, chosen: int | None = None, **differences: Any) -> Router:
    chosen = layer.config.num_experts_per_tok if chosen is None else chosen
    if not 0 < chosen <= experts:
        raise Unsupported(f"each token is to use {chosen} of its {experts} experts")
    return Router(f"{layer.name}.{name}", experts, chosen, **differences)


def experts(
    layer: Layer,
    router: Router,
    size: int | None = None,
    name: str = "mlp.experts",
    activation: str | None = None,
    **differences: Any,
) -> Experts:
    sizes = layer.config.hidden_size, size or layer.config.intermediate_size
    return Experts(f"{layer.name}.{name}", router, *sizes, layer.activation(activation), **differences)


def qwen_experts(layer: Layer, normalized: bool = True, shared: bool = True) -> Experts:
    config = layer.config
    gate = router(layer, "mlp.gate", config.num_experts, normalized=normalized)
    mixture = experts(layer, gate, config.moe_intermediate_size)
    if not shared:
        return mixture
    mlp = layer.mlp("mlp.shared_expert", size=config.shared_expert_intermediate_size)
    return replace(mixture, shared=mlp, shared_gate=f"{layer.name}.mlp.shared_expert_gate")


def qwen_feed_forward(layer: Layer, shared: bool = True) -> Block:
    """Up to Qwen3-Next, some layers may go without experts."""
    config = layer.config
    passed_over = layer.index in config.mlp_only_layers or (layer.index + 1) % config.decoder_sparse_step
    if passed_over or not config.num_experts:
        return layer.mlp()
    return qwen_experts(layer, config.norm_topk_prob, shared)


def granite_feed_forward(layer: Layer, shared_size: int) -> Block:
    parts, count = ("input_linear", "input_linear", "output_linear"), layer.config.num_local_experts
    shared = layer.mlp("shared_mlp", parts, shared_size) if shared_size else None
    if shared and not count:
        return shared
    return experts(layer, router(layer, "mlp.router", count), shared=shared)


def lfm2_experts(layer: Layer) -> Experts:
    config = layer.config
    gate = router(
        layer,
        "feed_forward.gate",
        config.num_experts,
        normalized=config.norm_topk_prob,
        sigmoid=True,
        choice_bias=f"{layer.name}.feed_forward.expert_bias" if config.use_expert_bias else None,
        scale=config.routed_scaling_factor,
    )
    return experts(layer, gate, config.moe_intermediate_size, "feed_forward.experts", "silu")


def _mixtral(layer: Layer) -> list[Sublayer]:
    mixture = experts(layer, router(layer, "mlp.gate", layer.config.num_local_experts))
    return layer.pre_norm(layer.attention(window=layer.config.sliding_window), mixture)


def _qwen2(layer: Layer) -> list[Sublayer]:
    attention = layer.attention(bias=layer.config.qkv_bias, out_bias=False, window=layer.window)
    return layer.pre_norm(attention, qwen_feed_forward(layer))


def _qwen3(layer: Layer) -> list[Sublayer]:
    bias, window = layer.config.attention_bias, layer.config.sliding_window
    attention = layer.attention(bias=bias, window=window, norms=layer.head_norms())
    return layer.pre_norm(attention, qwen_feed_forward(layer, shared=False))


def _olmoe(layer: Layer) -> list[Sublayer]:
    config = layer.config
    attention = layer.attention(
        bias=config.attention_bias, clip=config.clip_qkv or 0, **layer.norms_over_heads()
    )
    gate = router(layer, "mlp.gate", config.num_experts, normalized=config.norm_topk_prob)
    return layer.pre_norm(attention, experts(layer, gate))


def _granite(layer: Layer, shared_size: int = 0) -> list[Sublayer]:
    config = layer.config
    attention = layer.attention(bias=config.attention_bias, scale=config.attention_multiplier)
    return layer.pre_norm(attention, granite_feed_forward(layer, shared_size), config.residual_multiplier)


def _gpt_oss(layer: Layer) -> list[Sublayer]:
    config = layer.config
    attention = layer.attention(bias=config.attention_bias, window=layer.window, sinks=True)
    gate = router(layer, "mlp.router", config.num_local_experts, bias=True)
    clamp = config.swiglu_alpha, config.swiglu_limit
    return layer.pre_norm(attention, experts(layer, gate, activation="silu", bias=True, clamp=clamp))


FAMILIES = {
    "gpt_oss": Family(_gpt_oss),
    "granitemoe": Family(_granite, ends=granite_ends),
    "granitemoeshared": Family(
        lambda layer: _granite(layer, layer.config.shared_intermediate_size), ends=granite_ends
    ),
    "mixtral": Family(_mixtral),
    "olmoe": Family(_olmoe),
    "qwen2_moe": Family(_qwen2),
    "qwen3_moe": Family(_qwen3),
}
