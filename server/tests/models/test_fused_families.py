"""The families beyond Llama's. test_fused_decoder.py has what they all share."""

import json
import shutil

import comparing
import pytest
from comparing import assert_identical, assert_within_bfloat16_rounding
from decoding import load, logits_of, run_sharded
from safetensors.torch import load_file, save_file
from tiny_models import DENSE_FAMILIES, EXPERT_FAMILIES, YARN, save_tiny_model

from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import Span
from text_generation_server.models.fused.families import why_not_fused

SEQUENCES = comparing.SEQUENCES[3:]  # for shorter ones, transformers takes LongRoPE's short factors
BEST = available_isas()[0]
FAMILIES = sorted(DENSE_FAMILIES | EXPERT_FAMILIES)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_tiny_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree_with_transformers_and_ignore_their_company(models, family, isa):
    decoder = load(models[family], isa, threads=1)
    logits = logits_of(decoder, SEQUENCES, seed=0)
    assert_within_bfloat16_rounding(logits, models[family], SEQUENCES)
    some = [0, 5, 6, 15, 16, 17, 64, 129]
    alone = decoder.forward([Span(0, SEQUENCES[-1], range(9))], some).numpy()
    assert_identical([logits[-1][some]], [alone])


def test_shards_agree_with_transformers_and_ignore_chunking(models):
    jobs = [(folder, BEST, SEQUENCES, (0, 1)) for folder in models.values()]
    for folder, (first, second) in zip(models.values(), run_sharded(2, jobs), strict=True):
        assert_within_bfloat16_rounding(first, folder, SEQUENCES)
        assert_identical(first, second)


def test_a_tied_model_may_be_saved_without_its_head(models, tmp_path):
    shutil.copytree(models["gemma2"], tmp_path, dirs_exist_ok=True)
    stored = load_file(path := tmp_path / "model.safetensors")
    save_file({name.removeprefix("model."): value for name, value in stored.items()}, path)
    assert_identical(
        *(logits_of(load(each, BEST), SEQUENCES[:1], 0) for each in (tmp_path, models["gemma2"]))
    )


def test_olmo_3s_rope_may_name_no_kind_of_layer(models, tmp_path):
    config = json.loads((models["olmo3"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": YARN}))
    assert read_config(tmp_path).text.rope_parameters == config["rope_parameters"]


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("gemma4", {"vocab_size_per_layer_input": 300}, "per-layer embedding"),
        ("gemma2", {"hidden_activation": "relu"}, "relu"),
        ("ministral3", {"rope_parameters": YARN}, "llama_4_scaling_beta"),
    ],
)
def test_what_the_kernels_cannot_compute_is_named(models, tmp_path, family, change, named):
    config = json.loads((models[family] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    assert named in why_not_fused(read_config(tmp_path))
