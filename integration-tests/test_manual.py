"""The README and docs/ are true: their commands and snippets run, and their links and flags exist."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from manual import PAGES, ROOT, aimed_at, commands, curl, snippets
from serving import LAUNCHER, SMOLLM

from text_generation_launcher.flags.parser import parse_flags
from text_generation_server.grammar import compile_grammar
from text_generation_server.integrations._vocabularies import byte_vocabulary

# Pages whose requests need more than a plain server, and the tests that run them.
ELSEWHERE = {
    "warpers.md": "integration-tests/test_warpers.py",
    "vllm.md": "host-tests/test_vllm.py",
    "triton.md": "host-tests/test_triton.py",
}
OTHER_HOSTS = re.compile(r"^from (llama_cpp|tensorrt_llm) ", re.M)


def each(cases):
    assert cases
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


def here(cases):
    return each([case for case in cases if case[0] not in ELSEWHERE])


@here(commands("curl"))
def test_a_request_is_answered(server, case):
    page, _, words = case
    answer = curl(server.url, words)
    assert answer and '"error"' not in answer
    if page == "README.md":
        assert answer == snippets("json", page=page)[0].text.strip()


@here([each for each in snippets("python") if not OTHER_HOSTS.search(each.text)])
def test_a_python_snippet_runs(server, case, capsys):
    exec(aimed_at(server.url, case.text), {"__name__": __name__})
    printed = capsys.readouterr().out
    assert ("print(" in case.text) == bool(printed)
    for promised in re.findall(r"print\(.*\)  # (.*)", case.text):
        assert promised in printed


@each(snippets("python"))
def test_a_python_snippet_imports_only_names_that_exist(case):
    compile(case.text, case.page, "exec")
    for module, names in re.findall(r"^from (text_generation_server\S+) import (.*)", case.text, re.M):
        path = ROOT / "server" / module.replace(".", "/")
        source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        assert all(f'"{name}"' in source.partition("__all__")[2] for name in names.split(", "))


def test_the_example_for_transformers_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", SMOLLM])
    runpy.run_path(ROOT / "examples/integrations/with_transformers.py")
    assert "Person(name='Ada Lovelace', birth_year=" in capsys.readouterr().out


@each(commands("text-generation-server"))
def test_a_tool_runs(case, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    program = Path(sys.executable).with_name("text-generation-server")
    assert subprocess.check_output([program, *case[2][1:]], cwd=tmp_path)


@each(commands("text-generation-launcher"))
def test_the_launcher_takes_a_commands_flags(case):
    _, variables, words = case
    assert parse_flags(words[1:], {"SHARD_SECRET": "s" * 32} | variables).model_id


def test_make_has_the_targets_that_are_named():
    named = {name for page in PAGES for name in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.M)}
    assert {"run", "test"} <= named <= set(re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M))


@each(snippets("gbnf", "lark", "ebnf") + [s for s in snippets("json") if s.text.startswith('{"type"')])
def test_a_grammar_compiles(case):
    fields = [{"type": "ebnf", "value": case.text}]
    if case.language == "json":
        fields = map(json.loads, re.split(r"\n(?=\{)", case.text))
    for field in fields:
        assert not compile_grammar(field, byte_vocabulary()).matcher().is_complete()


def test_each_flag_is_in_the_manual():
    shown = subprocess.check_output([LAUNCHER, "--help"], text=True)
    manual = "".join(page.read_text() for page in PAGES)
    flags = set(re.findall(r"^  (?:-\w(?: VALUE)?, )?(--[\w-]+)", shown, re.M)) - {"--help", "--version"}
    assert len(flags) > 50 and not [flag for flag in flags if not re.search(rf"{flag}(?![\w-])", manual)]


def test_both_commands_give_the_same_version():
    commands = (LAUNCHER, Path(LAUNCHER).with_name("text-generation-server"))
    first, second = (subprocess.check_output([each, "--version"], text=True).split()[1] for each in commands)
    assert first == second and re.fullmatch(r"\d+\.\d+\.\d+", first)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text(), flags=re.S)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                link
            )
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
