"""What is read from an adapter's files, and what is refused."""

import json
import random
import re
import shutil

import pytest
import torch
from decoding import load
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from stock_decoding import load_stock
from tiny_adapters import save_adapter, stock_model
from tiny_models import save_tiny_model
from tiny_vision import save_tiny_vision_model

from benchmarks.tiny_configs import save_tiny
from text_generation_proto.launch import StartupError
from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.fused.families import read_architecture
from text_generation_server.models.lora.adapter import read_adapters
from text_generation_server.models.lora.settings import parse_settings

QUERY, HEAD = "base_model.model.model.layers.1.self_attn.q_proj", "base_model.model.lm_head"
TARGETS = {"target_modules": ["q_proj", "lm_head"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), "llama2")
    save_adapter(stock_model(folder), folder / "adapter", **TARGETS)
    return folder


def read(model, folder):
    config = read_config(model)
    return read_adapters({"mine": folder}, read_architecture(config).layers, config)[0]


def changed(model, folder, settings=None, tensors=None):
    """A copy of the adapter. A tensor that is None is left out."""
    shutil.copytree(model / "adapter", folder, dirs_exist_ok=True)
    path, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | (settings or {})))
    together = load_file(model / "adapter" / weights.name) | (tensors or {})
    save_file({key: value for key, value in together.items() if value is not None}, weights)
    return folder


def refused(named):
    return pytest.raises(StartupError, match=f"^cannot serve the adapter '.*{re.escape(named)}")


def test_modules_and_patterns_match_as_in_peft():
    rng = random.Random(0)
    parts = ("self_attn.q_proj", "self_attn.qk_proj", "mlp.up_proj", "mlp.blocks.1.up_proj")
    modules = ["lm_head", *(f"model.layers.{n}.{part}" for n in (0, 1, 11) for part in parts)]
    names = [
        "q_proj",
        "proj",
        "up_proj",
        "1.mlp.up_proj",
        "lm_head",
        modules[1],
        ".*q_proj",
        "q.*",
        "^lm_head",
    ]
    for _ in range(300):
        given = {key: rng.choice([rng.sample(names, 3), rng.choice(names)]) for key in ("target", "exclude")}
        given = {f"{key}_modules": value for key, value in given.items()}
        if isinstance(given["target_modules"], list) and rng.random() < 0.7:
            given["layers_to_transform"] = rng.choice([0, 1, [0, 11], []])
            given["layers_pattern"] = rng.choice([None, "layers", ["h", "blocks"]])
        ranks = {name: rank for rank, name in enumerate(rng.sample(names, 3), 1)}
        ours = parse_settings(given | {"peft_type": "LORA", "rank_pattern": ranks})
        for module in modules:
            assert ours.targets(module) == bool(check_target_module_exists(LoraConfig(**given), module))
            assert ours.rank(module) == ranks.get(get_pattern_key(ranks, module), 8)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"use_dora": True},
        {"alora_invocation_tokens": [0]},
        {"modules_to_save": ["norm"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"trainable_token_indices": [0]},
        {"target_parameters": ["experts.down_proj"]},
        {"layer_replication": [[0, 2]]},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "loftq"},
        {"of_next_year": 0},
        {"r": 0},
        {"lora_alpha": float("inf")},
        {"rank_pattern": ["q_proj"]},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_applied_is_named(model, tmp_path, setting):
    with refused(min(setting)):
        read(model, changed(model, tmp_path, setting))


def test_settings_that_change_nothing_are_accepted(model, tmp_path):
    notes = {"unsloth_training_method": "qlora", "model_type": "llama", "lorap_emb_lr": 1e-6, "comment": ""}
    for task in (None, "SEQ_2_SEQ_LM", "CASUAL_LM"):
        path = changed(model, tmp_path, notes | {"task_type": task}) / "adapter_config.json"
        path.write_text(path.read_text(), "utf-8-sig")
        torch.testing.assert_close(read(model, tmp_path).loras, read(model, model / "adapter").loras)


@pytest.mark.parametrize(
    ("settings", "tensors", "named"),
    [
        ({"r": 4}, {}, "lm_head.lora_A.weight has the shape (8, 96)"),
        ({"target_modules": "("}, {}, "its pattern '('"),
        ({"layers_to_transform": [0]}, {}, "does not target model.layers.1.self_attn.q_proj"),
        ({"target_modules": ["q_proj", "lm_head", "v_proj"]}, {}, "v_proj, but has no tensors"),
        ({}, {f"{QUERY}.lora_B.weight": None}, f"lacks the tensor {QUERY}.lora_B"),
        ({}, {f"{QUERY}.lora_B.weight": torch.full((96, 8), torch.nan)}, "lora_B.weight holds NaN"),
        ({}, {f"{QUERY}.lora_B.weight": torch.ones(96, 8).char()}, "has the type torch.int8"),
        ({}, {f"{QUERY}.lora_magnitude_vector": torch.ones(96)}, "lora_magnitude_vector"),
        ({}, {f"{QUERY}.base_layer.weight": torch.ones(96, 96)}, "q_proj.base_layer.weight"),
        ({}, {f"{QUERY}x.lora_A.weight": torch.ones(8, 96)}, "no linear layer or embedding"),
        ({}, {f"{QUERY}.experts.0.w1.lora_A.weight": torch.ones(8, 96)}, "adapters on experts"),
        ({}, {f"{HEAD}.base_layer.weight": torch.ones(333, 96)}, "resized vocabulary"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(model, tmp_path, settings, tensors, named):
    with refused(named):
        read(model, changed(model, tmp_path, settings, tensors))


@pytest.mark.parametrize("loading", [load, load_stock])
def test_a_saved_head_must_be_the_models_own(model, tmp_path, loading):
    head = load_file(model / "adapter/adapter_model.safetensors")[key := f"{HEAD}.base_layer.weight"].clone()
    head[200] *= 1.05
    with refused("other weights for lm_head"):
        loading(model, available_isas()[0], adapters=[changed(model, tmp_path, tensors={key: head})])


def test_the_files_of_early_versions_are_read(model, tmp_path):
    save_adapter(stock_model(model), tmp_path, safe_serialization=False, **TARGETS)
    old = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "enable_lora": None, "merge_weights": False}
    (tmp_path / "adapter_config.json").write_text(json.dumps(old | TARGETS))
    expected = {layer: (a, b, 2.0) for layer, (a, b, _) in read(model, model / "adapter").loras.items()}
    torch.testing.assert_close(read(model, tmp_path).loras, expected)

    torch.save({"anything": random.Random()}, tmp_path / "adapter_model.bin")
    with refused("adapter_model.bin"):
        read(model, tmp_path)


def test_a_vision_tower_counts_only_where_images_pass_through_it(tmp_path):
    llava, _ = save_tiny_vision_model(tmp_path / "llava", "llava")
    save_adapter(llava, tmp_path / "both", target_modules=["q_proj"])
    with refused("adapters on a vision tower"):
        read(tmp_path / "llava", tmp_path / "both")

    gemma = save_tiny(tmp_path / "gemma", "gemma3")
    save_adapter(stock_model(gemma), tmp_path / "text", target_modules=r"model\.(language|vision)_.*q_proj")
    layers = read_config(gemma).text.num_hidden_layers
    assert list(read(gemma, tmp_path / "text").loras) == [
        f"model.layers.{index}.self_attn.q_proj" for index in range(layers)
    ]


def test_a_towers_tensors_are_idle_over_a_language_half_alone(model, tmp_path):
    tower = {"base_model.model.model.visual.blocks.0.q_proj.lora_A.weight": torch.ones(8, 4)}
    found = read(model, changed(model, tmp_path, tensors=tower))
    assert found.loras.keys() == read(model, model / "adapter").loras.keys()


def test_layers_that_share_keys_and_values_had_projections_in_earlier_transformers(tmp_path):
    gemma = save_tiny_model(tmp_path / "gemma", "gemma4")
    save_adapter(stock_model(gemma), gemma / "adapter", target_modules=["k_proj"])
    key = "base_model.model.model.layers.{}.self_attn.k_proj.lora_A.weight".format
    last = read_config(gemma).text.num_hidden_layers - 1
    found = read(gemma, changed(gemma, tmp_path, tensors={key(last): torch.ones(8, 96)}))
    assert found.loras.keys() == read(gemma, gemma / "adapter").loras.keys()
    with refused("no linear layer"):
        read(gemma, changed(gemma, tmp_path, tensors={key(last + 1): torch.ones(8, 96)}))
