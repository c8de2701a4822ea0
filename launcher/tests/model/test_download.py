"""Which of a model's files are fetched."""

import pytest
from huggingface_hub.utils import filter_repo_objects

from text_generation_launcher.model import download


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
