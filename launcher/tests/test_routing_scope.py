"""Which requests Ray's router may match against each other."""

import json
import runpy
from pathlib import Path

import text_generation_launcher

# By its path, because importing its package needs Ray.
PROMPTS = Path(text_generation_launcher.__file__).parent / "ray_serve" / "_prompts.py"
routing_scope = runpy.run_path(str(PROMPTS))["routing_scope"]


def scope(inputs, salt):
    return routing_scope(
        b"caller", json.dumps({"parameters": {"cache_salt": salt}, "inputs": inputs}).encode()
    )


def test_every_salt_has_its_own_scope_whatever_the_prompt():
    salts = [None, "a", 'a"', 'a"b', "😀" * 1024, "😁" * 1024]
    assert len({scope("Hi", salt) for salt in salts}) == len(salts)
    assert [scope('"cache_salt": "b"', salt) for salt in salts] == [scope("Hi", salt) for salt in salts]


def test_every_adapter_has_its_own_scope():
    bodies = [{}, {"model": "a"}, {"model": "b"}, {"parameters": {"adapter_id": "c"}}, {"cache_salt": "a"}]
    assert len({routing_scope(b"caller", json.dumps(body).encode()) for body in bodies}) == len(bodies)
