"""What the models consist of."""

import json
from collections.abc import Iterable, Mapping
from importlib.resources import files

from ._tensors import ENVELOPE, INPUTS, OUTPUTS, Tensor

SUFFIXES = ("_bls", "_ensemble", "_relay")
_SHARED_SOURCES = ("_envelopes.py", "_jobs.py", "_tensors.py")
_ENVELOPES = {ENVELOPE: Tensor("TYPE_STRING")}


def models(
    name: str, url: str, max_concurrent_requests: int, bls_instances: int, share_cache: bool
) -> dict[str, dict[str, str]]:
    """The text of each file of each model."""
    bls, ensemble, relay = (name + suffix for suffix in SUFFIXES)
    settings = {
        "max_concurrent_requests": str(max_concurrent_requests),
        "share_cache": json.dumps(share_cache),
    }
    steps = [*_step(name, INPUTS, _ENVELOPES), *_step(relay, _ENVELOPES, OUTPUTS)]
    return {
        name: {
            **_sources("_front.py", "_body.py", "_upstream.py"),
            "config.pbtxt": _config(name, _python(None, url=url, **settings), INPUTS, OUTPUTS | _ENVELOPES),
        },
        bls: {
            **_sources("_bls.py"),
            "config.pbtxt": _config(bls, _python(bls_instances, model=name), INPUTS, OUTPUTS),
        },
        relay: {
            **_sources("_relay.py"),
            "config.pbtxt": _config(relay, _python(None, model=name), _ENVELOPES, OUTPUTS),
        },
        ensemble: {
            "1/.keep": "# Triton needs this folder, and git and object stores keep no empty ones.\n",
            "config.pbtxt": _config(
                ensemble, ['platform: "ensemble"', "ensemble_scheduling {", *steps, "}"], INPUTS, OUTPUTS
            ),
        },
    }


def _sources(model: str, *imported: str) -> dict[str, str]:
    sources = {f"1/{name}": name for name in (*_SHARED_SOURCES, *imported)} | {"1/model.py": model}
    return {path: (files(__package__) / name).read_text("utf-8") for path, name in sources.items()}


def _python(instances: int | None, **parameters: str) -> list[str]:
    """Without a number of instances, there must be just one."""
    remark = (
        "each takes one request at a time"
        if instances
        else "more would miss cancellations and reorder chunks"
    )
    return [
        'backend: "python"',
        "model_transaction_policy { decoupled: true }",
        f"instance_group {{ count: {instances or 1} kind: KIND_CPU }}  # {remark}",
        *(
            f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(value)} }} }}'
            for key, value in parameters.items()
        ),
    ]


def _step(model: str, inputs: Iterable[str], outputs: Iterable[str]) -> list[str]:
    return [
        "  step {",
        f'    model_name: "{model}"',
        "    model_version: -1",
        *(f'    input_map {{ key: "{each}" value: "{each}" }}' for each in inputs),
        *(f'    output_map {{ key: "{each}" value: "{each}" }}' for each in outputs),
        "  }",
    ]


def _config(
    name: str, settings: list[str], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> str:
    lines = [f'name: "{name}"', "max_batch_size: 0  # the server batches, token by token", *settings, ""]
    for each, tensor in inputs.items():
        optional = "" if each in ("text_input", ENVELOPE) else " optional: true"
        lines.append(f"input {{ {_fields(each, tensor)}{optional} }}")
    lines += [f"output {{ {_fields(each, tensor)} }}" for each, tensor in outputs.items()]
    return "\n".join(lines) + "\n"


def _fields(name: str, tensor: Tensor) -> str:
    return f'name: "{name}" data_type: {tensor.data_type} dims: [{tensor.length}]'
