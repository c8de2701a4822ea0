"""Writes a model's folder as a GGUF file with the gguf package, laid out as llama.cpp's converter does it."""

import json

import gguf
import numpy as np
from transformers import AutoModelForCausalLM

TYPES = gguf.GGMLQuantizationType
_CONVERTED_AS = {"mistral": "llama", "mixtral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
_CONVERTED_AS |= {"qwen3_5_text": "qwen35", "gpt_oss": "gpt-oss"}
_OPTIONAL = {
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def save_gguf(folder, path, kind="BF16", metadata=None, tensors=None, **writing):
    """`kind` is the matrices' type, or gives it by name. In `metadata` and `tensors`, None omits an entry."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    config, rope = model.config, model.config.rope_parameters
    family = _CONVERTED_AS.get(config.model_type, config.model_type)
    near, rope = rope.get("sliding_attention", {}), rope.get("full_attention", rope)
    head_dim = model.model.layers[1].self_attn.head_dim
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        **{key: getattr(config, name, None) for key, name in _OPTIONAL.items()},
        "rope.freq_base_swa": near.get("rope_theta"),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    arrays = {}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        arrays["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    elif rope["rope_type"] == "longrope":
        arrays = {f"rope_factors_{k}.weight": np.float32(rope[f"{k}_factor"]) for k in ("short", "long")}
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        settings["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    elif rope["rope_type"] != "default":
        settings["rope.scaling.yarn_truncate"] = rope.get("truncate", True)
        settings["rope.scaling.type"], settings["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")

    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[family.upper().replace("-", "_")], config.num_hidden_layers
    )
    for name, array in _parameters(model):
        if ".linear_attn." in name:
            name, array = _delta_net(config, name, array)
        elif family.startswith(("gemma", "qwen35")) and name.endswith("norm.weight"):
            array = array + 1
        if family in ("llama", "smollm3", "granite") and ("q_proj" in name or "k_proj" in name):
            array = array.reshape(-1, 2, head_dim // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        arrays[names.get_name(name, (".weight", ".bias"))] = array
    if family == "qwen35":
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim

    entries = {f"{family}.{key}": value for key, value in settings.items()}
    if (folder / "tokenizer.json").exists():
        entries |= smollm_tokenizer(folder, config.vocab_size)
    return write_gguf(path, family, entries | (metadata or {}), arrays | (tensors or {}), kind, **writing)


def _parameters(model):
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, value in model.named_parameters():
        array = value.detach().numpy()
        if is_gpt_oss and array.ndim == 3:
            array = array.swapaxes(1, 2)
        if not name.endswith((".weight", ".bias", ".A_log")):
            name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
        if "experts.gate_up_proj" in name:
            halves = (array[:, ::2], array[:, 1::2]) if is_gpt_oss else np.split(array, 2, 1)
            for part, half in zip(("gate", "up"), halves, strict=True):
                yield name.replace("gate_up", part), half.copy()
        else:
            yield name, array.copy()


def _delta_net(config, name, array):
    """The file has the first value head of each key head, then the second of each, and so on."""
    part, heads = name.split(".")[4], config.linear_num_value_heads
    if part == "norm":
        return name, array
    size = 1 if part in ("A_log", "dt", "in_proj_a", "in_proj_b") else config.linear_value_head_dim
    order = sorted(range(heads), key=lambda head: head % (heads // config.linear_num_key_heads))
    places = np.array([head * size + within for head in order for within in range(size)])
    if part == "out_proj":
        return name, array[:, places].copy()
    array[-len(places) :] = array[-len(places) :][places]
    return name.replace(".dt.", ".dt_proj."), -np.exp(array) if part == "A_log" else array.squeeze()


def smollm_tokenizer(folder, width):
    described = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, control = described["model"]["vocab"], {each["id"] for each in described["added_tokens"]}
    padding = range(len(vocabulary), width)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get) + [f"[PAD{i}]" for i in padding],
        "tokenizer.ggml.token_type": [3 if i in control else 1 for i in range(len(vocabulary))]
        + [5] * len(padding),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in described["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def write_gguf(path, family, metadata, tensors, kind="BF16", **writing):
    writer = gguf.GGUFWriter(path, metadata.get("general.architecture", family), **writing)
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            adders[type(value)](key, value)
    for name, array in tensors.items():
        is_matrix = array is not None and array.ndim > 1 and not name.endswith((".bias", "conv1d.weight"))
        if is_matrix and array.dtype == np.float32:
            stored = TYPES[kind if isinstance(kind, str) else kind(name)]
            writer.add_tensor(name, gguf.quantize(array, stored), raw_dtype=stored)
        elif array is not None:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
