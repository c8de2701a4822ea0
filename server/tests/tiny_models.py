"""Small random models of each family, with sizes that are awkward on purpose."""

import re

import torch
from transformers import AutoConfig, AutoModelForCausalLM

BASE = {
    "vocab_size": 331,
    "hidden_size": 96,
    "intermediate_size": 210,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}

FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 6, "rope_parameters": LINEAR_ROPE}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "head_dim": 128, "tie_word_embeddings": True}),
    "llama-biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "num_key_value_heads": 1},
    ),
    "llama-narrow": ("llama", {"hidden_size": 24, "intermediate_size": 37, "vocab_size": 100}),
    "mistral": ("mistral", {"sliding_window": 21, "head_dim": 80}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN, "num_key_value_heads": 3}),
}

_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 21, "final_logit_softcapping": 3.0}
_NEAR_ROPE = {"rope_type": "default", "rope_theta": 500.0}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONG_ROPE |= {"short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 64}
_MULTIPLIERS = {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_PHI_TOKENS = {"pad_token_id": 0, "eos_token_id": 2}
_GEMMA4 = {"head_dim": 32, "global_head_dim": 48, "sliding_window": 21, "final_logit_softcapping": 3.0}
_GEMMA4 |= {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "full") * 3][1:],
}
_GROWING = YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
_ALTERNATING = {
    "sliding_window": 21,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
DENSE_FAMILIES = {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 7,
            "rope_parameters": {"full_attention": LINEAR_ROPE, "sliding_attention": _NEAR_ROPE},
        },
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": 331}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "granite": ("granite", _MULTIPLIERS | {"logits_scaling": 2.0}),
    "ministral": ("ministral", _ALTERNATING | {"head_dim": 16}),
    "ministral3": ("ministral3", {"rope_parameters": _GROWING, "head_dim": 32}),
    "olmo": ("olmo", {"eos_token_id": 2, "clip_qkv": 1.5}),
    "olmo2": ("olmo2", {"eos_token_id": 2}),
    "olmo3": ("olmo3", _ALTERNATING | {"eos_token_id": 2, "num_key_value_heads": 3, "rope_scaling": YARN}),
    "phi3": ("phi3", _PHI_TOKENS | {"sliding_window": 21}),
    "phi3-long": (
        "phi3",
        _PHI_TOKENS | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 64},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "pad_token_id": 0}),
}
EXPERT_FAMILIES = {
    "gemma4-experts": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 70},
    ),
    "gpt-oss": (
        "gpt_oss",
        _EXPERTS
        | _ALTERNATING
        | {"intermediate_size": 160, "head_dim": 32, "rope_parameters": YARN, "swiglu_limit": 1.5},
    ),
    "granitemoe": ("granitemoe", _MULTIPLIERS | _EXPERTS | {"logits_scaling": 2.0, "intermediate_size": 37}),
    "granitemoeshared": ("granitemoeshared", _MULTIPLIERS | _EXPERTS | {"shared_intermediate_size": 70}),
    "mixtral": ("mixtral", _EXPERTS | {"intermediate_size": 64}),
    "olmoe": (
        "olmoe",
        {"num_experts": 7, "num_experts_per_tok": 3, "clip_qkv": 1.5, "eos_token_id": 2},
    ),
    "qwen2moe": (
        "qwen2_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "mlp_only_layers": [1]}
        | {"moe_intermediate_size": 70, "shared_expert_intermediate_size": 130},
    ),
    "qwen3moe": (
        "qwen3_moe",
        _EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True, "head_dim": 32},
    ),
}

_DELTA_NET = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 20}
_DELTA_NET |= {"linear_value_head_dim": 44, "head_dim": 32}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 22, "mamba_chunk_size": 32, "mamba_proj_bias": True}
_MAMBA |= {"layer_types": _DELTA_NET["layer_types"], "shared_intermediate_size": 100, "logits_scaling": 2.0}
_MIXTURE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 70}
_SHARING = _MIXTURE | {"shared_expert_intermediate_size": 130}
HYBRID_FAMILIES = {
    "granite4": ("granitemoehybrid", _MAMBA | _MULTIPLIERS | {"num_local_experts": 0}),
    "granite4-moe": ("granitemoehybrid", _MAMBA | _MULTIPLIERS | _EXPERTS),
    "lfm2": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 50, "conv_bias": True}),
    "lfm2-moe": (
        "lfm2_moe",
        _MIXTURE
        | {
            "layer_types": ["conv", "full_attention", "conv"],
            "num_dense_layers": 1,
            "routed_scaling_factor": 1.5,
        },
    ),
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA_NET | _SHARING),
    "qwen3-next": ("qwen3_next", _DELTA_NET | _SHARING | {"mlp_only_layers": [1]}),
}

_STATE = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 22, "mamba_chunk_size": 32}
_FALCON = {"mamba_d_ssm": 64, "head_dim": 32, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
_FALCON |= {"key_multiplier": 0.5, "embedding_multiplier": 2.0, "ssm_multipliers": [0.5, 1.5, 0.7, 1.2, 2.0]}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 22, "head_dim": 32}
_LATENT = {"moe_intermediate_size": 70, "moe_shared_expert_intermediate_size": 130, "moe_latent_size": 40}
# These run only on the transformers backend.
UNFUSED_FAMILIES = {
    "bamba": ("bamba", _STATE | {"attn_layer_indices": [1]}),
    "falcon-h1": ("falcon_h1", _STATE | _FALCON),
    "nemotron-h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M*-"}),
    "nemotron-h-moe": (
        "nemotron_h",
        _NEMOTRON | _LATENT | {"hybrid_override_pattern": "M*E", "routed_scaling_factor": 2.5},
    ),
}


def save_tiny_model(folder, family, **overrides):
    every = FAMILIES | DENSE_FAMILIES | EXPERT_FAMILIES | HYBRID_FAMILIES | UNFUSED_FAMILIES
    model_type, settings = every[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **BASE | settings | overrides))
    # The default initialisation has no biases, unit norms and nearly uniform attention, and so would
    # hide most mistakes.
    with torch.no_grad():
        for name, value in model.named_parameters():
            if "norm" in name:
                value.uniform_(0.5, 1.5)
            elif name.endswith("A_log"):  # some heads remember for hundreds of tokens
                value.copy_(torch.linspace(-6, 0, len(value))[torch.randperm(len(value))])
            else:
                value.normal_(0, 0.3 if value.ndim == 1 else 1.3 / value.shape[-1] ** 0.5)
        for name, value in model.named_buffers():
            if name.endswith("layer_scalar"):
                value.uniform_(0.5, 1.5)
        _keep_routers_from_ties(model)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="100KB" if family == "llama3" else "1GB")
    return folder


def _keep_routers_from_ties(model):
    """Rounding would settle a near tie either way, and change the logits as much as a mistake does.

    So routers look mostly at the first dimensions, where each token has evenly spaced values in an order of
    its own, and layers add little.
    """
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    routers = [
        value for name, value in named.items() if re.search(r"\.(gate|router|router.proj).weight", name)
    ]
    if not routers:
        return
    count, hidden = routers[0].shape
    table = model.get_input_embeddings().weight
    table[:, :count] = torch.rand(len(table), count).argsort() / (count - 1) - 0.5
    for router in routers:
        router *= 0.01
        router[torch.randperm(count), range(count)] = 3
    for name, value in named.items():
        if re.search(r"(o_proj|out_proj|down_proj|w2|output_linear)([._](weight|bias))?$", name):
            by_input = model.config.model_type == "gpt_oss" or value.ndim < 3
            value.transpose(0, 0 if name.endswith(".weight") else -1 if by_input else 1)[:count] *= 0.01
        elif value.shape == (hidden,) and re.search(r"norm|router.scale", name):
            value[:count] = 1
        elif name.endswith("router.bias"):
            value.uniform_(-0.1, 0.1)
        elif name.endswith("expert_bias"):  # beyond the range of a sigmoid, or nothing
            value.zero_()[torch.randperm(count)[:2]] = torch.tensor([2.0, -2.0])
