"""Loads a model's vision tower and projector, without its language half."""

import copy
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForImageTextToText
from transformers.utils import logging as transformers_logging

from text_generation_proto.launch import StartupError
from text_generation_server.models.config import ModelConfig
from text_generation_server.models.multimodal import loading_half
from text_generation_server.models.weights.onednn import onednn_packer, pack_linears

_LANGUAGE_PARTS = ("language_model", "text_model", "lm_head")


def load_tower(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """transformers' model without its head, of which only the parts for images are left."""
    whole = copy.deepcopy(config.whole)
    whole.text_config.num_hidden_layers = 0  # so that those layers aren't read
    transformers_logging.disable_progress_bar()
    try:
        with loading_half():
            loaded: Any = AutoModelForImageTextToText.from_pretrained(
                config.folder,
                config=whole,
                dtype=dtype,
                attn_implementation="sdpa",
                use_safetensors=True,
                use_kernels=False,  # which would download code
                ignore_mismatched_sizes=True,  # so that they are reported
                output_loading_info=True,
            )
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read the vision tower's weights: {error}") from error
    model, report = loaded
    # transformers fills these in with random numbers.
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
