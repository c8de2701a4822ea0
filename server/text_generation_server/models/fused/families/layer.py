"""What the families' descriptions are built from: the usual reading of a config, for one layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from text_generation_server.models.config import ModelConfig
from text_generation_server.models.fused.architecture import Architecture, Block, Sublayer
from text_generation_server.models.fused.blocks.attention import Attention, Rope
from text_generation_server.models.fused.blocks.mlp import Mlp
from text_generation_server.models.fused.loader import Norm

_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "proportional", "yarn")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


class Unsupported(Exception):
    """The kernels can't compute this model exactly. The text says why."""


def rms_norm(config: Any, name: str, width: int) -> Norm:
    return Norm(name, width, config.rms_norm_eps)


def zero_centered_norm(config: Any, name: str, width: int) -> Norm:
    return Norm(name, width, config.rms_norm_eps, offset=1.0)


@dataclass(frozen=True)
class Family:
    layer: Callable[["Layer"], Sequence[Sublayer]]
    norm: Callable[[Any, str, int], Norm] = rms_norm  # from the config, a name and a width
    final_norm: str = "model.norm"
    ends: Callable[[Any], dict[str, float]] = lambda _: {}  # how an `Architecture`'s two ends are scaled
    partial_rope: bool = False  # whether it heeds a partial_rotary_factor

    def describe(self, source: ModelConfig) -> Architecture:
        config = source.decoder
        layers = [Layer(self, config, index, source.longest) for index in range(config.num_hidden_layers)]
        return Architecture(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            max_positions=source.max_positions,
            tied_embeddings=config.tie_word_embeddings,
            sublayers=tuple(sublayer for layer in layers for sublayer in self.layer(layer)),
            final_norm=self.norm(config, self.final_norm, config.hidden_size),
            **self.ends(config),
        )


class Layer:
    """The methods take names within the layer, and as keywords whatever differs from Llama's blocks."""

    def __init__(self, family: Family, config: Any, index: int, longest: int) -> None:
        self.index, self.name = index, f"model.layers.{index}"
        self.config = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        self._family, self._longest = family, longest

    @property
    def kind(self) -> str:
        return str(self.config.layer_types[self.index])

    @property
    def window(self) -> int:
        """For families that decide layer by layer."""
        return int(self.config.sliding_window or 0) if self.kind == "sliding_attention" else 0

    @property
    def head_dim(self) -> int:
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def norm(self, name: str, width: int | None = None) -> Norm:
        return self._family.norm(self.config, f"{self.name}.{name}", width or self.config.hidden_size)

    def head_norms(self, query: str = "q_norm", key: str = "k_norm") -> tuple[Norm, Norm]:
        return self.norm(f"self_attn.{query}", self.head_dim), self.norm(f"self_attn.{key}", self.head_dim)

    def norms_over_heads(self) -> dict[str, Any]:
        """Keywords for `attention`."""
        queries = self.norm("self_attn.q_norm", self.config.num_attention_heads * self.head_dim)
        keys = self.norm("self_attn.k_norm", self.config.num_key_value_heads * self.head_dim)
        return {"norms": (queries, keys), "norms_span_heads": True}

    def attention(self, *, bias: bool = False, window: int | None = 0, **differences: Any) -> Attention:
        config = self.config
        if self.head_dim % 2:
            raise Unsupported(f"its heads have the odd size {self.head_dim}")
        usual = Attention(
            f"{self.name}.self_attn",
            config.hidden_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            self.head_dim,
            scale=self.head_dim**-0.5,
            rope=self._rope(),
            window=window if window and window < self._longest else 0,
            bias=bias,
            out_bias=bias,
        )
        return replace(usual, **differences)

    def mlp(
        self,
        name: str = "mlp",
        parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        size: int | None = None,
        activation: str | None = None,
        bias: bool = False,
    ) -> Mlp:
        gate, up, down = (f"{self.name}.{name}.{part}" for part in parts)
        size = size or self.config.intermediate_size
        return Mlp(gate, up, down, self.config.hidden_size, size, self.activation(activation), bias)

    def activation(self, name: str | None = None) -> str:
        """As the kernels call it."""
        if (name := name or self.config.hidden_act) not in _ACTIVATIONS:
            raise Unsupported(f"it has no activation {name!r}")
        return _ACTIVATIONS[name]

    def pre_norm(self, mixer: Block, feed_forward: Block, scale: float = 1.0) -> list[Sublayer]:
        return [
            Sublayer(self.norm("input_layernorm"), mixer, scale=scale),
            Sublayer(self.norm("post_attention_layernorm"), feed_forward, scale=scale),
        ]

    def _rope(self) -> Rope:
        rope, by_kind = self.config.rope_parameters, {}
        if "rope_type" not in rope:
            rope, by_kind = rope[self.kind], {"layer_type": self.kind}
        if (kind := rope["rope_type"]) not in _ROPE_TYPES:
            raise Unsupported(f"it has no RoPE of the type {kind!r}")
        share = rope.get("partial_rotary_factor", 1)
        if share != 1 and not (self._family.partial_rope or kind == "proportional"):
            raise Unsupported("the model has a partial_rotary_factor")
        if kind == "default":
            turned = int(self.head_dim * share)
            exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
            return Rope(tuple((1.0 / rope["rope_theta"] ** exponents).tolist()))
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](self.config, seq_len=self._longest, **by_kind)
        return Rope(tuple(frequencies.tolist()), scale)
