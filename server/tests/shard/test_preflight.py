"""The checks that need no weights, on folders whose files of weights are empty."""

import json
import os
from dataclasses import replace

import pytest
import transformers
from tiny_gguf import save_gguf
from tiny_models import save_tiny_model
from tiny_vision import byte_tokenizer, save_tiny_vision_model

from text_generation_launcher.flags.parser import parse_flags
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_launcher.processes.settings import shard_settings
from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.models import footprint
from text_generation_server.models.backends import load_decoder, start_runtime
from text_generation_server.models.plan import plan_model
from text_generation_server.shard.preflight import _check, check_without_weights
from text_generation_server.shard.startup import load_shard

SMALL = {"num_hidden_layers": 2, "eos_token_id": 0}
# Llama 3.1 70B, which has 70,553,706,496 weights. Some kernels add a scale to every 256 of them.
LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    monkeypatch.setattr(footprint, "available_swap", lambda: 0)

    def set_to(gigabytes):
        monkeypatch.setattr(footprint, "available_memory", lambda: int(gigabytes * 1e9))

    set_to(10_000)
    return set_to


def preview(folder, kind, size=1, **config):
    transformers.AutoConfig.for_model(kind, **config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "model.safetensors").touch()
    os.truncate(folder / "model.safetensors", size)
    return folder


def settings_for(folder, flags="", **changes):
    parsed = parse_flags(
        ["--model-id", "m", "--shard-threads", "1", *flags.split()], {"CUDA_VISIBLE_DEVICES": ""}
    )
    return replace(shard_settings(parsed, "", 0, "", str(folder), None, ChatTemplates()), **changes)


@pytest.mark.parametrize(
    ("kind", "config", "flags", "message"),
    [
        ("t5", {}, "", "encoder-decoder"),
        ("distilbert", {}, "", "not a causal language model"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "", "'hqq' is not supported"),
        ("llama", {}, "--quantize awq", "this is none"),
        ("llama", {}, "--num-shard 33", "32 attention heads"),
        ("llama", {}, "--max-total-tokens 2049", "2048 positions"),
        ("gpt2", {}, "--backend fused", "this is gpt2"),
        ("gpt2", {}, "--rope-factor 2", "no RoPE"),
        ("gpt2", {}, "--num-shard 2", "gpt2 model: it has no tensor-parallel plan"),
        ("bloom", {}, "--max-total-tokens 99", "bloom model: .*attention interface"),
        ("gemma3_text", SMALL | {"use_bidirectional_attention": True}, "", "neither causal"),
        ("deepseek_v3", SMALL | {"first_k_dense_replace": 1}, "--kv-cache-dtype int8", "one even size"),
    ],
)
def test_refusals(tmp_path, kind, config, flags, message):
    with pytest.raises(StartupError, match=message):
        check_without_weights(settings_for(preview(tmp_path, kind, **config), flags))


@pytest.mark.parametrize("kind", ["llama", "mixtral", "llama4_text", "gpt2"])
def test_models_of_real_width_pass_without_their_weights(tmp_path, kind, caplog):
    caplog.set_level("DEBUG", "text_generation_server")
    _check(settings_for(preview(tmp_path, kind, **SMALL), "--backend transformers"))
    assert "can't be tried" not in caplog.text


def test_files_that_are_missing(tmp_path):
    settings = settings_for(preview(tmp_path, "llama", **SMALL))
    (tmp_path / "tokenizer.json").rename(tmp_path / "tekken.json")
    with pytest.raises(StartupError, match=r"only Mistral's tekken\.json; choose"):
        check_without_weights(settings)
    (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    with pytest.raises(StartupError, match=r"has no model\.safetensors"):
        check_without_weights(settings)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "1.safetensors"}}))
    with pytest.raises(StartupError, match=r"lacks 1\.safetensors"):
        check_without_weights(settings)


def test_a_model_that_takes_images_needs_its_processor(tmp_path):
    save_tiny_vision_model(tmp_path, "llava")
    _check(settings_for(tmp_path))
    for path in tmp_path.glob("*processor_config.json"):
        path.unlink()
    with pytest.raises(StartupError, match="image processor"):
        check_without_weights(settings_for(tmp_path))


@pytest.mark.parametrize(
    ("flags", "changes", "available", "message"),
    [
        (
            "",
            {},
            100,
            r"need 14[12].[12] GB of memory, and 100.0 GB are available; use --quantize int8 \(75.0 GB\)",
        ),
        ("", {}, 50, r"use --quantize int4 \(40.2 GB\), split it over more hosts"),
        ("--quantize int4", {}, 20, "need 40.2 GB"),
        (
            "--dtype float32",
            {},
            200,
            "need 278.0 GB.*leave --dtype out",
        ),  # less the table, which stays mapped
        ("--num-shard 4", {"local_shards": 1}, 30, "need 3(4.8|5.0) GB"),
    ],
)
def test_a_refusal_for_memory_has_both_sizes_and_a_way_out(
    tmp_path, memory, flags, changes, available, message
):
    memory(available)
    with pytest.raises(StartupError, match=message):
        check_without_weights(settings_for(preview(tmp_path, "llama", **LLAMA_70B), flags, **changes))


def test_only_the_language_half_counts_and_a_draft_model_too(tmp_path, memory):
    folder = preview(
        tmp_path / "model", "mistral3", text_config=LLAMA_70B | {"head_dim": 128}, tie_word_embeddings=False
    )
    memory(143)
    check_without_weights(settings_for(folder))
    with pytest.raises(StartupError, match=r"and its draft model need 18[12]\.[34] GB.*drop --draft-model"):
        check_without_weights(settings_for(folder, "--draft-model d", draft_folder=str(folder)))
    draft = preview(tmp_path / "draft", "t5")
    with pytest.raises(StartupError, match="--draft-model d: t5 is an encoder-decoder"):
        check_without_weights(settings_for(folder, "--draft-model d", draft_folder=str(draft)))


@pytest.mark.parametrize(
    ("scheme", "stored", "flags", "needed"),
    [
        ({"quant_method": "awq"}, 45, "", "40.6"),
        ({"quant_method": "gptq", "bits": 4}, 35, "", "35.0"),  # some of whose layers must have fewer bits
        ({"quant_method": "gptq", "bits": 8}, 90, "", "7(6.9|7.0)"),
        ({"quant_method": "awq"}, 39.8, "--dtype float16", "141.1"),  # widened
    ],
)
def test_quantized_files(tmp_path, memory, scheme, stored, flags, needed):
    memory(30)
    preview(tmp_path, "llama", int(stored * 1e9), **LLAMA_70B, quantization_config=scheme)
    with pytest.raises(StartupError, match=f"need {needed} GB"):
        check_without_weights(settings_for(tmp_path, flags))


@pytest.mark.parametrize("flags", ["", "--quantize int4", "--backend transformers --quantize int8"])
def test_the_estimate_is_just_below_what_a_decoder_holds(tmp_path, flags):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024, "num_attention_heads": 4}
    settings = settings_for(save_tiny_model(tmp_path, "llama3", **sizes), flags)
    config, backend, settings = plan = plan_model(settings, start_runtime(settings))
    held = load_decoder(backend, config, settings, RankGroup(0, 1, tmp_path)).weight_bytes
    assert 0.98 * held < footprint.weight_bytes(plan) < 1.005 * held  # the fused decoder leaves out its norms


def test_a_shard_checks_the_memory_before_it_reads_weights(tmp_path, memory):
    memory(20)
    with pytest.raises(StartupError, match=r"20\.0 GB are available"):
        load_shard(settings_for(preview(tmp_path, "llama", **LLAMA_70B)))


def test_a_gguf_file_is_offered_the_tags_that_fit(tmp_path, memory):
    folder = save_tiny_model(tmp_path / "model", "llama2", intermediate_size=256)
    save_gguf(folder, path := tmp_path / "m-Q8_0.gguf", "Q8_0")
    settings = settings_for(path, gguf_sizes={"Q2_K": 100_000, "Q4_0": 200_000, "F16": 900_000})
    memory(0.000_3)
    with pytest.raises(StartupError, match=r"use the tag Q4_0 \(.*\) or Q2_K \([^)]*\), split"):
        check_without_weights(settings)
    with pytest.raises(StartupError, match="Q8_0 already"):
        check_without_weights(replace(settings, quantize="int4"))
