"""Mixtures of experts as they are stored. test_fused_families.py compares each family with transformers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from comparing import assert_identical
from decoding import load, logits_of, run_sharded
from safetensors.torch import load_file, save_file
from tiny_gguf import save_gguf
from tiny_models import save_tiny_model
from tiny_quantized import Fp8, Integers, change_config, save_quantized, stock_logits
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks import model_sweep
from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import Span
from text_generation_server.models.fused.families import why_not_fused
from text_generation_server.models.hf.loading import load_model

BEST = available_isas()[0]
TOKENS = list(range(3, 53))
ROUNDING = 0.03  # of 8-bit activations, relative to the logits
ACT_ORDER = Integers("gptq", group=32, act_order=True)
QUANTIZERS = [Integers("awq", group=32), ACT_ORDER, replace(ACT_ORDER, layout="pack-quantized"), Fp8("block")]


def logits_from(folder, isa=BEST, **options):
    return logits_of(load(folder, isa, 1, **options), [TOKENS], seed=0)


def error_of(logits, expected):
    return np.linalg.norm(logits[0] - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"moe_intermediate_size": 160, "num_hidden_layers": 2}
    return save_tiny_model(tmp_path_factory.mktemp("plain"), "qwen3moe", **sizes)


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """gpt-oss as it is published, and the weights that transformers makes of that."""
    folder = save_tiny_model(tmp_path_factory.mktemp("mxfp4"), "gpt-oss")
    stored = load_file(folder / "model.safetensors")
    weights = dict(stored)
    for name in [name for name, value in stored.items() if value.ndim == 3]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        scales[:, :experts] -= 8 * name.endswith("down_proj")  # what the routers look at
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights[name] = convert_moe_packed_tensors(blocks, scales)
    expected = stock_logits(folder, weights, TOKENS)
    save_file(stored, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "mxfp4"})
    return folder, weights, expected


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3moe"])
def test_tensors_may_be_named_and_stacked_as_in_memory(tmp_path, family):
    published = save_tiny_model(tmp_path / "published", family, num_hidden_layers=1)
    model = AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(stacked := tmp_path / "stacked", save_original_format=False)
    assert (
        load_file(stacked / "model.safetensors").keys() != load_file(published / "model.safetensors").keys()
    )
    assert_identical(logits_from(published), logits_from(stacked))


def test_mxfp4_stays_at_its_size(mxfp4, isa):
    folder, _, expected = mxfp4
    assert error_of(logits_from(folder, isa), expected) < ROUNDING
    assert load(folder, isa).weight_bytes < 1.4 * (folder / "model.safetensors").stat().st_size


def test_the_transformers_backend_widens_mxfp4_exactly(mxfp4):
    folder, weights, _ = mxfp4
    model = load_model(read_config(folder), RankGroup(0, 1, folder), torch.device("cpu"), torch.bfloat16)
    assert all(torch.equal(value, weights[name]) for name, value in model.named_parameters())
    assert model_sweep.load(folder).forward([Span(0, TOKENS, range(4))], [49]).isfinite().all()


def test_quantized_experts_agree_with_transformers_on_one_shard_and_on_three(plain, mxfp4, tmp_path):
    """The first of three gets none of the few outputs of down_proj."""
    expected = {mxfp4[0]: mxfp4[2]}
    for index, quantizer in enumerate(QUANTIZERS):
        # One expert differs from the rest, and so can't share their rounded inputs.
        exceptions = {"0.mlp.experts.1.": None, "1.mlp.experts.0.": None, "self_attn": None}
        weights = save_quantized(plain, folder := tmp_path / str(index), quantizer, exceptions)
        expected[folder] = stock_logits(plain, weights, TOKENS)
        assert error_of(logits_from(folder), expected[folder]) < ROUNDING, quantizer
    jobs = [(folder, BEST, [TOKENS], (0, 1)) for folder in expected]
    for logits, (first, second) in zip(expected.values(), run_sharded(3, jobs), strict=True):
        assert error_of(first, logits) < ROUNDING
        assert_identical(first, second)


@pytest.mark.parametrize(
    ("quantizer", "spelling", "transposed"),
    [
        (Fp8("block"), "", False),
        (Fp8("block"), "", True),
        (Integers("pack-quantized", group=32), ".weight", False),
    ],
)
def test_quantized_experts_may_be_stacked(tmp_path, quantizer, spelling, transposed):
    source = save_tiny_model(tmp_path / "source", "qwen3moe", moe_intermediate_size=192, num_hidden_layers=1)
    save_quantized(source, folder := tmp_path / "quantized", quantizer)
    expected, stored = logits_from(folder), load_file(folder / "model.safetensors")
    owner = "model.layers.0.mlp.experts"
    for part in [name.partition(".weight")[2] for name in stored if ".experts.0.up_proj" in name]:
        for stack, matrices in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            each = [stored.pop(f"{owner}.{n}.{m}_proj.weight{part}") for n in range(4) for m in matrices]
            whole = torch.cat(each).unflatten(0, (4, -1))
            stored[f"{owner}.{stack}_proj{spelling}{part}"] = whole.mT.contiguous() if transposed else whole
    save_file(stored, folder / "model.safetensors")
    assert_identical(logits_from(folder), expected)


def test_gemma_4s_experts_may_be_apart_and_named_as_in_vllm(tmp_path):
    expected = logits_from(save_tiny_model(tmp_path, "gemma4-experts"))
    stored = load_file(path := tmp_path / "model.safetensors")
    for name in [name for name in stored if ".experts." in name]:
        layer, stack = name.removesuffix("_proj").split(".experts.")
        for index, expert in enumerate(stored.pop(name)):
            for matrix, rows in zip(names := stack.split("_"), expert.chunk(len(names)), strict=True):
                stored[f"{layer}.moe.experts.{index}.{matrix}_proj.weight"] = rows.clone()
    save_file(stored, path)
    assert_identical(logits_from(tmp_path), expected)


def test_a_gguf_file_agrees_with_its_source(plain, tmp_path):
    assert_identical(logits_from(save_gguf(plain, tmp_path / "model.gguf", "F32")), logits_from(plain))


def test_quantize_leaves_the_router_alone(plain, tmp_path):
    """Two experts' logits differ by less than 8 bits can tell, and the one that must lose is broken."""
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    weights = load_file(path := tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 4] = 3
    router = weights["model.layers.0.mlp.gate.weight"].zero_()
    router[:, 5] = 1
    router[1:, 4] = 2**-9
    weights["model.layers.0.mlp.experts.0.down_proj.weight"] *= 1000
    save_file(weights, path)
    assert error_of(logits_from(tmp_path, quantize="int8"), logits_from(tmp_path)[0]) < ROUNDING


def test_a_step_reads_only_the_experts_that_it_uses(plain):
    decoder = load(plain, BEST)
    decoder.forward([Span(0, TOKENS, range(4))], range(50))
    assert decoder.weights_read() == decoder.weight_bytes
    decoder.forward([Span(0, TOKENS[:1], [0])], [0])
    assert decoder.weights_read() < 0.7 * decoder.weight_bytes


def test_what_is_missing_or_impossible_is_named(plain, tmp_path):
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    weights = load_file(path := tmp_path / "model.safetensors")
    save_file({name: value for name, value in weights.items() if "experts.3.up" not in name}, path)
    with pytest.raises(StartupError, match=r"lacks 2 .* model.layers.0.mlp.experts.3.up_proj.weight"):
        load(tmp_path, BEST)
    change_config(tmp_path, num_experts_per_tok=5)
    assert "5 of its 4 experts" in why_not_fused(read_config(tmp_path))
