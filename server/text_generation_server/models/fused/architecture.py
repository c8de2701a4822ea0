"""What the fused decoder needs to know about a model, as transformers itself reads its config."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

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
    # The stock model without its weights gives the parameters' shapes and the scaled RoPE.
    with init_empty_weights():
        skeleton = AutoModelForCausalLM.from_config(config)
    rotary = skeleton.model.rotary_emb
    rotary(torch.empty(0), torch.tensor([[source.longest - 1]]))  # some kinds settle their frequencies here
    shapes = {name: tuple(value.shape) for name, value in skeleton.named_parameters(remove_duplicate=False)}
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=skeleton.model.layers[0].self_attn.head_dim,
        windows=tuple(_window(config, layer.self_attn) for layer in skeleton.model.layers),
        max_positions=source.max_positions,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=tuple(rotary.inv_freq.tolist()),
        rope_scale=rotary.attention_scaling,
        tied_embeddings=config.tie_word_embeddings,
        shapes=shapes,
    )


def _window(config: Any, attention: Any) -> int:
    # Qwen decides layer by layer; Mistral keeps one window in its config; Llama ignores that key.
    owner = config if config.model_type == "mistral" else attention
    return getattr(owner, "sliding_window", None) or 0
