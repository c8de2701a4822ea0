"""Adapters on the fused decoder, against peft."""

import functools

import numpy as np
import pytest
import torch
from comparing import SEQUENCES, assert_identical
from decoding import load, logits_of, run_sharded
from tiny_adapters import peft_logits, save_adapter, stock_model
from tiny_gguf import save_gguf
from tiny_models import save_tiny_model
from tiny_quantized import Integers, save_quantized

from text_generation_proto.launch import StartupError
from text_generation_server.kernels import available_isas
from text_generation_server.models.decoder import Span

BEST = available_isas()[0]
ADAPTERS = (2, 1, 3, 0, 1)  # of `SEQUENCES`
SETTINGS = (
    {"target_modules": "all-linear", "r": 16, "lora_alpha": 24},
    {
        "target_modules": ["v_proj", "qkv_proj", "up_proj", "gate_up_proj", "down_proj"],
        "layers_to_transform": [0, 2],
        "exclude_modules": ["0.mlp.down_proj"],
        "rank_pattern": {"v_proj": 3, r"2\.mlp\..*": 37},
        "alpha_pattern": {"^model.layers.2.mlp.down_proj": 2},
        "use_rslora": True,
        "lora_alpha": 4,
    },
    {"target_modules": r".*\.(embed_tokens|o_proj)|lm_head", "r": 5, "lora_alpha": 5},
)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = save_tiny_model(tmp_path_factory.mktemp(family), family)
        return folder, [
            save_adapter(stock_model(folder), folder / f"{n}", **s) for n, s in enumerate(SETTINGS)
        ]

    return save


def assert_within_bfloat16_rounding(logits, folder, folders):
    """No further from peft in float32 than peft in bfloat16 is, sequence by sequence."""
    exact, rounded = (
        peft_logits(stock_model(folder, dtype), folders, SEQUENCES, ADAPTERS)
        for dtype in (torch.float32, torch.bfloat16)
    )
    for ours, right, theirs in zip(logits, exact, rounded, strict=True):
        assert np.abs(ours - right).mean() <= 1.2 * np.abs(theirs - right).mean()


@pytest.mark.parametrize("family", ["llama-biases", "llama-narrow", "phi3", "granite", "qwen3.5"])
def test_mixed_steps_agree_with_peft(adapted, family):
    folder, folders = adapted(family)
    logits = logits_of(load(folder, BEST, 1, adapters=folders), SEQUENCES, 0, adapters=ADAPTERS)
    assert_within_bfloat16_rounding(logits, folder, folders)


def test_a_row_ignores_its_company_and_a_base_row_the_adapters(adapted, isa):
    folder, folders = adapted("gemma4")
    decoder = load(folder, isa, adapters=folders)
    logits = logits_of(decoder, SEQUENCES, 0, adapters=ADAPTERS)
    assert_within_bfloat16_rounding(logits, folder, folders)
    assert_identical(logits, logits_of(decoder, SEQUENCES, 1, adapters=ADAPTERS))
    assert_identical(logits[3:4], logits_of(load(folder, isa), SEQUENCES[3:4], 2))

    tables = [range(9 * n, 9 * n + 9) for n in range(len(SEQUENCES))]
    spans = [Span(0, each, t, adapter=a) for each, t, a in zip(SEQUENCES, tables, ADAPTERS, strict=True)]
    some = [0, 5, 16, 17, 33, 34, 108, 109, 200, 238]
    expected = np.concatenate(logits)[some]
    assert_identical([decoder.forward(spans, some).numpy()], [expected])
    decoder.needed[::2, :2] = decoder.needed[1::2, 2:] = False
    found = decoder.forward(spans, some).numpy()
    assert_identical([found[::2, 128:], found[1::2, :128]], [expected[::2, 128:], expected[1::2, :128]])


@pytest.mark.slow
def test_shards_agree_with_peft(adapted):
    models = [adapted(family) for family in ("llama-biases", "llama-narrow", "phi3")]
    jobs = [(folder, BEST, SEQUENCES, (0, 1), folders, ADAPTERS) for folder, folders in models]
    for model, (first, second) in zip(models, run_sharded(2, jobs), strict=True):
        assert_within_bfloat16_rounding(first, *model)
        assert_identical(first, second)


@pytest.mark.parametrize("kind", ["act-order", "gguf", "int8"])
def test_over_quantized_weights(tmp_path, kind):
    source = save_tiny_model(tmp_path / "source", "llama2", intermediate_size=256)
    folders = [save_adapter(stock_model(source), tmp_path / f"{n}", **s) for n, s in enumerate(SETTINGS)]
    model, path = stock_model(source), source
    if kind == "act-order":
        weights = save_quantized(source, path := tmp_path / kind, Integers("gptq", group=32, act_order=True))
        model.load_state_dict(weights)
    elif kind == "gguf":
        save_gguf(source, path := tmp_path / "model.gguf", "Q8_0")
    decoder = load(path, BEST, 1, quantize="int8" if kind == "int8" else None, adapters=folders)
    logits = logits_of(decoder, SEQUENCES, 0, adapters=ADAPTERS)
    exact = peft_logits(model, folders, SEQUENCES, ADAPTERS)
    errors = [np.abs(ours - right).mean() for ours, right in zip(logits, exact, strict=True)]
    assert max(errors) < 2 * errors[ADAPTERS.index(0)] < 0.2
    assert_identical(logits, logits_of(decoder, SEQUENCES, 1, adapters=ADAPTERS))


def test_a_layer_that_no_kernel_adapts_is_refused(adapted, tmp_path):
    folder, _ = adapted("gemma4")
    save_adapter(stock_model(folder), tmp_path, target_modules=["embed_tokens_per_layer"])
    with pytest.raises(StartupError, match=r"can't adapt model\.embed_tokens_per_layer"):
        load(folder, BEST, adapters=[tmp_path])


def test_a_shared_expert_and_its_gate_agree_with_peft(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "qwen2moe")
    targets = ["o_proj", "shared_expert_gate", "shared_expert.down_proj"]
    folders = [save_adapter(stock_model(folder), tmp_path / name, target_modules=[name]) for name in targets]
    logits = logits_of(load(folder, BEST, 1, adapters=folders), SEQUENCES, 0, adapters=ADAPTERS)
    assert_within_bfloat16_rounding(logits, folder, folders)
