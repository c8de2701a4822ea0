"""Writes random LoRA adapters for a model, in PEFT's layout, from its config alone."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

_GAIN = 0.05  # of a layer's input: enough to change the answers, and little enough to leave them language


def write_adapters(model_id: str, folders: Sequence[Path], rank: int, targets: Sequence[str] | None) -> None:
    """Without `targets`, for all linear layers but the last, as PEFT's "all-linear"."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_id))
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer is not model.get_output_embeddings()
        if not targets or name.rpartition(".")[2] in targets
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_id,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        tensors = {}
        for name, layer in layers.items():
            down = torch.randn(rank, layer.in_features) / layer.in_features**0.5
            up = torch.randn(layer.out_features, rank) * _GAIN / rank**0.5
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+", type=Path, help="one for each adapter")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--targets", nargs="+", metavar="NAME", help="such as q_proj (default: all)")
    options = parser.parse_args()
    write_adapters(options.model, options.folders, options.rank, options.targets)


if __name__ == "__main__":
    main()
