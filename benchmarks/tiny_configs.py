"""Tiny random models of any architecture in transformers, made by shrinking its default config."""

from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY, POSITIONS, LAYERS = 333, 256, 4
_MOST_WEIGHTS = 20_000_000

_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    POSITIONS: "max_position_embeddings n_positions max_target_positions max_seq_len",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth",
    64: "hidden_size n_embd d_model embed_dim embedding_size word_embed_proj_dim emb_dim d_embed",
    96: """intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_ff dff d_inner
        intermediate_size_mlp dense_intermediate_size mlp_dim prefix_dense_intermediate_size""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank
        expert_ffn_hidden_size kv_lora_rank o_lora_rank moe_shared_expert_intermediate_size""",
    16: """head_dim v_head_dim global_head_dim swa_head_dim kv_channels d_head hidden_size_per_layer_input
        index_head_dim linear_key_head_dim linear_head_dim mamba_d_head mamba_head_dim hc_lowrank""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank mamba_dt_rank time_step_rank",
    12: """sliding_window window_size sliding_window_size linear_value_head_dim mamba_d_state ssm_state_size
        state_size""",
}
_COUNTS = {
    8: "mamba_n_heads mamba_num_heads",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads
        linear_num_heads""",
    2: """num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts zero_expert_num
        num_experts_per_token linear_num_key_heads mamba_n_groups n_groups""",
    1: "n_group num_expert_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
_SMALL = {
    name: size for table in (_SIZES, _COUNTS) for size, names in table.items() for name in names.split()
}
# A budget far below the sequences' lengths. With few heads, many scores would tie at zero.
_INDEXER = {"indexer_budget": 12, "indexer_compress_ratio": 4, "indexer_n_heads": 24, "indexer_head_dim": 16}
_QWEN4_EXPERTS = _INDEXER | {"indexer_kv_heads": 1, "eos_token_id": 5, "number_of_conv_states": 3}
_QWEN4_EXPERTS |= {
    "ple_layer_ids": [1],
    "ple_embed_dim": 64,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 2,
}
# What the rules above get wrong, and features that a default config leaves off.
_SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "granite": {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 128, "ssm_in_multiplier": 1.5, "time_step_limit": (0.0, 1.2)},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "qwen4_text": _INDEXER,
    "qwen4_moe_text": _QWEN4_EXPERTS,
    "qwen4_exp_text": _QWEN4_EXPERTS,
    "zamba": {"attention_head_dim": 32, "attention_hidden_size": 128},
    "zamba2": {"attention_head_dim": 32, "attention_hidden_size": 128, "mamba_headdim": 16},
    "zaya": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
}


def save_tiny(folder: Path, model_type: str, **changes) -> Path:
    """Its weights are bfloat16, and large enough for a mistake in attention, a state or a bias to show."""
    config = _shrink(CONFIG_MAPPING[model_type](), changes)
    with init_empty_weights():
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ValueError(f"it still has {count} weights")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, value in model.named_parameters():
            if name.endswith("A_log"):  # so that states last for many tokens
                value.normal_(-3, 1)
            elif value.ndim > 1:
                value.normal_(0, 0.4 if value.ndim == 3 and "conv" in name else 0.1)
            else:
                value.add_(torch.randn_like(value), alpha=1.0 if "sinks" in name else 0.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def _shrink(config: PreTrainedConfig, changes: dict) -> PreTrainedConfig:
    settings = config.to_dict()
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in settings.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            settings[name] = _shrink(part, changes if name == "text_config" else {})
        elif name in _SMALL and isinstance(value, int | None):
            settings[name] = _SMALL[name]
        elif isinstance(value, list) and len(value) == layers:  # one entry for each layer
            kinds = [_SMALL.get(name, kind) for kind in dict.fromkeys(value)]
            settings[name] = (kinds * LAYERS)[:LAYERS]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = 0 if name == "pad_token_id" else VOCABULARY - 1
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings:  # latent attention has keys for every head
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        for derived in ("head_dim", "qk_head_dim"):
            settings.pop(derived, None)
    for derived in ("model_type", "attention_layers", "per_layer_config", "hybrid_layer_ids"):
        settings.pop(derived, None)
    if "text_config" in settings:
        changes = {}
    return type(config)(**settings | _SPECIAL.get(config.model_type, {}) | changes)
