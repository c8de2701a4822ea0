"""The fused decoder against transformers, and against itself in other company."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from comparing import SEQUENCES, assert_identical, assert_within_bfloat16_rounding, divergence_of
from decoding import BLOCKS, STEP_TOKENS, load, logits_of, make_runtime, run_sharded
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tiny_models import BASE, FAMILIES, save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import available_isas
from text_generation_server.models.config import ModelConfig, read_config
from text_generation_server.models.decoder import BLOCK_TOKENS, Span
from text_generation_server.models.fused.decoder import FusedDecoder
from text_generation_server.models.fused.families import read_architecture
from text_generation_server.models.fused.sharding import Shard

BEST = available_isas()[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_tiny_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(scope="module")
def smollm():
    patterns = ["*.json", "*.safetensors", "*.txt"]
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    text = (
        "The lighthouse keeper climbed the 114 steps each evening, trimmed the wick, and wrote down the "
        "wind, the ships that passed and the oil that was left. In March the supply boat came late."
    )
    tokens = tuple(AutoTokenizer.from_pretrained(folder).encode(text))
    return folder, (tokens, tokens[5:23])


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree_with_transformers(models, family, isa):
    logits = logits_of(load(models[family], isa), SEQUENCES, seed=0)
    assert_within_bfloat16_rounding(logits, models[family], SEQUENCES)


def test_smollm_agrees_with_transformers(smollm, isa):
    folder, sequences = smollm
    assert_within_bfloat16_rounding(logits_of(load(folder, isa), sequences, seed=0), folder, sequences)


def test_quantized_logits_stay_close_and_ignore_their_company(smollm, models, isa):
    folder, sequences = smollm
    divergence = divergence_of(load(folder, isa, quantize="int8"), folder, sequences)
    assert 0 < divergence < 0.01  # in nats, so about 1% of perplexity
    for quantize in ("int8", "int4"):
        decoder = load(models["qwen2"], isa, quantize=quantize)
        assert_identical(logits_of(decoder, SEQUENCES, seed=0), logits_of(decoder, SEQUENCES, seed=1))


def test_an_8_bit_cache_is_small_and_stays_close(smollm):
    plain, narrow = (load(smollm[0], BEST, int8_cache=each) for each in (False, True))
    assert sum(narrow.capacity.sizes) < 0.56 * sum(plain.capacity.sizes)
    assert divergence_of(plain, *smollm) < divergence_of(narrow, *smollm) < 0.002


def test_an_8_bit_cache_bears_a_large_key_bias_and_ignores_its_company(tmp_path, isa):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    path = save_tiny_model(tmp_path, "qwen2", head_dim=64, rope_parameters=rope) / "model.safetensors"
    weights = load_file(path)
    for name in filter(lambda name: name.endswith("k_proj.bias"), weights):
        weights[name].view(-1, 64)[:, [28, 31, 62]] = torch.tensor([120, -300, 200]).bfloat16()
    save_file(weights, path)
    decoder = load(tmp_path, isa, int8_cache=True)
    assert divergence_of(decoder, tmp_path, SEQUENCES) < 0.001
    assert_identical(logits_of(decoder, SEQUENCES, seed=0), logits_of(decoder, SEQUENCES, seed=1))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_shards_agree_with_transformers_and_ignore_chunking(models, smollm, ranks):
    jobs = [(folder, isa, SEQUENCES, (0, 1)) for folder in models.values() for isa in available_isas()]
    jobs.append((smollm[0], BEST, smollm[1], (0, 1)))
    for (folder, _, sequences, _), (first, second) in zip(jobs, run_sharded(ranks, jobs), strict=True):
        assert_within_bfloat16_rounding(first, folder, sequences)
        assert_identical(first, second)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_ignore_neighbours_chunks_blocks_and_threads(models, family, isa):
    decoder = load(models[family], isa, threads=1)
    alone = [decoder.forward([Span(0, s, range(9))], range(len(s))).numpy().copy() for s in SEQUENCES]
    crowded = load(models[family], isa, threads=3)
    for seed, longest_chunk in enumerate([1, 7, 50]):
        assert_identical(alone, logits_of(crowded, SEQUENCES, seed, longest_chunk))
    some = [0, 5, 64, 129]
    assert_identical([alone[-1][some]], [crowded.forward([Span(0, SEQUENCES[-1], range(9))], some).numpy()])


@pytest.mark.parametrize(("window", "head_dim"), [(None, 20), (21, 80), (300, 34)])
def test_sequences_of_several_attention_chunks(tmp_path, isa, window, head_dim):
    """Attention rounds its weights 256 tokens at a time, and a window may start anywhere among those."""
    shape = {"num_hidden_layers": 2, "max_position_embeddings": 1024, "head_dim": head_dim}
    folder = save_tiny_model(tmp_path, "mistral", sliding_window=window, **shape)
    sequences = tuple(tuple(random.Random(length).choices(range(100), k=length)) for length in (700, 257))
    decoder = load(folder, isa, threads=1)
    logits = logits_of(decoder, sequences, seed=0, longest_chunk=128)
    assert_within_bfloat16_rounding(logits, folder, sequences)
    for layer in decoder.cache.layout.names:
        decoder.cache.layer(layer)[:] = 0xFFFFFFFF  # NaN
    assert_identical(logits, logits_of(decoder, sequences, seed=1, longest_chunk=5))


def test_even_attention_to_equal_values_does_not_overflow(tmp_path, isa):
    """With keys of zero and one token repeated, every product in a chunk has the same sign."""
    path = save_tiny_model(tmp_path, "llama2", max_position_embeddings=1024) / "model.safetensors"
    save_file({name: value * ("k_proj" not in name) for name, value in load_file(path).items()}, path)
    sequences = ((7,) * 530,)
    logits = logits_of(load(tmp_path, isa, threads=1), sequences, seed=0, longest_chunk=256)
    assert_within_bfloat16_rounding(logits, tmp_path, sequences)


def test_logits_that_are_needed_do_not_depend_on_the_others(models, isa):
    decoder, step = load(models["llama2"], isa), ([Span(0, SEQUENCES[3], range(5))], range(3, 75, 2))
    everything = decoder.forward(*step).numpy().copy()
    for partition in (0.05, 0.5, 0.95):
        decoder.forward(*step).fill_(np.nan)
        decoder.needed[:] = np.random.default_rng(0).random(decoder.needed.shape) < partition
        decoder.needed[:, 2] = False
        logits = decoder.forward(*step).numpy()
        needed = decoder.needed.repeat(64, axis=1)[: len(logits), : logits.shape[1]]
        assert_identical([everything[needed]], [logits[needed]])
        assert np.isnan(logits[:, 128:192]).all()


def test_what_a_block_held_before_does_not_matter(models, isa):
    decoder = load(models["mistral"], isa)
    clean = logits_of(decoder, SEQUENCES, seed=0)
    for layer in decoder.cache.layout.names:
        decoder.cache.layer(layer)[:] = 0xFFFFFFFF  # NaN
    assert_identical(clean, logits_of(decoder, SEQUENCES, seed=0))


@pytest.mark.parametrize(
    ("spans", "wanted"),
    [
        ([Span(0, [1] * 17, [0])], []),
        ([Span(0, [1], [64])], []),
        ([Span(0, [1], [-1])], []),
        ([Span(0, [1] * 257, range(17))], []),
        ([Span(0, [1, 2], [0])], [2]),
        ([Span(0, [1, 2], [0])], [1, 0]),
    ],
)
def test_a_step_that_would_leave_the_buffers_is_refused(models, spans, wanted):
    with pytest.raises(ValueError):
        load(models["llama2"], BEST).forward(spans, wanted)


def test_ranks_share_out_the_model():
    for ranks in range(1, 10):
        shards = [Shard(rank, ranks) for rank in range(ranks)]
        assert [head for shard in shards for head in shard.heads(9, 3).queries] == list(range(9))
        for total in (37, 1536, 49152):
            assert [column for shard in shards for column in shard.columns(total)] == list(range(total))
    assert [Shard(rank, 2).heads(9, 3)[1:] for rank in (0, 1)] == [(range(2), (3, 1)), (range(1, 3), (2, 3))]
    with pytest.raises(StartupError, match="9 attention heads"):
        Shard(0, 10).heads(9, 3)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"intermediate_size": 64}, "shape"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps"),
        ({"attention_bias": True}, "lacks"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, change, named):
    config = save_tiny_model(tmp_path, "llama2") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=named):
        load(tmp_path, BEST)


@pytest.mark.parametrize("longest", [40, 700])
@pytest.mark.parametrize("family", [*FAMILIES, "dynamic", "longrope"])
def test_the_architecture_is_that_of_the_stock_model(tmp_path, family, longest):
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 64}
    rope = {"rope_type": family, "rope_theta": 1e4, "factor": 4.0} | (factors if family == "longrope" else {})
    kind, settings = FAMILIES.get(family, ("qwen3", {"rope_parameters": rope, "head_dim": 16}))
    config = AutoConfig.for_model(kind, **BASE | {"attention_bias": True, "mlp_bias": True} | settings)
    model = read_architecture(ModelConfig(tmp_path, config, False, longest, longest))
    stock = AutoModelForCausalLM.from_config(config)
    assert model.shapes == {name: value.shape for name, value in stock.state_dict().items()}
    (rotary := stock.model.rotary_emb)(torch.empty(0), torch.tensor([[longest - 1]]))
    rope = model.sublayers[0].block.rope
    assert rope.frequencies == pytest.approx(rotary.inv_freq.tolist(), rel=1e-6)
    assert rope.scale == rotary.attention_scaling


def test_a_fused_shard_does_without_the_model_classes_of_transformers(models):
    """They bring torch's compiler, which takes over 100 MB."""
    program = """
import pathlib, sys, decoding, text_generation_server.shard.serve
decoding.load(pathlib.Path(sys.argv[1]), sys.argv[2])
print(sys.modules.keys() & {"transformers.modeling_utils", "torch._dynamo"})
"""
    command, tests = [sys.executable, "-c", program, models["llama3"], BEST], Path(__file__).parents[1]
    assert subprocess.check_output(command, cwd=tests, text=True, timeout=120) == "set()\n"


@pytest.mark.parametrize("family", ["llama2", "qwen2"])
def test_a_rope_factor_agrees_with_transformers_beyond_the_trained_length(tmp_path, family):
    plain = save_tiny_model(tmp_path / "plain", family, max_position_embeddings=52)
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.5}
    scaled = save_tiny_model(tmp_path / "scaled", family, rope_parameters=rope)
    model = read_architecture(read_config(plain, rope_scaling="linear", rope_factor=2.5))
    assert model.max_positions == 130
    budgets = {"step_tokens": STEP_TOKENS, "cache_tokens": BLOCKS * BLOCK_TOKENS}
    decoder = FusedDecoder(plain, model, make_runtime(BEST), RankGroup(0, 1, plain), **budgets)
    assert_within_bfloat16_rounding(logits_of(decoder, SEQUENCES, seed=0), scaled, SEQUENCES)


@pytest.mark.parametrize(("family", "own"), [("llama3", "llama3"), ("qwen3", "yarn")])
def test_a_rope_factor_may_not_undo_the_scaling_that_a_model_was_trained_with(models, family, own):
    with pytest.raises(StartupError, match=f"--rope-factor.*{own}"):
        read_config(models[family], rope_scaling="linear", rope_factor=2)


def test_a_truncated_checkpoint_is_refused(tmp_path):
    path = save_tiny_model(tmp_path, "llama2") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        load(tmp_path, BEST)


def test_a_float32_checkpoint_is_rounded(models, tmp_path):
    path = save_tiny_model(tmp_path, "qwen2") / "model.safetensors"
    save_file({name: value.float() for name, value in load_file(path).items()}, path)
    assert_identical(*(logits_of(load(folder, BEST), SEQUENCES, 0) for folder in (tmp_path, models["qwen2"])))


def test_a_saved_head_outranks_a_config_that_says_tied(tmp_path):
    config = save_tiny_model(tmp_path, "llama2") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert_within_bfloat16_rounding(logits_of(load(tmp_path, BEST), SEQUENCES, 0), tmp_path, SEQUENCES)
