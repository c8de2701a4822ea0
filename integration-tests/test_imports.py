"""What starts quickly, or runs in other programs, loads no heavy library. `.importlinter` has the layers."""

import subprocess
import sys

import pytest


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
