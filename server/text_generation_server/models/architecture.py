"""What the fused decoder needs to know about a model, as transformers itself reads its config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from text_generation_proto.launch import StartupError

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# "dynamic" is plain RoPE up to max_position_embeddings, and no sequence may be longer than that.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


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


def read_architecture(folder: Path, rope_factor: float | None = None) -> Architecture:
    """Refuses, with the reason, any model that the fused decoder would not compute exactly."""
    config = _read_config(folder)
    if rope_factor is not None:
        _scale_rope(config, rope_factor)
    # The stock model without its weights gives the parameters' shapes and the scaled RoPE.
    with init_empty_weights():
        skeleton = AutoModelForCausalLM.from_config(config)
    rotary = skeleton.model.rotary_emb
    shapes = {name: tuple(value.shape) for name, value in skeleton.named_parameters(remove_duplicate=False)}
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=skeleton.model.layers[0].self_attn.head_dim,
        windows=tuple(_window(config, layer.self_attn) for layer in skeleton.model.layers),
        max_positions=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=tuple(rotary.inv_freq.tolist()),
        rope_scale=rotary.attention_scaling,
        tied_embeddings=config.tie_word_embeddings,
        shapes=shapes,
    )


def _read_config(folder: Path) -> Any:
    try:
        raw, _ = PreTrainedConfig.get_config_dict(folder)
        if raw.get("model_type") not in MODEL_TYPES:
            raise StartupError(
                f"the model type {raw.get('model_type')!r} is not supported; "
                f"choose a model of type {', '.join(MODEL_TYPES)}"
            )
        if "quantization_config" in raw:
            raise StartupError("quantized checkpoints are not supported; choose the unquantized model")
        if "AutoModelForCausalLM" in raw.get("auto_map", {}):
            raise StartupError("models that bring their own modelling code (auto_map) are not supported")
        config = AutoConfig.from_pretrained(folder)
    except (OSError, ValueError, KeyError, StrictDataclassError) as error:
        raise StartupError(f"cannot read the model's config.json: {error}") from error

    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        raise StartupError(
            f"RoPE of type {rope['rope_type']!r} is not supported, only {', '.join(_ROPE_TYPES)}"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("models with a partial_rotary_factor are not supported")
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"the activation {config.hidden_act!r} is not supported, only 'silu'")
    return config


def _scale_rope(config: Any, factor: float) -> None:
    rope = config.rope_parameters
    if rope["rope_type"] in ("llama3", "yarn"):
        raise StartupError(
            f"--rope-scaling and --rope-factor would undo this model's own {rope['rope_type']!r} "
            "scaling of RoPE; drop them"
        )
    config.rope_parameters = {"rope_type": "linear", "rope_theta": rope["rope_theta"], "factor": factor}
    config.max_position_embeddings = int(config.max_position_embeddings * factor)


def _window(config: Any, attention: Any) -> int:
    # Qwen decides layer by layer; Mistral keeps one window in its config; Llama ignores that key.
    owner = config if config.model_type == "mistral" else attention
    return getattr(owner, "sliding_window", None) or 0
