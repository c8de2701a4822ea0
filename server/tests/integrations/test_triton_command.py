"""The command that writes a repository for Triton. host-tests/test_triton.py runs what it writes."""

import ast
import subprocess
import sys

import pytest

from text_generation_router import errors
from text_generation_router.api.tgi.generate import GenerateParameters
from text_generation_server.integrations.triton._command import main
from text_generation_server.integrations.triton._tensors import INPUTS


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_writes_the_models_and_no_key(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXT_GENERATION_API_KEY", "sesame")
    program = "import sys; from text_generation_server._cli import main; sys.exit(main())"
    flags = ["--url", "https://[::1]:8443/llm/", "--name", "chat", "--max-concurrent-requests", "7"]
    subprocess.run([sys.executable, "-c", program, "triton", tmp_path / "new" / "models", *flags], check=True)
    written = contents(tmp_path / "new" / "models")
    assert {path.split("/")[0] for path in written} == {"chat", "chat_bls", "chat_ensemble", "chat_relay"}
    assert b'string_value: "https://[::1]:8443/llm"' in written["chat/config.pbtxt"]
    assert b'string_value: "7"' in written["chat/config.pbtxt"]
    assert b"count: 16 " in written["chat_bls/config.pbtxt"]
    assert not any(b"sesame" in content for content in written.values())


def test_the_models_import_only_the_standard_library_numpy_and_their_own_files(tmp_path):
    assert main([str(tmp_path)]) == 0
    imported = set()
    for path in tmp_path.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 10))):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.level == 1 and path.with_name(f"{node.module}.py").exists()
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
            elif isinstance(node, ast.Import):
                imported.update(alias.name.split(".")[0] for alias in node.names)
    assert imported - sys.stdlib_module_names == {"numpy", "triton_python_backend_utils"}


def test_every_parameter_that_shapes_an_answer_has_a_tensor():
    only_about_the_report = {"details", "decoder_input_details", "return_full_text", "top_n_tokens"}
    parameters = set(GenerateParameters.model_fields) - {"model"}  # which means the same as `adapter_id`
    assert set(INPUTS) - {"text_input"} == parameters - only_about_the_report


def test_a_server_that_cannot_take_a_request_now_is_unavailable():
    kinds = [each.error_type for each in (errors.Overloaded, errors.Draining, errors.Unhealthy)]
    kinds.append(errors.Unavailable.error_type)
    program = f"""
import sys
sys.modules["triton_python_backend_utils"] = object()  # only Triton's own process has it
from text_generation_server.integrations.triton._upstream import _failure
print(*(_failure({{"error": "", "error_type": kind}}).code for kind in {kinds}))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["UNAVAILABLE"] * 4


def test_a_second_run_replaces_its_own_files_and_keeps_the_rest(tmp_path):
    assert main([str(tmp_path)]) == 0
    (tmp_path / "text_generation" / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert main([str(tmp_path), "--url", "http://127.0.0.1:4000"]) == 0
    after = contents(tmp_path)
    assert after.keys() == before.keys()
    assert [path for path in after if after[path] != before[path]] == ["text_generation/config.pbtxt"]


@pytest.mark.parametrize(
    "path",
    [
        "text_generation_ensemble/config.pbtxt",
        "text_generation_bls/1/model.py",
        "text_generation_bls/1/model.onnx",
        "text_generation_bls/1",
        "text_generation_bls",
    ],
)
def test_nothing_is_written_when_anothers_file_is_in_the_way(tmp_path, capsys, path):
    (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / path).write_text("mine")
    assert main([str(tmp_path)]) == 1
    assert "was not written by this command" in capsys.readouterr().err
    assert contents(tmp_path) == {path: b"mine"}


def test_an_edited_file_is_kept(tmp_path, capsys):
    assert main([str(tmp_path)]) == 0
    edited = tmp_path / "text_generation_bls" / "1" / "model.py"
    edited.write_text(edited.read_text() + "# mine\n")
    before = contents(tmp_path)
    assert main([str(tmp_path), "--url", "http://127.0.0.1:4000"]) == 1
    assert str(edited) in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_link_is_not_replaced(tmp_path):
    link = tmp_path / "text_generation" / "config.pbtxt"
    link.parent.mkdir()
    link.symlink_to(tmp_path / "elsewhere")
    assert main([str(tmp_path)]) == 1
    assert link.is_symlink() and not contents(tmp_path)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--url", "127.0.0.1:3000"),
        ("--url", "ftp://127.0.0.1"),
        ("--url", "http://"),
        ("--url", "http://127.0.0.1:port"),
        ("--url", "http://user:sesame@127.0.0.1"),
        ("--url", "http://127.0.0.1/?key=sesame"),
        ("--url", 'http://127.0.0.1/" }\nname: "other'),
        ("--name", "../outside"),
        ("--name", 'a"b'),
        ("--name", ""),
        ("--name", "text_generation_bls"),
        ("--max-concurrent-requests", "0"),
    ],
)
def test_a_bad_flag_is_refused_by_name(tmp_path, capsys, flag, value):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "models"), flag, value])
    said = capsys.readouterr().err
    assert f"argument {flag}:" in said and "sesame" not in said
    assert not contents(tmp_path)
