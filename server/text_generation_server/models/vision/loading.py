"""Loads a model's image processor, and its vision tower and projector without its language half."""

import copy
from typing import Any

import torch
import transformers
from transformers import AutoModelForImageTextToText

from text_generation_proto.launch import StartupError
from text_generation_server.models.config import ModelConfig
from text_generation_server.models.multimodal import loading_half
from text_generation_server.models.weights.checkpoint import stored_slices
from text_generation_server.models.weights.layouts import is_quantized
from text_generation_server.models.weights.onednn import onednn_packer, pack_linears
from text_generation_server.models.weights.pretrained import from_pretrained

_LANGUAGE_PARTS = ("language_model", "text_model", "lm_head")


def load_processor(config: ModelConfig, tokenizer: Any) -> tuple[Any, str]:
    """With the token that stands for each row of an image."""
    token_id = config.whole.image_token_id
    if token_id not in tokenizer.added_tokens_decoder or token_id >= config.text.vocab_size:
        raise StartupError(f"the tokenizer or the model lacks the image token {token_id} of config.json")
    try:  # Pillow's, even where torchvision is installed: an image then gives the same pixels everywhere
        processor = transformers.AutoImageProcessor.from_pretrained(config.folder, backend="pil")
    except (OSError, ValueError, ImportError) as error:
        raise StartupError(f"cannot load the model's image processor: {error}") from error
    return processor, tokenizer.convert_ids_to_tokens(token_id)


def load_tower(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """transformers' model without its head, of which only the parts for images are left."""
    for key, stored in (stored_slices(config.folder) if config.scheme else {}).items():
        if is_quantized(key, stored.get_dtype()) and not set(key.split(".")).intersection(_LANGUAGE_PARTS):
            raise StartupError(
                f"{key} is quantized; choose a checkpoint that quantizes only the language model"
            )
    whole = copy.deepcopy(config.whole)
    whole.text_config.num_hidden_layers = 0  # so that those layers aren't read
    with loading_half():
        model, report = from_pretrained(
            AutoModelForImageTextToText, config.folder, config=whole, dtype=dtype, attn_implementation="sdpa"
        )
    for name in sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        if not set(name.split(".")).intersection(_LANGUAGE_PARTS):
            raise StartupError(f"the checkpoint has no {name} of the shape that config.json implies")
    for part in _LANGUAGE_PARTS:
        if hasattr(model.model, part):
            delattr(model.model, part)
    tower = model.model.requires_grad_(False).to(device)
    if device.type == "cpu" and (packer := onednn_packer(dtype)):
        pack_linears(tower, packer, dtype, set())
    return tower
