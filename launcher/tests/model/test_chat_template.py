import json

import pytest

from text_generation_launcher.model.chat_template import read_chat_templates
from text_generation_proto.launch import StartupError

TEMPLATE = "{{ bos_token }}é\n{{ messages[0].content }}\n"
CONFIG = json.dumps({"chat_template": TEMPLATE}, indent=1, ensure_ascii=False)
UTF8, WIDE = ["utf-8", "utf-8-sig"], ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [("a.jinja", TEMPLATE, encoding) for encoding in UTF8]
    + [("a.json", CONFIG, encoding) for encoding in UTF8 + WIDE],
)
def test_files_saved_on_windows_are_read(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read_chat_templates(str(tmp_path / name)).by_name == {"default": TEMPLATE}


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [("a.jinja", text, encoding) for text in (TEMPLATE, "{{ messages }}") for encoding in WIDE]
    + [("a.jinja", TEMPLATE, "cp1252"), ("a.json", CONFIG, "cp1252")],
)
def test_another_encoding_is_refused_rather_than_misread(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding)
    with pytest.raises(StartupError, match="not UTF-8 text; save it again as UTF-8"):
        read_chat_templates(str(tmp_path / name))


def test_named_templates_and_tokens(tmp_path):
    config = {
        "chat_template": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}],
        "bos_token": "<s>",
        "eos_token": {"content": "</s>", "lstrip": False},
        "pad_token": None,
        "add_bos_token": True,
        "tokenizer_class": "LlamaTokenizer",
    }
    (path := tmp_path / "a.json").write_text(json.dumps(config))
    templates = read_chat_templates(str(path))
    assert templates.by_name == {"default": "a", "tool_use": "b"}
    assert templates.tokens == {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("missing.json", None, "No such file"),
        ("", None, "Is a directory"),
        ("a.txt", b"{{ messages }}", r"not JSON.*\.jinja"),
        ("a.json", b"[]", "JSON object"),
        ("a.json", b'{"bos_token": "<s>"}', "no chat template"),
        ("a.json", b'{"chat_template": []}', "no chat template"),
        ("a.json", b'{"chat_template": [{"name": "default"}]}', "neither a string nor a list"),
        ("a.json", b'{"chat_template": 1}', "neither a string nor a list"),
        ("a.jinja", b"\r\n", "no chat template"),
    ],
)
def test_a_useless_file_gives_one_line(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=f"^cannot use --tokenizer-config-path .*{reason}.*$"):
        read_chat_templates(str(tmp_path / name))
