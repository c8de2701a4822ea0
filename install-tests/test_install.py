"""Each way to install, in a new environment outside the checkout. They install the last commit."""

import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import jsonschema
import pytest
import serving

ROOT = Path(__file__).parents[1]
SCHEMA = {"type": "object", "properties": {"year": {"type": "integer"}}, "required": ["year"]}
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")}
PIP = ["install", "--no-compile", "--constraint", ROOT / "constraints.txt"]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The wheel is built from the source package."""
    clone = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run([sys.executable, "-m", "build"], cwd=clone, env=CLEAN, check=True)
    (wheel,), (source,) = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    return {"wheel": wheel, "source": source, "git": f"git+{clone.as_uri()}"}


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The folder of a new environment's programs."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], env=CLEAN, check=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(serving, "LAUNCHER", tmp_path / "venv/bin/text-generation-launcher")
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")  # each holds a copy of torch


def serve_a_grammar(environment, shards):
    """Returns the log."""
    with serving.Server(serving.SMOLLM, "--num-shard", shards, env=environment) as server:
        grammar = {"type": "json", "value": SCHEMA, "on_length": "close"}
        answer = server.generate("Ada was born in 1815. As JSON:", grammar=grammar, max_new_tokens=12)
        jsonschema.validate(json.loads(answer["generated_text"]), SCHEMA)
        answer = server.generate("One", grammar={"type": "ebnf", "value": 'root ::= ", two" | ", three"'})
        assert answer["generated_text"] in (", two", ", three")
        assert server.http.get("/playground", follow_redirects=True).status_code == 200
        assert len(server.children) == shards + 1
        return server.log


def in_a_terminal(command, environment):
    """Returns what the terminal showed."""
    process, terminal = pty.fork()
    if not process:
        os.execve(command[0], command, environment)
    shown = b""
    with suppress(OSError):  # which is how a terminal says that its program has left
        while data := os.read(terminal, 4096):
            shown += data
    os.close(terminal)
    assert os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]) == 0, shown.decode()
    return shown.decode()


@pytest.mark.parametrize("package", ["wheel", "source", "git"])
def test_it_serves_with_the_kernels(packages, programs, package):
    subprocess.run([programs / "pip", *PIP, packages[package]], env=CLEAN, check=True)
    log = serve_a_grammar(CLEAN, 2)
    assert "fused" in log and "WARNING" not in log
    tools = programs / "text-generation-server"
    subprocess.run([tools, "grammar", "check", ROOT / "examples/grammars/order.yaml"], env=CLEAN, check=True)
    subprocess.run([tools, "triton", "models", "--url", "http://127.0.0.1:3000"], env=CLEAN, check=True)


def test_without_a_compiler_it_says_what_is_slower(packages, programs):
    bare = CLEAN | {"PATH": str(programs)}
    shown = in_a_terminal([programs / "pip", *PIP, "--no-cache-dir", packages["source"]], bare)
    assert "kernels could not be built" in shown and "slower on a CPU" in shown
    assert "not built" in serve_a_grammar(bare, 1)  # only the kernels split an odd number of heads
