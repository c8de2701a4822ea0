"""A GGUF file's hyperparameters, as the config.json that it was converted from would have them."""

from text_generation_server.models.gguf.families import FAMILIES
from text_generation_server.models.gguf.families.family import Family, Settings
from text_generation_server.models.gguf.file import GgufFile
from text_generation_server.models.gguf.hyperparameters import Hyperparameters

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def model_settings(file: GgufFile) -> Settings:
    family, stated = family_of(file), Hyperparameters(file)
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise file.refusal("it has no token_embd.weight")
    if (positions := stated.need("context_length", int)) <= 0:
        raise stated.refusal("context_length", f"is {positions}")
    heads, hidden = stated.size("attention.head_count"), stated.size("embedding_length")
    file.tensor(embedding.name, (embedding.shape[0], hidden))
    head_dim = stated.size("attention.key_length", hidden // heads)
    stated.checked("attention.key_length times its heads", heads * head_dim)
    if stated.size(key := "attention.value_length", head_dim) != head_dim:
        raise stated.refusal(key, f"differs from the width of a head, {head_dim}")
    key = "attention.head_count_kv"
    kv_heads = stated.checked(key, max(stated.each(key))) if family.uneven else stated.size(key, heads)
    if heads % kv_heads:
        raise stated.refusal(key, f"is {kv_heads}, which does not divide its {heads} heads")
    is_dense = bool(stated.having("ffn_down.weight"))
    inner = stated.inputs("ffn_down" if is_dense else "ffn_down_exps")
    if is_dense and not family.uneven and stated.need(key := "feed_forward_length", int) != inner:
        raise stated.refusal(key, f"differs from the width of its MLP, {inner}")
    usual = {
        "model_type": family.model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": len(stated.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": positions,
        "rms_norm_eps": stated.need(family.epsilon, float),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": bool(stated.having("attn_q.bias") or stated.having("attn_qkv.bias")),
        "mlp_bias": bool(stated.having("ffn_up.bias")),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # the tokenizer has them
    }
    if family.rope:
        usual["rope_parameters"] = family.rope(stated, head_dim)
    return usual | family.settings(stated, usual)


def sampling_settings(file: GgufFile) -> Settings:
    """As in generation_config.json."""
    stated = {name: file.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()}
    return stated | {"suppress_tokens": file.get("tokenizer.ggml.suppress_tokens", list)}


def family_of(file: GgufFile) -> Family:
    if file.get("general.type", str) == "adapter":
        raise file.refusal("it is a LoRA adapter; merge it with llama-export-lora")
    if (name := file.need("general.architecture", str)) == "clip":
        raise file.refusal("it is a vision tower (mmproj); choose the language model's file")
    if name not in FAMILIES:
        raise file.refusal(
            f"its architecture is {name!r}, and GGUF files are read for {', '.join(sorted(FAMILIES))}; "
            "choose the model's safetensors"
        )
    if file.get(f"{name}.attention.causal", bool) is False:
        raise file.refusal("its attention is not causal")
    if rotation := next((key for key in file.metadata if key.startswith("prism.hadamard.")), None):
        raise file.refusal(f"its weights are rotated, as its {rotation} says, which is not supported")
    return FAMILIES[name]
