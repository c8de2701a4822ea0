"""The body of TGI's generate routes, and how it becomes a request."""

import json
import secrets
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from text_generation_proto.generate_pb2 import Sampling
from text_generation_router.api.context import Context
from text_generation_router.errors import InvalidRequest, MalformedBody
from text_generation_router.request import GenerateRequest

_Count = Annotated[int, Field(ge=1, lt=2**32)]
_Factor = Annotated[float, Field(ge=1e-30, le=1e30)]  # well inside float32, in which it is applied
_Probability = Annotated[float, Field(gt=0, le=1)]
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]

# Parameters that this server does not implement, with the value that asks for nothing. Ignoring any
# other value would give an answer that the client did not ask for.
_UNSUPPORTED: dict[str, object] = {
    "adapter_id": None,
    "best_of": 1,
    "decoder_input_details": False,
    "frequency_penalty": 0,
    "response_format": None,
    "tools": [],
    "top_n_tokens": 0,
    "typical_p": 1,
    "watermark": False,
}


class Parameters(BaseModel):
    """Null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    details: bool | None = None
    do_sample: bool | None = None
    grammar: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    max_new_tokens: _Count | None = None
    repetition_penalty: _Factor | None = None
    return_full_text: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    stop: list[_StopString] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: _Count | None = None
    top_p: _Probability | None = None
    truncate: _Count | None = None


class GenerateBody(BaseModel):
    model_config = ConfigDict(strict=True)

    inputs: Annotated[str, Field(min_length=1)]
    # As in TGI, no parameters at all means sampling, and an empty object means greedy.
    parameters: Parameters = Parameters(do_sample=True)
    stream: bool | None = None


def parse_body(body: bytes) -> GenerateBody:
    try:
        return GenerateBody.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as invalid:
        first = invalid.errors(include_input=False)[0]
        if first["type"] == "json_invalid":
            raise MalformedBody(first["msg"]) from None
        raise InvalidRequest(f"`{'.'.join(map(str, first['loc'])) or 'body'}`: {first['msg']}") from None


async def to_request(body: GenerateBody, context: Context) -> GenerateRequest:
    asked, limits = body.parameters, context.limits
    _check_against_server(asked, context)
    prompt = await context.tokenizer.encode(body.inputs, limits.max_input_tokens, asked.truncate)
    max_new_tokens = limits.new_tokens(len(prompt), asked.max_new_tokens)
    sampling = _sampling(asked)
    constrained = asked.grammar is not None
    if asked.ignore_eos and constrained:
        # No text can follow EOS under a grammar, so it is put off for as long as the grammar allows.
        sampling.min_new_tokens = max_new_tokens
    return GenerateRequest(
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        sampling=sampling,
        grammar=json.dumps(asked.grammar) if constrained else "",
        stop=tuple(asked.stop or ()),
        ignore_eos=bool(asked.ignore_eos) and not constrained,
    )


def _check_against_server(asked: Parameters, context: Context) -> None:
    settings, limits = context.settings, context.limits
    for name, value in (asked.model_extra or {}).items():
        if name in _UNSUPPORTED and value not in (None, _UNSUPPORTED[name]):
            raise InvalidRequest(f"`{name}` is not supported by this server; leave it out")
    if asked.grammar is not None and not settings.grammar_support:
        raise InvalidRequest("`grammar` is turned off on this server (--disable-grammar-support)")
    for name, value, limit, flag in (
        ("the length of `stop`", len(asked.stop or ()), settings.max_stop_sequences, "--max-stop-sequences"),
        ("`truncate`", asked.truncate or 0, limits.max_input_tokens, "--max-input-tokens"),
    ):
        if value > limit:
            raise InvalidRequest(f"{name} is {value}, and the limit is {limit} ({flag})")


def _sampling(asked: Parameters) -> Sampling:
    def unless_neutral(value: float | None) -> float:
        return 0 if value in (None, 1) else value

    sampling = Sampling(repetition_penalty=unless_neutral(asked.repetition_penalty))
    warpers = Sampling(
        temperature=unless_neutral(asked.temperature),
        top_k=asked.top_k or 0,
        top_p=unless_neutral(asked.top_p),
    )
    # Any warper turns sampling on, whatever `do_sample` says; a temperature of 0 turns it off.
    if asked.temperature != 0 and (asked.do_sample or warpers.ListFields()):
        sampling.MergeFrom(warpers)
        sampling.sample = True
        sampling.seed = secrets.randbits(53) if asked.seed is None else asked.seed  # exact in JavaScript too
    return sampling
