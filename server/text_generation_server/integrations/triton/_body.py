"""Turns a request's tensors into a body for the server, which checks the values."""

import json
from typing import Any

from ._jobs import Failure
from ._tensors import INPUTS, PARAMETERS


def read_inputs(request: Any) -> dict[str, Any]:
    """Triton has already checked the names, types and shapes."""
    given = {}
    for tensor in request.inputs():
        name, values = tensor.name(), tensor.as_numpy().tolist()
        try:
            values = [_text(value) if isinstance(value, bytes) else value for value in values]
        except UnicodeDecodeError as error:
            raise Failure(f"`{name}` is not UTF-8: {error}") from None
        given[name] = values[0] if INPUTS[name].length == 1 else values
    return given


def to_body(given: dict[str, Any]) -> bytes:
    members = [f'"{name}": {_as_json(name, value)}' for name, value in given.items() if name in PARAMETERS]
    parameters = ", ".join(['"details": true', *members])
    inputs = json.dumps(given["text_input"], ensure_ascii=False)
    return f'{{"inputs": {inputs}, "parameters": {{{parameters}}}}}'.encode(errors="surrogatepass")


def _text(data: bytes) -> str:
    """Half an emoji goes on to the server, which replaces it."""
    return data.decode(errors="surrogatepass")


def _as_json(name: str, value: Any) -> str:
    """JSON goes on as it was written, once it is known to be one value and so unable to add others."""
    names_a_tool = name == "tool_choice" and value.lstrip().startswith("{")
    is_gbnf = name == "grammar" and "::=" in value and not value.lstrip().startswith(("{", '"'))
    if is_gbnf or not (PARAMETERS[name].holds_json or names_a_tool):
        return json.dumps(value, ensure_ascii=False)
    try:
        json.loads(value)
    except (ValueError, RecursionError) as error:
        raise Failure(f"`{name}` must be a string of JSON: {error}") from None
    return str(value)
