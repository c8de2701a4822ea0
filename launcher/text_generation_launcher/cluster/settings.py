"""The settings that the launchers of one server compare, as nothing else keeps them alike."""

import argparse
import hashlib
import json
from importlib.metadata import version

# The flags that shards read, less those that may suit each host.
_SHARED = """
    model_id revision backend dtype quantize trust_remote_code rope_scaling rope_factor num_shard cuda_graphs
    max_total_tokens max_batch_prefill_tokens max_batch_total_tokens speculate disable_jump_forward
    disable_grammar_support grammar_compile_timeout grammar_compile_memory grammar_workers grammar_cache_size
    grammar_refusal_seconds warper enable_warpers default_warper watermark_gamma watermark_delta step_timeout
"""


def shard_terms(flags: argparse.Namespace, model_sha: str | None, step_timeout: float) -> dict[str, str]:
    values = vars(flags) | {"step_timeout": step_timeout}
    found = {"the model's commit": json.dumps(model_sha), "the device": json.dumps(flags.device)}
    return _terms({key: values[key] for key in _SHARED.split()}) | found


def router_terms(flags: argparse.Namespace) -> dict[str, str]:
    """Only what the router was given. It takes the rest from the shards."""
    return _terms({key: getattr(flags, key) for key in _SHARED.split() if key in flags.given})


def _terms(values: dict[str, object]) -> dict[str, str]:
    from text_generation_proto.generate_pb2 import DESCRIPTOR  # late, as one host has no use for it

    protocol = hashlib.sha256(DESCRIPTOR.serialized_pb).hexdigest()[:8]
    terms = {"the version": json.dumps(f"{version('text-generation-server')}, protocol {protocol}")}
    for key, value in values.items():
        plain = int(value) if isinstance(value, float) and value.is_integer() else value
        terms[f"--{key.replace('_', '-')}"] = json.dumps(None if plain is False else plain)
    return terms
