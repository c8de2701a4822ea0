"""The fused decoder's recurrent layers."""

import json

import pytest
from comparing import SEQUENCES, assert_identical, assert_within_bfloat16_rounding
from decoding import MOST_DRAFTED, load, logits_of, run_sharded
from playing import played_logits
from safetensors.torch import load_file
from tiny_models import HYBRID_FAMILIES, save_tiny_model
from tiny_quantized import Fp8, Integers, save_quantized, stock_logits

from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import Span
from text_generation_server.models.fused.families import why_not_fused

BEST = available_isas()[0]
TOKENS = SEQUENCES[3]
PLAIN = {"granite4", "lfm2", "qwen3.5"}
# Heads of the real sizes. Three shards split each of the two key heads.
WIDE = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "hidden_size": 128, "intermediate_size": 128}
WIDE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
VARIANTS = {family: (family, {}) for family in HYBRID_FAMILIES} | {
    "granite4-rope": ("granite4", {"position_embedding_type": "rope", "mamba_conv_bias": False}),
    "qwen3.5-wide": ("qwen3.5", WIDE),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: save_tiny_model(tmp_path_factory.mktemp(name), family, **overrides)
        for name, (family, overrides) in VARIANTS.items()
    }


def check_model(folder, isa):
    decoder, sequences = load(folder, isa), SEQUENCES[:4]
    logits = logits_of(decoder, sequences, seed=0)
    assert_within_bfloat16_rounding(logits, folder, sequences)
    for seed in range(3 if isa == BEST else 1):
        assert_identical(logits, played_logits(decoder, sequences, seed))
    some = [0, 5, 6, 16, 74]
    assert_identical([logits[-1][some]], [decoder.forward([Span(0, sequences[-1], range(5))], some).numpy()])


@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - PLAIN))
def test_logits_agree_with_transformers_however_they_were_chunked_drafted_or_restored(models, variant):
    check_model(models[variant], BEST)


@pytest.mark.parametrize("family", sorted(PLAIN))
def test_each_kind_of_layer_does_so_on_each_instruction_set(models, family, isa):
    check_model(models[family], isa)


def test_shards_agree_with_transformers_and_ignore_chunking(models):
    jobs = [(folder, BEST, SEQUENCES[:4], (0, 1)) for folder in models.values()]
    for folder, (first, second) in zip(models.values(), run_sharded(3, jobs), strict=True):
        assert_within_bfloat16_rounding(first, folder, SEQUENCES[:4])
        assert_identical(first, second)


def assert_near_rounding(decoder, plain, weights, bits):
    """To transformers' error when its weights are rounded in blocks. The kernels round activations too."""
    rounding = Integers("gptq", bits, group=32, symmetric=True)
    rounded = {name: rounding(each)[1] if each.ndim == 2 else each for name, each in weights.items()}
    exact, (logits,) = stock_logits(plain, weights, TOKENS), logits_of(decoder, [TOKENS], 0)
    assert (logits - exact).std() < 2 * (stock_logits(plain, rounded, TOKENS) - exact).std()
    assert_identical([logits], played_logits(decoder, [TOKENS], 0))


@pytest.mark.parametrize(("variant", "bits"), [("granite4", 8), ("lfm2", 4), ("qwen3.5-wide", 8)])
def test_quantizing_errs_as_rounding_does(models, variant, bits):
    plain = models[variant]
    weights = {name: each.float() for name, each in load_file(plain / "model.safetensors").items()}
    assert_near_rounding(load(plain, BEST, quantize=f"int{bits}"), plain, weights, bits)


@pytest.mark.parametrize(
    ("quantizer", "exceptions"),
    [
        (Integers("awq"), {"in_proj_a": None, "in_proj_b": None}),
        (Integers("gptq", group=32, act_order=True), {"in_proj_a": None, "in_proj_b": None}),
        (Fp8("block"), {}),
    ],
    ids=["awq", "gptq", "fp8"],
)
def test_quantized_checkpoints_give_their_weights_logits(models, tmp_path, quantizer, exceptions):
    weights = save_quantized(plain := models["qwen3.5-wide"], tmp_path, quantizer, exceptions)
    assert_near_rounding(load(tmp_path, BEST), plain, weights, 8)


def span(**fields):
    return Span(20, [1, 2, 3], [0, 1], **fields)


@pytest.mark.parametrize(
    ("spans", "complaint"),
    [
        ([span(slot=-1)], "no such slot"),
        ([span(restore=10**6)], "no such slot"),
        ([span(snapshots=[(21, 10**6)])], "no such slot"),
        ([span(), span()], "writes a slot twice"),
        ([span(snapshots=[(21, 1)]), span(slot=1)], "writes a slot twice"),
        ([span(), span(slot=1, restore=0)], "restores from a slot that it writes"),
        ([span(snapshots=[(17, 1)], accepted=2)], "outside its span"),
        ([span(snapshots=[(23, 1)], drafted=1)], "outside its span"),
        ([span(accepted=1, drafted=5)], "fewer tokens than drafts"),
        ([span(accepted=-1)], "fewer tokens than drafts"),
        ([Span(1, [1], [0], accepted=2)], "fewer tokens than drafts"),
        ([span(accepted=MOST_DRAFTED + 1)], "no room"),
        ([span(accepted=MOST_DRAFTED, drafted=MOST_DRAFTED + 1)], "no room"),
    ],
)
def test_a_step_that_would_misuse_slots_is_refused(models, spans, complaint):
    with pytest.raises(ValueError, match=complaint):
        load(models["lfm2"], BEST, threads=1).forward(spans, [])


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("granite4", {"mamba_n_groups": 2}, "mamba_n_groups"),
        ("granite4", {"time_step_limit": [0.1, 1.0]}, "time_step_limit"),
        ("qwen3.5", {"hidden_act": "gelu_new"}, "gelu_new"),
        ("qwen3.5", {"linear_num_value_heads": 4}, "4 value heads"),
    ],
)
def test_what_the_kernels_cannot_compute_is_named(models, tmp_path, family, change, named):
    config = json.loads((models[family] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    assert named in why_not_fused(read_config(tmp_path))
