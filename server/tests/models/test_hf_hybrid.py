"""Models with convolution or recurrent layers on the transformers backend, against transformers itself."""

from collections import Counter

import numpy as np
import pytest
import torch
from comparing import SEQUENCES, reference
from decoding import logits_of
from playing import played_logits
from transformers import AutoConfig
from transformers.models.lfm2 import modeling_lfm2

from benchmarks.model_sweep import ROUNDING, errors_of, kernel_error, load, try_sharded
from benchmarks.tiny_configs import save_tiny
from text_generation_proto.launch import StartupError
from text_generation_server.models.decoder import Span
from text_generation_server.models.hf import states

QUICK = ["qwen3_5_text", "falcon_h1", "qwen4_moe_text"]
OTHERS = """qwen3_5_moe_text qwen3_next qwen4_text qwen4_exp_text lfm2 lfm2_moe lfm3 granitemoehybrid
    nemotron_h bamba jamba olmo_hybrid kimi_linear zamba zamba2 mamba mamba2""".split()  # noqa: SIM905


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrid")
    return lambda name: root / name if (root / name).exists() else save_tiny(root / name, name)


def exact(folder, **options):
    return load(folder, dtype=torch.float32, native=False, **options)


def assert_equal_logprobs(logits, folder, sequences, first=0):
    expected = torch.tensor(reference(folder, sequences, torch.float32))[first:].log_softmax(-1)
    torch.testing.assert_close(torch.as_tensor(logits).log_softmax(-1), expected, rtol=0, atol=1e-4)


def assert_plays_right(decoder, folder, sequences=SEQUENCES[:4], seed=0):
    assert_equal_logprobs(np.concatenate(played_logits(decoder, sequences, seed)), folder, sequences)


@pytest.mark.parametrize("family", [*QUICK, *map(slow, OTHERS)])
def test_chunks_drafts_and_shared_prefixes_give_the_logprobs_of_transformers(tiny, family):
    decoder = exact(folder := tiny(family))
    assert_plays_right(decoder, folder)

    first, other = SEQUENCES[3], SEQUENCES[3][:32] + SEQUENCES[2]
    decoder.forward([Span(0, first, [0, 1, 2, 3, 4], slot=0, snapshots=[(32, 1)])], [])
    logits = decoder.forward([Span(32, other[32:], [0, 1, 5, 6], slot=2, restore=1)], range(17))
    assert_equal_logprobs(logits, folder, (other,), first=32)


@pytest.mark.parametrize("family", [QUICK[0], *map(slow, [*QUICK[1:], *OTHERS])])
def test_on_the_kernels_they_differ_only_by_rounding(tiny, family):
    assert kernel_error(tiny(family)) < ROUNDING


@pytest.mark.parametrize("family", [slow(each) for each in (*QUICK, "jamba")])
def test_in_bfloat16_they_stay_as_close_as_transformers_does(tiny, family):
    folder, sequences = tiny(family), SEQUENCES[:4]
    right, rounded = (reference(folder, sequences, each) for each in (torch.float32, torch.bfloat16))
    ours = np.concatenate(played_logits(load(folder, native=False), sequences, seed=0))
    assert np.median(np.abs(ours - right)) < 1.25 * np.median(np.abs(rounded - right))


def test_a_step_that_is_too_large_for_one_scan_takes_several(tiny, monkeypatch):
    monkeypatch.setattr(states, "_SCAN_TOKENS", 9)
    monkeypatch.setitem(states._SCAN_BYTES, "cpu", 7000)  # two states
    assert_plays_right(exact(tiny("qwen3_5_text")), tiny("qwen3_5_text"), seed=1)


@pytest.mark.parametrize(("group", "budget"), [slow(3, 9), slow(1, 5), slow(20, 40)])
def test_an_indexers_groups_need_not_fit_the_blocks(tmp_path, group, budget):
    sizes = {"indexer_compress_ratio": group, "indexer_budget": budget}
    save_tiny(
        tmp_path,
        "qwen4_text",
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        **sizes,
    )
    assert_plays_right(exact(tmp_path), tmp_path, SEQUENCES[2:])


def test_an_indexers_ties_fall_the_same_way_in_any_chunks(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    decoder = exact(save_tiny(tmp_path, "qwen4_text", indexer_n_heads=1, indexer_budget=32, **layers))
    (whole,), (cut,) = (logits_of(decoder, SEQUENCES[3:4], 0, longest) for longest in (75, 5))
    np.testing.assert_allclose(whole, cut, atol=1e-4)


def test_each_linear_layer_runs_once_in_a_step_on_all_its_rows(tiny):
    decoder, calls = exact(tiny("falcon_h1")), Counter()
    linears = [module for module in decoder._model.modules() if isinstance(module, torch.nn.Linear)]
    for module in linears:
        module.register_forward_pre_hook(lambda called, inputs: calls.update([(called, inputs[0].shape[1])]))
    decoder.forward([Span(0, [5, 6, 7], [slot], slot=slot, drafted=2) for slot in range(3)], [])
    calls.clear()
    decoder.forward([Span(1 + n, [8] * (1 + n), [n], slot=n, accepted=n) for n in range(3)], range(6))
    assert calls == {(module, 6): 1 for module in linears}


@pytest.mark.slow
def test_two_shards_agree_with_transformers_or_say_why_not(tiny):
    families = ["mamba2", "qwen3_5_text", "qwen3_next", "qwen4_moe_text", "nemotron_h"]
    refusal, *errors = try_sharded(list(map(tiny, families)))
    assert "no tensor-parallel plan; use --num-shard 1" in refusal
    assert all(isinstance(error, float) and error < ROUNDING for error in errors), errors


@pytest.mark.slow
def test_dynamic_rope_suits_positions_that_have_three_axes(tmp_path):
    save_tiny(tmp_path, "qwen3_5_text", max_position_embeddings=30)
    decoder = exact(tmp_path, rope_scaling="dynamic", rope_factor=3, max_total_tokens=70)
    config = AutoConfig.from_pretrained(tmp_path)
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 3.0}
    assert errors_of(decoder, tmp_path, config=config)[:70].max() < 1e-4  # the sequence of 70 tokens


def test_an_8_bit_cache_is_refused_with_an_indexer(tiny):
    with pytest.raises(StartupError, match="indexer; use --kv-cache-dtype auto"):
        load(tiny("qwen4_moe_text"), int8_cache=True)


def test_the_warm_up_notices_a_convolution_that_goes_round_our_functions(tiny, monkeypatch):
    stock, ours = modeling_lfm2.causal_conv1d_fn, modeling_lfm2.causal_conv1d_forward

    def forward(conv, inputs, cache, layer, **options):
        return stock(inputs, conv.weight[:, 0]) if layer else ours(conv, inputs, cache, layer, **options)

    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_forward", forward)
    with pytest.raises(StartupError, match="lfm2 model: two requests in one step"):
        load(tiny("lfm2"))


@pytest.mark.parametrize("ignored", [{"drafted": 0, "accepted": 0}, {"restore": None}])
def test_the_warm_up_notices_a_state_that_does_not_go_back(tiny, monkeypatch, ignored):
    begin = states.StateStep.__init__

    def faulty(self, layers, spans, device):
        begin(self, layers, [span._replace(**ignored) for span in spans], device)

    monkeypatch.setattr(states.StateStep, "__init__", faulty)
    with pytest.raises(StartupError, match="a draft is taken back or a state restored"):
        load(tiny("lfm2"))
