"""GGUF files from llama.cpp's own converter, against the tiny models that it was given."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from huggingface_hub import hf_hub_download
from tiny_models import STOCK_FAMILIES, save_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.config import read_config
from text_generation_server.models.hf.loading import load_model
from text_generation_server.models.tokenizer import load_tokenizer

ROOT = Path(__file__).parents[1]
SOURCE = Path(os.environ.get("HOSTS", ROOT / ".hosts")) / "llama_cpp/source/vendor/llama.cpp"
PROSE = (ROOT / "LICENSE").read_text()
VOCABULARY = 49152  # SmolLM2's, whose pre-tokenizer the converter knows


def save_tokenizer(folder, family):
    """Returns its way to encode."""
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


@pytest.mark.parametrize("family", [*STOCK_FAMILIES, "llama3", "qwen3", "mistral3"])
@torch.no_grad()
def test_a_converted_model_has_the_tokens_and_logits_of_the_original(family, tmp_path):
    folder, path = tmp_path / "original", tmp_path / "model.gguf"
    if family == "mistral3":  # the converter's name for the language half of Mistral Small 3.1
        config = (
            save_tiny_model(folder, "mistral", vocab_size=VOCABULARY, sliding_window=None) / "config.json"
        )
        config.write_text(config.read_text().replace("MistralForCausalLM", "Ministral3ForCausalLM"))
    else:
        save_tiny_model(folder, family, vocab_size=VOCABULARY)
    encode = save_tokenizer(folder, family)
    converter = [sys.executable, SOURCE / "convert_hf_to_gguf.py"]
    subprocess.run([*converter, folder, "--outtype", "f32", "--outfile", path], check=True, timeout=300)

    tokens = encode(text := "Each Contributor grants a licence to reproduce the Work. " * 12)
    assert load_tokenizer(path, VOCABULARY, False)[0].encode(text, add_special_tokens=False) == tokens
    loaded = load_model(read_config(path), RankGroup(0, 1, path), torch.device("cpu"), torch.float32)
    original = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for length in (40, 100):  # on either side of LongRoPE's change
        got, expected = (model(torch.tensor([tokens[:length]])).logits for model in (loaded, original))
        torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)
