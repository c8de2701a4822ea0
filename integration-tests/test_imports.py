"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        ("proto/text_generation_proto", ("text_generation_proto",)),
        ("launcher/text_generation_launcher", ("text_generation_launcher", "text_generation_proto")),
        ("router/text_generation_router", ("text_generation_router", "text_generation_proto")),
        ("server/text_generation_server", ("text_generation_server", "text_generation_proto")),
        ("server/text_generation_server/grammar", ("text_generation_server.grammar",)),
    ],
)
def test_each_part_imports_only_what_lies_below_it(folder, allowed):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= len(path.relative_to(ROOT / folder).parts), path
                imported.add(node.module or "")
    assert imported
    assert not [
        name for name in imported if name.startswith("text_generation") and not name.startswith(allowed)
    ]


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("text_generation_server.grammar", {"torch", "grpc", "transformers"}),
        ("text_generation_server.integrations._answer_state", {"torch", "grpc", "transformers", "google"}),
        ("text_generation_router.serve", {"torch", "transformers", "httpx"}),
        ("text_generation_proto.bodies", {"starlette", "fastapi"}),
        ("text_generation_launcher.main", {"torch", "grpc", "huggingface_hub"}),
    ],
)
def test_light_parts_stay_light(module, absent):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert not absent & set(loaded.stdout.split())
