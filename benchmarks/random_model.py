"""Saves a model of a real shape with random weights, to measure the speed of a family without its weights."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SHAPES: dict[str, dict[str, Any]] = {
    "qwen35": {  # Qwen3.5-0.8B
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "moe": {  # 1.0B weights, of which a token uses 0.44B
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "num_hidden_layers": 16,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
}
_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"  # llama.cpp's converter takes only tokenizers that it knows
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def padded_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """With words that no text is cut into, so that a server can't skip their logits."""
    given = json.loads(Path(hf_hub_download(_TOKENIZER, "tokenizer.json")).read_text())
    vocabulary = given["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in given["added_tokens"]}
    vocabulary |= {f"Ġw{token}": token for token in range(len(vocabulary), size)}
    backend = Tokenizer.from_str(json.dumps(given))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE)


@torch.no_grad()
def random_model(shape: dict[str, Any], tokenizer: PreTrainedTokenizerFast) -> Any:
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = AutoConfig.for_model(**shape, **ids, tie_word_embeddings=True, max_position_embeddings=32_768)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").init_weights()  # the norms and the decays stay as transformers makes them
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight *= 0.1 / config.initializer_range
        elif weight.ndim > 1:
            weight *= weight.shape[-1] ** -0.5 / config.initializer_range
        # Flat attention would make all tokens alike, and so send them to the same experts.
        if "q_norm" in name:
            weight += 1
        elif name.endswith(("o_proj.weight", "out_proj.weight")):
            weight *= 0.2
    # Markers and parts of characters never win, since a server may fail on a reply that it can't parse.
    texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(config.vocab_size)])
    unwanted = [token for token, text in enumerate(texts) if not text.strip() or {"<", "\ufffd"} & set(text)]
    model.get_input_embeddings().weight[unwanted] *= 0.25
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokenizer = padded_tokenizer(SHAPES[options.shape]["vocab_size"])
    tokenizer.save_pretrained(options.folder)
    random_model(SHAPES[options.shape], tokenizer).save_pretrained(options.folder, max_shard_size="500MB")


if __name__ == "__main__":
    main()
