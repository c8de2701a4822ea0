"""What is refused before weights are fetched from a Hub on loopback. The server's tests have the reasons."""

import json
import shutil
import time

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from text_generation_launcher.flags.parser import parse_flags
from text_generation_launcher.model.chat_template import ChatTemplates
from text_generation_launcher.model.download import ModelSource
from text_generation_launcher.processes import fetch
from text_generation_proto.launch import StartupError

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
WEIGHTS = "model.safetensors"


@pytest.fixture
def repository(hub):
    alphabet = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({text: number for number, text in enumerate(alphabet)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    hub.files = ["config.json", "tokenizer.json", WEIGHTS, "consolidated.safetensors"]
    hub.contents = {
        "config.json": json.dumps(LLAMA | {"eos_token_id": 0}),
        "tokenizer.json": tokenizer.to_str(),
    }
    return hub


@pytest.fixture
def get(tmp_path):
    def get(*arguments, model="a/b"):
        flags = parse_flags(
            ["--model-id", model, *arguments], {"HUGGINGFACE_HUB_CACHE": str(tmp_path / "cache")}
        )
        return fetch.fetch_files(flags, str(tmp_path), 0, ChatTemplates())

    return get


def weights_asked_for(hub):
    return [path for path in hub.paths if path.endswith((".safetensors", ".bin"))]


def test_a_model_too_large_for_memory_is_not_downloaded(repository, get, tmp_path):
    repository.contents["config.json"] = json.dumps(LLAMA | {"intermediate_size": 10**9, "eos_token_id": 0})
    with pytest.raises(StartupError, match=r"need 12,\d+\.0 GB of memory, and [\d.,]+ GB are available"):
        get()
    assert not weights_asked_for(repository)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.slow
def test_a_model_that_passes_is_downloaded(repository, get):
    assert get("--draft-model", "a/c").draft
    assert repository.fetched[-2:] == [WEIGHTS, WEIGHTS] and repository.fetched.count(WEIGHTS) == 2


@pytest.mark.slow
def test_a_refusal_names_the_repository(repository, get):
    repository.files.remove("tokenizer.json")
    with pytest.raises(StartupError, match=r"tokenizer: a/b has no tokenizer\.json"):
        get()
    assert not weights_asked_for(repository)


@pytest.mark.slow
def test_an_adapters_config_is_checked_before_any_weights(repository, get):
    repository.files += ["adapter_config.json", "adapter_model.safetensors"]
    repository.contents["adapter_config.json"] = json.dumps({"peft_type": "LORA", "use_dora": True})
    with pytest.raises(StartupError, match="DoRA"):
        get()
    assert not weights_asked_for(repository)


def test_the_disk_must_have_room_for_the_draft_model_too(repository, get, monkeypatch, tmp_path):
    monkeypatch.setattr(fetch, "_check", lambda *_: None)
    repository.sizes[WEIGHTS] = shutil.disk_usage(tmp_path).free * 2 // 3
    with pytest.raises(StartupError, match=r"the download needs .* GB free; .*--huggingface-hub-cache"):
        get("--draft-model", "a/c")
    assert not weights_asked_for(repository)


def test_weights_on_disk_start_no_process_even_at_a_later_commit(repository, get, monkeypatch, tmp_path):
    ModelSource("a/b", None, str(tmp_path / "cache"), False).download()
    monkeypatch.delattr(fetch, "Child")
    assert get().sha == repository.commit
    repository.commit = "d1" * 20
    assert get().sha == repository.commit and repository.fetched.count(WEIGHTS) == 1


@pytest.mark.parametrize("model", ["a/b", "a/b:Q8_0"])
def test_a_model_on_disk_does_not_wait_for_a_hub_that_is_down(repository, get, monkeypatch, tmp_path, model):
    repository.files.append("m-Q8_0.gguf")
    path, _ = ModelSource(model, None, str(tmp_path / "cache"), False).download()
    monkeypatch.setattr(repository.RequestHandlerClass, "do_GET", lambda self: self.send_error(503))
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits to try again"))
    assert get(model=model).model == str(path)


def test_a_preview_has_the_weights_that_an_earlier_commit_brought(repository, tmp_path):
    ModelSource("a/b", None, str(tmp_path / "cache"), False).download()
    repository.commit = "d1" * 20
    repository.files.append("model-2.safetensors")
    source = ModelSource("a/b", None, str(tmp_path / "cache"), False)
    source.fetch_only(["config.json"])
    assert list(source.missing()) == ["model-2.safetensors"]
    found = source.preview(tmp_path / "preview").glob("*.safetensors")
    assert {path.name for path in found} == {WEIGHTS, "model-2.safetensors"}


def test_a_repository_in_mistrals_own_format_is_refused(hub, get):
    hub.files = ["params.json", "tekken.json", "consolidated.safetensors"]
    with pytest.raises(
        StartupError, match=r"no config\.json; give --model-id a model in transformers' format"
    ):
        get()
    assert not hub.fetched


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_gguf_files_header_is_read_alone(hub, tmp_path, has_ranges):
    writer = GGUFWriter(whole := tmp_path / "whole.gguf", "llama")
    writer.add_custom_alignment(64)
    writer.add_token_list([f"token {number} " * 20 for number in range(700)])
    writer.add_token_scores([0.5] * 700)
    writer.add_tensor("token_embd.weight", np.ones((1000, 1000), np.float32))
    writer.add_tensor("rope_freqs.weight", np.arange(9, dtype=np.float32))
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    hub.files, hub.has_ranges = ["m-F32.gguf", "Q4/m-Q4_0-00001-of-00002.gguf"], has_ranges
    hub.files.append(hub.files[1].replace("00001", "00002"))
    hub.contents["m-F32.gguf"] = whole.read_bytes()

    source = ModelSource("a/b:F32", None, str(tmp_path / "cache"), False)
    preview = GGUFReader(source.preview(tmp_path / "preview"))
    assert preview.fields["tokenizer.ggml.tokens"].contents(699) == "token 699 " * 20
    assert preview.tensors[1].data.tolist() == list(range(9)) and not preview.tensors[0].data[100:].any()
    assert not hub.fetched and (hub.ranged_bytes < 300_000 or not has_ranges)
    assert source.gguf_sizes() == {"Q4_0": 4}
