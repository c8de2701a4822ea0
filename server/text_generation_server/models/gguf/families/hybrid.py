"""The architectures with recurrent or convolution layers. A layer's tensors show which kind it is."""

from functools import partial

from text_generation_server.models.gguf import rope
from text_generation_server.models.gguf.families.family import (
    Family,
    Settings,
    experts,
    granite_scales,
    qwen_experts,
    without_window,
)
from text_generation_server.models.gguf.hyperparameters import Hyperparameters

_MAMBA_NAMES = ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
_NEMOTRON_NAMES = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
_DELTA_NET_NAMES = tuple(
    f"linear_{name}"
    for name in ("num_value_heads", "value_head_dim", "num_key_heads", "key_head_dim", "conv_kernel_dim")
)


def _recurrence(stated: Hyperparameters, names: tuple[str, ...]) -> Settings:
    """Under these names: the heads, their width, their groups, the state's size and the taps."""
    width, heads, groups, state, taps = (
        stated.size(f"ssm.{key}")
        for key in ("inner_size", "time_step_rank", "group_count", "state_size", "conv_kernel")
    )
    if width % heads or heads % groups:
        raise stated.file.refusal(f"its {heads} recurrent heads don't fit {width} outputs in {groups} groups")
    stated.file.tensor(stated.first("ssm_conv1d.weight").name, (width + 2 * groups * state, taps))
    return dict(zip(names, (heads, width // heads, groups, state, taps), strict=True))


def _layer_types(stated: Hyperparameters, others: str = "linear_attention") -> list[str]:
    attending = stated.having("attn_output.weight")
    return ["full_attention" if layer in attending else others for layer in stated.layers]


def _qwen(stated: Hyperparameters, usual: Settings) -> Settings:
    own = _recurrence(stated, _DELTA_NET_NAMES) | {"layer_types": _layer_types(stated)}
    return without_window(stated, usual) | own


def _qwen_moe(stated: Hyperparameters, usual: Settings) -> Settings:
    return _qwen(stated, usual) | qwen_experts(stated)


def _lfm2(stated: Hyperparameters, usual: Settings) -> Settings:
    return without_window(stated, usual) | {
        "layer_types": _layer_types(stated, "conv"),
        "conv_L_cache": stated.size("shortconv.l_cache"),
        "conv_bias": bool(stated.having("shortconv.conv.bias")),
        "norm_eps": usual["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(stated: Hyperparameters, usual: Settings) -> Settings:
    own = {
        "num_dense_layers": len(stated.having("ffn_down.weight")),
        "use_expert_bias": bool(stated.having("exp_probs_b.bias")),
        "routed_scaling_factor": stated.get("expert_weights_scale", float) or 1.0,
    }
    return _lfm2(stated, usual) | experts(stated, "num_experts") | own


def _mamba(stated: Hyperparameters, usual: Settings) -> Settings:
    own = {
        "mamba_expand": stated.size("ssm.inner_size") // usual["hidden_size"],
        "mamba_conv_bias": bool(stated.having("ssm_conv1d.bias")),
    }
    return without_window(stated, usual) | _recurrence(stated, _MAMBA_NAMES) | own


def _granite(stated: Hyperparameters, usual: Settings) -> Settings:
    """Bamba is converted as this too."""
    own, turns = _mamba(stated, usual), stated.get("rope.scaling.finetuned", bool) is not False
    share = usual["rope_parameters"]["partial_rotary_factor"]
    is_bamba = not stated.keys("logit_scale")
    if (turns and share != (0.5 if is_bamba else 1)) or (is_bamba and not turns):
        raise stated.file.refusal("its RoPE is neither Granite's nor Bamba's")
    if is_bamba:
        return own | {"model_type": "bamba", "attn_layer_indices": stated.having("attn_output.weight")}
    has_experts = stated.get("expert_count", int)
    own |= granite_scales(stated, usual) | (experts(stated) if has_experts else {"num_local_experts": 0})
    return own | {
        "layer_types": _layer_types(stated),
        "position_embedding_type": "rope" if turns else "nope",
        "shared_intermediate_size": stated.inputs("ffn_down_shexp" if has_experts else "ffn_down"),
    }


def _falcon(stated: Hyperparameters, usual: Settings) -> Settings:
    """The converter has multiplied the weights by its many multipliers."""
    return _mamba(stated, usual) | {
        "mamba_d_ssm": stated.size("ssm.inner_size"),
        "mamba_rms_norm": bool(stated.having("ssm_norm.weight")),
        "mamba_norm_before_gate": False,
    }


def _nemotron(stated: Hyperparameters, usual: Settings) -> Settings:
    kinds = _layer_types(stated)
    for kind, tensor in (("mlp", "ffn_down.weight"), ("moe", "ffn_down_exps.weight")):
        for layer in stated.having(tensor):
            kinds[layer] = kind
    own = without_window(stated, usual) | _recurrence(stated, _NEMOTRON_NAMES)
    own |= {
        "layers_block_type": kinds,
        "layer_norm_epsilon": usual["rms_norm_eps"],
        "use_conv_bias": bool(stated.having("ssm_conv1d.bias")),
    }
    if "moe" not in kinds:
        return own
    groups, latent = stated.size("expert_group_count", 1), stated.having("ffn_latent_up.weight")
    return (own | experts(stated, "n_routed_experts")) | {
        "moe_shared_expert_intermediate_size": stated.inputs("ffn_down_shexp"),
        "moe_latent_size": stated.inputs("ffn_latent_up") if latent else None,
        "norm_topk_prob": bool(stated.get("expert_weights_norm", bool)),
        "routed_scaling_factor": stated.get("expert_weights_scale", float) or 1.0,
        "n_group": groups,
        "topk_group": stated.size("expert_group_used_count", groups),
    }


# The sections of RoPE differ only for the tokens of an image.
_QWEN_ROPE = partial(rope.usual, keys=["dimension_sections"], partial=True)
_NEMOTRON = Family(
    "nemotron_h", _nemotron, None, "attention.layer_norm_epsilon", uneven=True, interleaved=True
)

FAMILIES = {
    "falcon-h1": Family("falcon_h1", _falcon),
    "granitehybrid": Family(
        "granitemoehybrid", _granite, partial(rope.usual, partial=True), uneven=True, interleaved=True
    ),
    "lfm2": Family("lfm2", _lfm2, uneven=True),
    "lfm2moe": Family("lfm2_moe", _lfm2_moe, uneven=True),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
    "qwen35": Family("qwen3_5_text", _qwen, _QWEN_ROPE, tiled=True, norm_shift=1),
    "qwen35moe": Family("qwen3_5_moe_text", _qwen_moe, _QWEN_ROPE, tiled=True, norm_shift=1),
    # It computes what Qwen3.5 does, whose projections are apart, as the file's are. So each keeps its type.
    "qwen3next": Family("qwen3_5_moe_text", _qwen_moe, _QWEN_ROPE, norm_shift=1),
}
