"""Adapters on the transformers backend, against peft."""

import functools

import numpy as np
import pytest
import torch
from comparing import SEQUENCES
from decoding import logits_of, run_sharded
from playing import played_logits
from stock_decoding import load_stock
from tiny_adapters import peft_logits, save_adapter, stock_model
from transformers.models.llama import modeling_llama

from benchmarks.tiny_configs import save_tiny
from text_generation_proto.launch import StartupError
from text_generation_server.kernels import available_isas
from text_generation_server.models.decoder import Span

BEST = available_isas()[0]
TEXTS, ADAPTERS = (SEQUENCES[1], SEQUENCES[2], SEQUENCES[3][:40]), (2, 0, 1)
SETTINGS = (
    {"target_modules": r".*(attn|mlp|mamba)\.(c_\w+|\w*_proj\w*)", "r": 4, "rank_pattern": {r"1\..*": 7}},
    {"target_modules": ["embed_tokens", "wte", "wpe", "lm_head"], "use_rslora": True, "lora_alpha": 2},
)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = save_tiny(tmp_path_factory.mktemp(family), family)
        folders = [save_adapter(stock_model(folder), folder / f"{n}", **s) for n, s in enumerate(SETTINGS)]
        return folder, folders, peft_logits(stock_model(folder), folders, TEXTS, ADAPTERS)

    return save


def errors_of(logits, expected):
    """For each sequence, relative to the spread of its logits."""
    return [np.abs(ours - right).mean() / right.std() for ours, right in zip(logits, expected, strict=True)]


@pytest.mark.parametrize("family", ["gpt2", "phi", "gemma3", "bamba"])
def test_mixed_steps_agree_with_peft(adapted, family):
    folder, folders, expected = adapted(family)
    decoder = load_stock(folder, adapters=folders)
    assert max(errors_of(logits_of(decoder, TEXTS, 0, adapters=ADAPTERS), expected)) < 1e-4
    spans = [Span(0, TEXTS[n], range(3 * n, 3 * n + 3), slot=n, adapter=ADAPTERS[n]) for n in range(3)]
    some = [3, 15, 20, 72]
    np.testing.assert_allclose(decoder.forward(spans, some), np.concatenate(expected)[some], atol=1e-3)


@pytest.mark.parametrize("family", ["lfm2", pytest.param("qwen4_text", marks=pytest.mark.slow)])
def test_drafts_and_snapshots_keep_to_their_sequences_adapter(tmp_path, family):
    folder = save_tiny(tmp_path, family)
    adapter = save_adapter(stock_model(folder), folder / "0", target_modules="all-linear", r=4)
    decoder, adapters = load_stock(folder, adapters=[adapter]), {}
    plain = decoder.forward

    def forward(spans, wanted):
        """A sequence is known by its first block, and the first that runs gets the adapter."""
        return plain(
            [s._replace(adapter=adapters.setdefault(s.blocks[0], int(not adapters))) for s in spans], wanted
        )

    decoder.forward = forward
    logits = played_logits(decoder, [TEXTS[2]] * 2, seed=0)
    expected = peft_logits(stock_model(folder), [adapter], [TEXTS[2]] * 2, (0, 1))
    assert min(max(errors_of(each, expected)) for each in (logits, logits[::-1])) < 1e-4


@pytest.mark.parametrize(
    ("options", "bound"),
    [({"isa": BEST}, 0.02), ({"isa": BEST, "quantize": "int8"}, 0.05), ({"dtype": torch.float16}, 0.005)],
)
def test_other_products_differ_only_by_rounding(adapted, options, bound):
    folder, folders, expected = adapted("phi3")
    logits = logits_of(load_stock(folder, adapters=folders, **options), TEXTS, 0, adapters=ADAPTERS)
    assert max(errors_of(logits, expected)) < bound


@pytest.mark.slow
def test_shards_agree_with_peft(adapted):
    """Between them, the plans split rows, columns, inputs, embeddings and whole heads."""
    models = [adapted(family) for family in ("phi3", "gemma3", "gpt_oss", "minicpm5_moe")]
    jobs = [(folder, None, TEXTS, [0], folders, ADAPTERS) for folder, folders, _ in models]
    for (*_, expected), (logits,) in zip(models, run_sharded(2, jobs, load_stock), strict=True):
        assert max(errors_of(logits, expected)) < 1e-4


@pytest.mark.parametrize(
    ("down", "named"),
    [
        (lambda mlp, x: x @ mlp.down_proj.weight.T, "uses its weights without calling it"),
        (lambda mlp, x: x[..., : mlp.hidden_size], "never calls it"),
        (lambda mlp, x: mlp.down_proj(x.flip(1)).flip(1), "does not apply it to each token in turn"),
        (lambda mlp, x: mlp.down_proj(x.repeat(1, 2, 1))[:, : x.shape[1]], "to each token in turn"),
    ],
)
def test_a_layer_that_does_not_see_the_rows_of_the_step_is_refused(adapted, monkeypatch, down, named):
    folder, folders, _ = adapted("llama")

    def forward(mlp, x):
        return down(mlp, mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    with pytest.raises(StartupError, match=rf"^cannot serve the adapter '0': .*mlp\.down_proj.*{named}"):
        load_stock(folder, adapters=folders)
