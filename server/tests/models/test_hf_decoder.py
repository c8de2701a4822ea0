"""The transformers backend against transformers itself, on tiny random models."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from benchmarks.model_sweep import ROUNDING, errors_of, kernel_error, load, try_sharded
from benchmarks.tiny_configs import save_tiny
from text_generation_proto.launch import StartupError
from text_generation_server.models.decoder import Embedded, Span
from text_generation_server.models.hf.warmup_check import agree

PLANNED = ["gpt_neox", "gemma2", "gemma3_text", "gemma3", "phi3", "olmo2", "granite", "mixtral", "gpt_oss"]
PLANNED += ["deepseek_v3", "qwen2_moe"]
FAMILIES = ["gpt2", "opt", "diffllama", "phimoe", *PLANNED]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("hf")
    return lambda name: root / name if (root / name).exists() else save_tiny(root / name, name)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_agree_with_transformers(tiny, family):
    folder = tiny(family)
    assert errors_of(load(folder, dtype=torch.float32, native=False), folder).max() < 1e-4
    assert kernel_error(folder) < ROUNDING


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"dtype": torch.float16, "native": False}, 0.01),
        ({"dtype": torch.bfloat16, "native": False}, 0.05),
    ],
)
def test_other_types_differ_only_by_rounding(tiny, settings, bound):
    assert 1e-4 < errors_of(load(tiny("olmo2"), **settings), tiny("olmo2")).max() < bound


def test_8_bit_weights_and_activations_add_little_to_the_kernels_rounding(tiny):
    folder = tiny("olmo2")
    plain, quantized = (errors_of(load(folder, quantize=each), folder).max() for each in (None, "int8"))
    assert plain < quantized < plain + 0.05 * 2**0.5  # each of the two gives 0.05 at most


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_oss"])
def test_an_8_bit_cache_adds_little_to_the_kernels_rounding(tiny, family):
    plain, narrow = (errors_of(load(tiny(family), int8_cache=each), tiny(family)) for each in (False, True))
    assert not torch.equal(plain, narrow)
    assert narrow.median() < plain.median() + 0.03


def test_an_8_bit_cache_is_refused_where_torch_attends(tmp_path):
    with pytest.raises(StartupError, match="one even size; use --kv-cache-dtype auto"):
        load(save_tiny(tmp_path, "deepseek_v3", v_head_dim=12), int8_cache=True)


def test_two_shards_agree_with_transformers_or_say_why_not(tiny, tmp_path):
    refused = {
        "no tensor-parallel plan": tiny("gpt2"),
        "whose mean it needs": save_tiny(tmp_path / "mean", "gemma3n_text"),
        "in one tensor": tiny("hrm_text"),
        "1 KV heads can't be shared": save_tiny(tmp_path / "heads", "llama", num_key_value_heads=1),
        "3 experts can't be shared": save_tiny(tmp_path / "experts", "mixtral", num_local_experts=3),
    }
    uneven = save_tiny(tmp_path / "biases", "llama", intermediate_size=97, attention_bias=True, mlp_bias=True)
    results = try_sharded([*refused.values(), uneven, *map(tiny, PLANNED)])
    for reason, result in zip(refused, results, strict=False):
        assert reason in result
    for family, result in zip(["llama", *PLANNED], results[len(refused) :], strict=True):
        assert isinstance(result, float) and result < ROUNDING, (family, result)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("minimax", "recurrent"),
        ("bloom", "attention interface"),
        ("roberta", "other logits than with its own"),
    ],
)
def test_an_architecture_that_would_run_wrongly_is_refused(tmp_path, family, reason):
    with pytest.raises(StartupError, match=f"{family} model: .*{reason}"):
        load(save_tiny(tmp_path, family))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_warm_up_notices_a_layer_that_mixes_neighbouring_tokens(tiny, monkeypatch, dtype):
    plain = modeling_llama.LlamaMLP.forward

    def shifted(self, x):
        return plain(self, x + torch.nn.functional.pad(x, (0, 0, 1, -1)))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", shifted)
    with pytest.raises(StartupError, match="two requests in one step"):
        load(tiny("llama"), dtype=dtype, native=False)


def test_a_window_longer_than_the_warm_up_is_found_in_the_mask(tmp_path):
    save_tiny(tmp_path, "phimoe", sliding_window=40)  # which does not pass it to its attention
    assert errors_of(load(tmp_path, dtype=torch.float32, native=False), tmp_path).max() < 1e-4


@pytest.mark.parametrize("chunk", [27, 5])
def test_llama_4_attends_in_chunks_and_is_tuned_by_position(tmp_path, chunk):
    layers = {"no_rope_layers": [1, 0], "layer_types": ["chunked_attention", "full_attention"]}
    tuning = {"attention_chunk_size": chunk, "floor_scale": 4, "attn_scale": 0.5, "moe_layers": [1]}
    save_tiny(tmp_path, "llama4_text", num_hidden_layers=2, **layers, **tuning)
    assert errors_of(load(tmp_path, dtype=torch.float32, native=False), tmp_path).max() < 1e-4
    assert kernel_error(tmp_path) < ROUNDING


def test_weights_that_a_model_uses_outside_their_layer_stay_usable(tiny, monkeypatch):
    def direct(self, x):
        return self.down_proj(self.act_fn(x @ self.gate_proj.weight.T) * self.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", direct)
    assert errors_of(load(tiny("llama")), tiny("llama")).max() < ROUNDING


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_rope_scaling_is_that_of_transformers_at_the_longest_length(tmp_path, kind):
    save_tiny(tmp_path, "gpt_neox", max_position_embeddings=30)
    decoder = load(
        tmp_path, dtype=torch.float32, native=False, rope_scaling=kind, rope_factor=3, max_total_tokens=70
    )
    assert decoder.max_positions == 90
    config = AutoConfig.from_pretrained(tmp_path)
    config.rope_parameters |= {"rope_type": kind, "factor": 3.0}
    assert errors_of(decoder, tmp_path, config=config)[:70].max() < 1e-4  # the sequence of 70 tokens
    assert errors_of(decoder, tmp_path).max() > 0.01


def test_long_rope_does_not_follow_a_neighbour(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=40)
    errors = errors_of(load(tmp_path, dtype=torch.float32, native=False), tmp_path)
    assert errors[:70].max() < 1e-4  # although its first chunks lay below the 40 tokens


def test_given_embeddings_replace_those_of_their_tokens(tiny):
    decoder = load(tiny("granite"), dtype=torch.float32, native=False)
    table = load_file(tiny("granite") / "model.safetensors")["model.embed_tokens.weight"]
    expected = decoder.forward([Span(0, [5, 6, 7], [0])], [2]).clone()
    assert torch.equal(decoder.forward([Span(0, [5, 9, 7], [0])], [2], Embedded([1], table[6:7])), expected)
    assert not torch.equal(decoder.forward([Span(0, [5, 9, 7], [0])], [2]), expected)
    assert decoder.forward([Span(0, [5], [0])], []).shape == decoder.forward([], []).shape == (0, len(table))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"n_inner": 64}, "shape"),
        ({"n_layer": 5}, "lacks"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "vit"}, "not a causal"),
        ({"model_type": "new"}, "newer version"),
        ({"model_type": "new", "auto_map": {"AutoModelForCausalLM": "code.Model"}}, "--trust-remote-code"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, named):
    config = save_tiny(tmp_path, "gpt2") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=named):
        load(tmp_path)


def test_pickled_weights_are_not_read(tmp_path):
    path = save_tiny(tmp_path, "gpt2") / "model.safetensors"
    torch.save(load_file(path), tmp_path / "pytorch_model.bin")
    path.unlink()
    with pytest.raises(StartupError, match="safetensors"):
        load(tmp_path)


def test_a_model_whose_logits_overflow_is_refused(tmp_path):
    path = save_tiny(tmp_path, "gpt2") / "model.safetensors"
    save_file({name: value * 1000 for name, value in load_file(path).items()}, path)
    with pytest.raises(StartupError, match="--dtype"):
        assert errors_of(load(tmp_path, dtype=torch.float16, native=False), tmp_path).isfinite().all()


def test_attention_scores_beyond_the_range_of_float16_are_no_reason_to_refuse(tmp_path):
    path = save_tiny(tmp_path, "gpt2") / "model.safetensors"
    weights = load_file(path)
    weights["transformer.h.0.attn.c_attn.bias"][:128] = 200  # of the queries and keys
    save_file(weights, path)
    assert errors_of(load(tmp_path, dtype=torch.float16, native=False), tmp_path).isfinite().all()


def test_the_last_rounding_of_logits_far_from_zero_is_no_disagreement():
    logits = torch.randn(20, 1000, generator=torch.Generator().manual_seed(0)) - 200
    assert agree(logits.bfloat16().float(), logits, torch.bfloat16)
    assert not agree(logits.roll(1, 0), logits, torch.bfloat16)


@pytest.mark.parametrize(
    ("own", "kind", "factor"),
    [
        ({"rope_type": "linear"}, "linear", 2),
        ({"rope_type": "linear"}, "dynamic", 8),
        ({"rope_type": "dynamic", "alpha": 1000.0}, "linear", 8),
    ],
)
def test_rope_flags_may_not_undo_a_fixed_scaling(tmp_path, own, kind, factor):
    rope = {"rope_theta": 1e4, "factor": 4.0} | own
    AutoConfig.for_model("hunyuan_v1_dense", rope_parameters=rope).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="would undo"):
        load(tmp_path, rope_scaling=kind, rope_factor=factor)


def test_rope_flags_are_refused_where_there_is_no_single_rope(tiny):
    for family in ("gpt2", "gemma3_text"):
        with pytest.raises(StartupError, match="drop --rope-scaling"):
            load(tiny(family), rope_scaling="linear", rope_factor=2)
