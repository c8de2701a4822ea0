"""Which GGUF files a tag fetches from a Hub on loopback, and what is said when it names none."""

import pytest
from huggingface_hub import constants

from text_generation_launcher.model.download import ModelSource
from text_generation_proto.launch import StartupError

COMMIT = "c0" * 20
SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    *("README.md", "mmproj-F16.gguf", "m-BF16.gguf", "m.f16.gguf", "m-Q4_K_M.gguf", "m-Q6_K.gguf"),
    *("m-Q6_K_L.gguf", "m-Q4_0.gguf", "m-qat-Q4_0.gguf", "._m-Q4_K_M.gguf", *SPLIT),
]
CHOICES = "TAG is one of Q8_0, BF16, m-Q4_0.gguf, Q4_K_M, Q6_K, Q6_K_L, m-qat-Q4_0.gguf, f16$"


@pytest.fixture
def hub(hub):
    hub.files = FILES
    return hub


@pytest.fixture
def get(tmp_path):
    def get(model_id):
        source = ModelSource(str(model_id), None, str(tmp_path / "cache"), False)
        source.missing()
        return source.download()

    return get


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("q6_k", ["m-Q6_K.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("m-Q4_0.gguf", ["m-Q4_0.gguf"]),
        ("Q8_0", SPLIT),
        (SPLIT[1], SPLIT),
    ],
)
def test_a_tag_fetches_its_file_alone(hub, get, tag, files):
    path, commit = get(f"a/b:{tag}")
    assert (sorted(hub.fetched), commit) == (files, COMMIT)
    assert path.is_file() and str(path).endswith(f"{COMMIT}/{files[0]}")


def test_a_file_in_the_cache_is_served_offline(hub, get, monkeypatch):
    online = get("a/b:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get("a/b:Q8_0") == online
    with pytest.raises(StartupError, match="cannot get the model 'a/other'"):
        get("a/other:Q8_0")


@pytest.mark.parametrize(
    ("model_id", "beside", "message"),
    [
        ("a/b", [], f"holds GGUF files; use --model-id a/b:TAG, where {CHOICES}"),
        ("a/b", ["config.json"], f"holds GGUF files.*{CHOICES}"),
        ("a/b:Q4_K", [], f"no GGUF file for 'Q4_K'.*{CHOICES}"),
        ("a/b:Q4_0", [], "several files for 'Q4_0'.*one of m-Q4_0.gguf, m-qat-Q4_0.gguf$"),
    ],
)
def test_the_choices_are_listed(hub, get, model_id, beside, message):
    hub.files = FILES + beside
    with pytest.raises(StartupError, match=message):
        get(model_id)
    assert not hub.fetched


def test_files_on_disk(hub, get, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "Q8_0").mkdir()
    for name in [*FILES, "Q8_0/another.safetensors"]:
        (folder / name).touch()
    (link := tmp_path / "with:colon.gguf").symlink_to(folder / "m-BF16.gguf")
    assert get(link) == (link, None)
    assert get(f"{folder}:Q8_0") == (folder / SPLIT[0], None)
    with pytest.raises(StartupError, match=f"holds GGUF files.*{CHOICES}"):
        get(folder)
    for absent in (folder / "absent.gguf", "absent.gguf"):
        with pytest.raises(StartupError, match="there is no file"):
            get(absent)
    with pytest.raises(StartupError, match=r"no file 'models/absent\.gguf'.*no config"):
        hub.files = []
        get("models/absent.gguf")
