"""What the fused decoder needs to know about a model, as transformers itself reads its config.

transformers' model classes would say the same, but importing one takes over 100 MB.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from text_generation_proto.launch import StartupError
from text_generation_server.models.config import ModelConfig

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer, the tokens that a query sees; 0 for all
    max_positions: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    tied_embeddings: bool
    shapes: dict[str, tuple[int, ...]]  # of every parameter

    @property
    def layers(self) -> int:
        return len(self.windows)


def why_not_fused(source: ModelConfig) -> str | None:
    """What keeps the fused decoder from computing this model exactly, if anything does."""
    config = source.decoder
    if config.model_type not in MODEL_TYPES:
        return f"it runs the model types {', '.join(MODEL_TYPES)}, and this is {config.model_type}"
    if source.remote_code:
        return "the model brings its own code"
    if (kind := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        return f"it has no RoPE of the type {kind!r}"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "the model has a partial_rotary_factor"
    if config.hidden_act not in ("silu", "swish"):
        return f"it has no activation {config.hidden_act!r}"
    return None


def read_architecture(source: ModelConfig) -> Architecture:
    if obstacle := why_not_fused(source):
        raise StartupError(f"the fused decoder can't run this model: {obstacle}")
    config = source.decoder
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, scale = _rope(config, head_dim, source.longest)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        max_positions=source.max_positions,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=scale,
        tied_embeddings=config.tie_word_embeddings,
        shapes=_shapes(config, head_dim),
    )


def _rope(config: Any, head_dim: int, longest: int) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=longest)


def _windows(config: Any) -> tuple[int, ...]:
    # Qwen decides layer by layer; Mistral keeps one window in its config; Llama ignores that key.
    window = 0 if config.model_type == "llama" else config.sliding_window or 0
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)
    return (window,) * int(config.num_hidden_layers)


def _shapes(config: Any, head_dim: int) -> dict[str, tuple[int, ...]]:
    family, hidden, inner = config.model_type, config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    qkv_bias, mlp_bias = attention_bias or family == "qwen2", family == "llama" and config.mlp_bias
    linears = {
        "self_attn.q_proj": (queries, hidden, qkv_bias),
        "self_attn.k_proj": (keys, hidden, qkv_bias),
        "self_attn.v_proj": (keys, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, queries, attention_bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    layer: dict[str, tuple[int, ...]] = {}
    for name, (outputs, inputs, has_bias) in linears.items():
        layer[f"{name}.weight"] = outputs, inputs
        if has_bias:
            layer[f"{name}.bias"] = (outputs,)
    layer |= dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (hidden,))
    if family == "qwen3":
        layer |= dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (head_dim,))
    layers = range(config.num_hidden_layers)
    return {
        "model.embed_tokens.weight": (config.vocab_size, hidden),
        **{f"model.layers.{index}.{name}": shape for index in layers for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
        "lm_head.weight": (config.vocab_size, hidden),
    }
