"""Which of a model's files are fetched, and which are refused."""

import pytest
from huggingface_hub.utils import filter_repo_objects

from text_generation_launcher.model import download
from text_generation_proto.launch import StartupError


@pytest.fixture
def fetch_from_hub(monkeypatch, tmp_path):
    """Downloads a repository of empty files, and lists those that arrive."""

    def fetch(names):
        def snapshot(*_, allow_patterns, ignore_patterns, **__):
            for name in filter_repo_objects(
                names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
            ):
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).touch()
            return tmp_path

        monkeypatch.setattr(download, "snapshot_download", snapshot)
        folder, _ = download.ModelSource("a/b", None, None, True).download()
        return {str(path.relative_to(folder)) for path in folder.rglob("*.*")}

    return fetch


def test_of_subfolders_only_templates_are_fetched(fetch_from_hub):
    wanted = {"config.json", "model.safetensors", "additional_chat_templates/tool_use.jinja"}
    others = {"original/params.json", "fp8/model.safetensors", "onnx/model.onnx", "demo/app.py"}
    assert fetch_from_hub(wanted | others) == wanted


def test_an_adapter_on_the_hub_is_refused(fetch_from_hub):
    with pytest.raises(StartupError, match="LoRA adapter"):
        fetch_from_hub(["config.json", "model.safetensors", "adapter_config.json"])


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_folder_with_an_adapter_is_refused_before_its_config_is_read(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(StartupError, match=f"{name}.*merge"):
        download.ModelSource(str(tmp_path), None, None, False).config()
