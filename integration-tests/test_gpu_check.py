"""`make test-gpu` is seldom run, so these keep it from decaying between two visits to a GPU."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "gpu-tests"


def test_the_ranges_admit_what_the_offline_machine_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"])
    ranges = {each.name: each.specifier for each in needed}
    pins = dict(
        line.split("==") for line in (FOLDER / "machine.txt").read_text().splitlines() if "==" in line
    )
    assert "torch" in pins
    assert {name: version for name, version in pins.items() if version not in ranges[name]} == {}


def test_it_fails_without_a_gpu(tmp_path):
    command = [sys.executable, FOLDER / "run.py", "--results", tmp_path, "--work", tmp_path]
    ended = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True)
    assert ended.returncode == 1
    assert "needs a GPU" in (tmp_path / "correctness.log").read_text()


def test_its_modules_import(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import run

    modules = ", ".join(path.stem for path in FOLDER.glob("*.py"))
    variables = run.job_variables(tmp_path, tmp_path / "report.md", rehearse=True)
    subprocess.run([sys.executable, "-c", f"import {modules}"], env=variables, check=True)
