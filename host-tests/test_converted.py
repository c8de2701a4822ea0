"""GGUF files from llama.cpp's own converter, against the tiny models that it was given."""

import json
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from decoding import load, logits_of
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tiny_models import YARN, save_tiny_model
from tokenizers.implementations import SentencePieceBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GemmaTokenizer

from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import available_isas
from text_generation_server.models.config import read_config
from text_generation_server.models.fused.families import why_not_fused
from text_generation_server.models.gguf.file import open_gguf
from text_generation_server.models.gguf.tokenizer import read_tokenizer
from text_generation_server.models.hf.loading import load_model
from text_generation_server.models.tokenizer import load_tokenizer

ROOT = Path(__file__).parents[1]
SOURCE = Path(os.environ.get("HOSTS", ROOT / ".hosts")) / "llama_cpp/source/vendor/llama.cpp"
PROSE = (ROOT / "LICENSE").read_text()
TEXT = "Each Contributor grants a licence to reproduce the Work. " * 12
BETWEEN_TEXTS = "\n__ggml_vocab_test__\n"
VOCABULARY = 49152  # SmolLM2's, whose pre-tokenizer the converter knows

AS_THEY_ARE = """
    falcon-h1 gemma2 gemma3 gemma4-experts gemma4-unified granite granitemoe granitemoeshared llama3
    ministral3 mixtral nemotron-h nemotron-h-moe olmo olmo2 olmo3 phi3 phi3-long qwen3 qwen3.5 qwen3.5-moe
    qwen3moe smollm3
"""
# The settings that GGUF has no place for are those of real models.
CASES = {family: {} for family in AS_THEY_ARE.split()} | {
    "bamba": {"attn_rotary_emb": 8},
    "gemma4": {"vocab_size_per_layer_input": VOCABULARY},
    "gpt-oss": {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
    "granite4": {"mamba_proj_bias": False},
    "granite4-moe": {"mamba_proj_bias": False},
    "lfm2": {"conv_bias": False},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "mistral": {"sliding_window": None},
    "olmoe": {"clip_qkv": None},
    "qwen2moe": {"mlp_only_layers": []},
    "qwen3-next": {"mlp_only_layers": []},
}
# In config.json, what the converter wants to find.
RESPELT = {
    "gemma4-unified": {"Gemma4UnifiedForCausalLM": "Gemma4ForCausalLM"},
    "granite4": {"full_attention": "attention"},
    "granite4-moe": {"full_attention": "attention"},
    "mistral": {"MistralForCausalLM": "Ministral3ForCausalLM"},  # as the language half of Mistral Small 3.1
    "nemotron-h": {"nemotron_h": "unknown", "num_experts_per_tok": "unknown"},  # or it assumes experts
    "qwen3.5-moe": {"qwen3_5_moe_text": "qwen3_5_text"},  # or it is given another pre-tokenizer
}


@pytest.fixture(scope="module")
def convert():
    command = [sys.executable, Path(__file__).with_name("converter.py"), SOURCE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as converter:

        def convert(folder, path, *flags):
            arguments = [str(folder), "--outtype", "f32", "--outfile", str(path), *flags]
            print(json.dumps(arguments), file=converter.stdin, flush=True)
            assert converter.stdout.readline() == "0\n"

        yield convert


def save_tokenizer(folder, family):
    """Returns its way to encode."""
    if family.startswith("gemma4"):
        (trained := SentencePieceBPETokenizer()).train_from_iterator([PROSE], 500, show_progress=False)
        learnt = json.loads(trained.to_str())["model"]
        words = ["<pad>", "<eos>", "<bos>", "<mask>", *learnt["vocab"], *(f"<0x{b:02X}>" for b in range(256))]
        words += [f"<unused{index}>" for index in range(len(words), VOCABULARY)]
        merges = list(map(tuple, learnt["merges"]))
        tokenizer = GemmaTokenizer({word: index for index, word in enumerate(words)}, merges)
        tokenizer.save_pretrained(folder)
        return tokenizer.encode
    if not family.startswith(("gemma", "phi3", "mixtral")):
        (tokenizer := AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")).save_pretrained(
            folder
        )
        path = folder / "tokenizer.json"  # transformers drops the step that cuts out digits
        path.write_bytes(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", path.name)).read_bytes())
        return tokenizer.encode
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        add_dummy_prefix=not family.startswith("gemma"),
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode


def add_spare_tensors(folder, family):
    """Those that real checkpoints have, and transformers skips."""
    if not family.startswith(("qwen3.5", "qwen3-next")) and family != "gemma4":
        return
    tensors = load_file(path := folder / "model.safetensors")
    if family != "gemma4":  # a layer that drafts
        spare = {
            k.replace("model.layers.1", "mtp.layers.0"): v for k, v in tensors.items() if "layers.1" in k
        }
        spare["mtp.fc.weight"] = torch.ones(96, 192)
    else:  # the keys of a layer that uses another's
        spare = {k.replace(".2.", ".4."): v for k, v in tensors.items() if ".2.self_attn.k_" in k}
    save_file(tensors | {name: value.clone() for name, value in spare.items()}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "flags"),
    [(family, "") for family in sorted(CASES)]
    + [("qwen3.5-moe", "--fuse-qkv --fuse-gate-up-exps"), ("llama3", "--fuse-qkv")],
)
@torch.no_grad()
def test_a_converted_model_has_the_tokens_and_logits_of_the_original(convert, family, flags, tmp_path):
    folder, path = tmp_path / "original", tmp_path / "model.gguf"
    config = save_tiny_model(folder, family, vocab_size=VOCABULARY, **CASES[family]) / "config.json"
    add_spare_tensors(folder, family)
    tokens, settings = save_tokenizer(folder, family)(TEXT), config.read_text()
    config.write_text(re.sub(r"\w+", lambda word: RESPELT.get(family, {}).get(word[0], word[0]), settings))
    convert(folder, path, *flags.split())
    config.write_text(settings)

    assert load_tokenizer(path, VOCABULARY, False)[0].encode(TEXT, add_special_tokens=False) == tokens
    loaded = load_model(read_config(path), RankGroup(0, 1, path), torch.device("cpu"), torch.float32)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for model in (loaded, original):
        model.set_experts_implementation("eager")  # the default takes only some widths
    for length in (40, 100):  # on either side of LongRoPE's change
        inputs = torch.tensor([tokens[:length]])
        got, expected = (model(inputs, use_cache=False).logits for model in (loaded, original))
        torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)

    if not why_not_fused(read_config(folder)):
        decoders = (load(model, available_isas()[0], threads=1) for model in (path, folder))
        got, expected = (logits_of(decoder, [tokens[:100]], seed=0)[0] for decoder in decoders)
        assert np.abs(got - expected).max() < 0.05


@pytest.mark.parametrize("name", ["gemma-4", "qwen35"])
def test_text_is_cut_as_in_llama_cpps_own_tests(name):
    path = SOURCE / f"models/ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(BETWEEN_TEXTS).split(BETWEEN_TEXTS)
    tokenizer, _ = read_tokenizer(open_gguf(path))
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        if unicodedata.is_normalized("NFC", text):  # Qwen's own tokenizer composes the rest, as we do
            assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))
