"""The families in which most layers have a state of fixed size in place of attention."""

import math
from collections.abc import Callable
from dataclasses import replace

from text_generation_server.kernels.memory import round_up
from text_generation_server.models.fused.architecture import Block, Sublayer
from text_generation_server.models.fused.blocks.attention import Rope
from text_generation_server.models.fused.blocks.convolution import Convolution, GatedConvolution
from text_generation_server.models.fused.blocks.linear_attention import DeltaNet, Mamba2
from text_generation_server.models.fused.families.dense import granite_ends
from text_generation_server.models.fused.families.experts import (
    granite_feed_forward,
    lfm2_experts,
    qwen_experts,
    qwen_feed_forward,
)
from text_generation_server.models.fused.families.layer import (
    Family,
    Layer,
    Unsupported,
    rms_norm,
    zero_centered_norm,
)
from text_generation_server.models.fused.loader import Norm


def _qwen_mixer(layer: Layer, interleaved: bool = False) -> Block:
    config, name = layer.config, f"{layer.name}.linear_attn"
    if layer.kind != "linear_attention":
        return layer.attention(bias=config.attention_bias, norms=layer.head_norms(), gated=True)
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    if values % keys:
        raise Unsupported(f"its {keys} key heads can't share its {values} value heads evenly")
    convolution = _convolution(
        layer, name, 2 * keys * key_dim + values * value_dim, config.linear_conv_kernel_dim
    )
    norm = rms_norm(config, f"{name}.norm", value_dim)
    return DeltaNet(
        name, config.hidden_size, keys, values, key_dim, value_dim, convolution, norm, interleaved
    )


def _convolution(layer: Layer, block: str, channels: int, taps: int, bias: bool = False) -> Convolution:
    if layer.activation() != "silu":
        raise Unsupported(f"its convolution has no activation {layer.config.hidden_act!r}")
    return Convolution(f"{block}.conv1d", channels, taps, bias)


def _qwen(feed_forward: Callable[[Layer], Block], interleaved: bool = False) -> Family:
    return Family(
        lambda layer: layer.pre_norm(_qwen_mixer(layer, interleaved), feed_forward(layer)),
        norm=zero_centered_norm,
        partial_rope=True,
    )


def _lfm2_mixer(layer: Layer) -> Block:
    config = layer.config
    if layer.kind == "conv":
        return GatedConvolution(
            f"{layer.name}.conv", config.hidden_size, config.conv_L_cache, config.conv_bias
        )
    return layer.attention(out="out_proj", norms=layer.head_norms("q_layernorm", "k_layernorm"))


def _lfm2_mlp(layer: Layer) -> Block:
    config, size = layer.config, layer.config.intermediate_size
    if getattr(config, "block_auto_adjust_ff_dim", False):
        size = int(2 * size / 3)
        if config.block_ffn_dim_multiplier is not None:
            size = round_up(int(config.block_ffn_dim_multiplier * size), config.block_multiple_of)
    return layer.mlp("feed_forward", ("w1", "w3", "w2"), size, "silu")


def _lfm2_mlp_or_experts(layer: Layer) -> Block:
    if layer.index < layer.config.num_dense_layers:
        return layer.mlp("feed_forward", ("w1", "w3", "w2"), activation="silu")
    return lfm2_experts(layer)


def _lfm2(feed_forward: Callable[[Layer], Block]) -> Family:
    return Family(
        lambda layer: [
            Sublayer(layer.norm("operator_norm"), _lfm2_mixer(layer)),
            Sublayer(layer.norm("ffn_norm"), feed_forward(layer)),
        ],
        norm=lambda config, name, width: Norm(name, width, config.norm_eps),
        final_norm="model.embedding_norm",
    )


def _granite_mixer(layer: Layer) -> Block:
    config, name = layer.config, f"{layer.name}.mamba"
    if layer.kind != "linear_attention":
        attention = layer.attention(bias=config.attention_bias, scale=config.attention_multiplier)
        return attention if config.position_embedding_type == "rope" else replace(attention, rope=Rope())
    if config.mamba_n_groups != 1:
        raise Unsupported("the model has several mamba_n_groups")
    if config.time_step_limit not in (None, (0, math.inf)):
        raise Unsupported("the model has a time_step_limit")
    heads, key_dim, value_dim = config.mamba_n_heads, config.mamba_d_state, config.mamba_d_head
    convolution = _convolution(
        layer, name, heads * value_dim + 2 * key_dim, config.mamba_d_conv, config.mamba_conv_bias
    )
    norm = layer.norm("mamba.norm", heads * value_dim)
    return Mamba2(
        name, config.hidden_size, 1, heads, key_dim, value_dim, convolution, norm, config.mamba_proj_bias
    )


def _granite(layer: Layer) -> list[Sublayer]:
    config = layer.config
    feed_forward = granite_feed_forward(layer, config.shared_intermediate_size)
    return layer.pre_norm(_granite_mixer(layer), feed_forward, config.residual_multiplier)


FAMILIES = {
    "granitemoehybrid": Family(_granite, ends=granite_ends),
    "lfm2": _lfm2(_lfm2_mlp),
    "lfm2_moe": _lfm2(_lfm2_mlp_or_experts),
    "qwen3_5_moe_text": _qwen(qwen_experts),
    "qwen3_5_text": _qwen(Layer.mlp),
    "qwen3_next": _qwen(qwen_feed_forward, interleaved=True),
}
