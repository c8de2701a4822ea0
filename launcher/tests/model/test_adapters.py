"""How adapters are named, which of their files are fetched, and what --model-id makes of one."""

import json
from pathlib import Path

import pytest
from huggingface_hub import constants

from text_generation_launcher.flags.parser import parse_flags
from text_generation_launcher.model.adapters import find_adapters
from text_generation_proto.launch import StartupError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    write("base", "config.json", "model.safetensors")


def write(folder, *empty, **config):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in empty:
        (Path(folder) / name).write_text("{}")
    if WEIGHTS in empty:
        (Path(folder) / CONFIG).write_text(json.dumps(config))
    return Path(folder).resolve()


def find(model="base", adapters=""):
    environment = {"MODEL_ID": model, "LORA_ADAPTERS": adapters, "HUGGINGFACE_HUB_CACHE": "cache"}
    return find_adapters(parse_flags([], environment))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("o/a, o/b@v1 ,", [("o/a", "o/a"), ("o/b", "o/b@v1")]),
        ("a = o/a@refs/pr/1,o/b=/data/b", [("a", "o/a@refs/pr/1"), ("o/b", "/data/b")]),
        ("a=runs/lr=0.1,/runs/lr=0.2@3", [("a", "runs/lr=0.1"), ("/runs/lr=0.2@3", "/runs/lr=0.2@3")]),
        ("my adapter=~/My Files/a", [("my adapter", "~/My Files/a")]),
    ],
)
def test_names(text, expected):
    flags = parse_flags(["--model-id", "m", "--lora-adapters", text, "--lora-adapters", "z=z"], {})
    assert flags.lora_adapters == [*expected, ("z", "z")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text, "not of the form") for text in ("=a", "a=", "@main", "a\tb=c")),
        *((text, "'a/b' is given twice") for text in ("a/b,a/b@main", "a/b=x,a/b=y")),
        *((f"{name}=x", f"'{name}' means the base") for name in ("o/m", "served", "tgi")),
    ],
)
def test_refused_names(text, message):
    with pytest.raises(StartupError, match=message):
        parse_flags(["--model-id", "o/m", "--served-model-name", "served", "--lora-adapters", text], {})


def test_folders():
    first, second = write("me@work/lr=0.1", WEIGHTS), write("b", CONFIG, "adapter_model.bin")
    found = find(adapters="z=~/me@work/lr=0.1, b")
    assert list(found.folders.items()) == [("z", str(first)), ("b", str(second))]
    assert found.model_folder("base", "private") == "base"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"a={name}", "neither a folder nor") for name in ("/absent", "~absent/a", "x/y/z", "o/a:main")),
        ("a=base@main", "has no revisions"),
        ("a=base/config.json", "is a file"),
        ("a=base", f"has no {CONFIG}"),
        ("a=bare", f"has no {WEIGHTS}"),
    ],
)
def test_refused_folders(text, message):
    write("bare", CONFIG)
    with pytest.raises(StartupError, match=f"--lora-adapters.*{message}"):
        find(adapters=text)


def test_only_the_adapters_own_files_are_fetched(hub, monkeypatch):
    hub.files = [CONFIG, WEIGHTS, "adapter_model.bin", "model.safetensors", f"checkpoint-5/{WEIGHTS}", "x.py"]
    online = find(adapters="a=o/a@v1")
    assert sorted(hub.fetched) == [CONFIG, WEIGHTS] and "/api/models/o/a/revision/v1" in hub.paths
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find(adapters="a=o/a@v1") == online
    with pytest.raises(StartupError, match="'o/absent'; check --lora-adapters"):
        find(adapters="o/absent")


def test_a_model_on_the_hub_may_be_an_adapter(hub):
    hub.files = ["config.json", "model.safetensors"]
    assert not find("o/m").folders and not hub.fetched
    hub.files = [CONFIG, WEIGHTS, "config.json", "tokenizer.json", "optimizer.pt"]
    hub.contents[CONFIG] = json.dumps({"base_model_name_or_path": "base"})
    found = find("o/a")
    assert (found.base.model_id, list(found.folders)) == ("base", ["o/a"])
    assert sorted(hub.fetched) == [CONFIG, WEIGHTS, "tokenizer.json"]


def test_the_base_has_the_revision_that_the_adapter_names(hub):
    write("a", WEIGHTS, base_model_name_or_path="o/m", revision="v2")
    write("b", WEIGHTS)
    found = find("a", "b")
    assert (found.base.model_id, found.base.revision, list(found.folders)) == ("o/m", "v2", ["b", "a"])


@pytest.mark.parametrize(
    ("base", "message"),
    [
        (None, "names no base model"),
        *((name, "no such folder") for name in ("/content/drive/m", "../m", "models/x/y", r"C:\m")),
        ("a", "holds an adapter too"),
        ("o/absent", "cannot get the model"),
    ],
)
def test_refused_bases(base, message, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write("a", WEIGHTS, base_model_name_or_path=base)
    with pytest.raises(StartupError, match=f"{message}.*--model-id BASE --lora-adapters NAME=a"):
        find("a")


def origins(found):
    folder = found.model_folder(str(found.base.download()[0]), str(write("private")))
    return {path.name: path.resolve().parent.name for path in Path(folder).iterdir()}


def test_an_adapter_beside_weights_applies_to_those():
    write("base", WEIGHTS, base_model_name_or_path="/elsewhere")
    assert list(find().folders) == ["base"]
    assert origins(find()) == {"config.json": "base", "model.safetensors": "base"}


def test_the_adapters_files_replace_those_of_its_base():
    write("base", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json")
    write("a", WEIGHTS, "config.json", "generation_config.json", base_model_name_or_path="base")
    found = origins(find("a"))
    assert found.pop("generation_config.json") == "a" and set(found.values()) == {"base"} and len(found) == 5


def test_no_file_of_the_base_outranks_the_adapters():
    write("base", "tokenizer.json", "chat_template.jinja")
    own = write("a", WEIGHTS, "tokenizer.model", base_model_name_or_path="base")
    (own / "tokenizer_config.json").write_text('{"chat_template": "x"}')
    assert not origins(find("a")).keys() & {"tokenizer.json", "chat_template.jinja"}


def test_digests_differ_where_the_files_do():
    for name in "abcd":
        write(name, WEIGHTS, r=8 if name == "c" else 4)
    Path("d", WEIGHTS).write_text("other")
    a, b, c, d = find(adapters="a,b,c,d").digests().values()
    assert a == b and len({a, c, d}) == 3
