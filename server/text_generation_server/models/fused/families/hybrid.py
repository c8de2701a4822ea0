"""The families in which most layers have a state of fixed size in place of attention."""

from collections.abc import Callable

from text_generation_server.kernels.memory import round_up
from text_generation_server.models.fused.architecture import Block, Sublayer
from text_generation_server.models.fused.blocks.convolution import Convolution, GatedConvolution
from text_generation_server.models.fused.blocks.linear_attention import DeltaNet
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


def _lfm2(feed_forward: Callable[[Layer], Block]) -> Family:
    return Family(
        lambda layer: [
            Sublayer(layer.norm("operator_norm"), _lfm2_mixer(layer)),
            Sublayer(layer.norm("ffn_norm"), feed_forward(layer)),
        ],
        norm=lambda config, name, width: Norm(name, width, config.norm_eps),
        final_norm="model.embedding_norm",
    )


FAMILIES = {
    "lfm2": _lfm2(_lfm2_mlp),
    "qwen3_5_text": _qwen(Layer.mlp),
}
