"""The body of TGI's generate routes, and how it becomes a request."""

import json
import secrets
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from text_generation_proto.generate_pb2 import Sampling, WarperCall
from text_generation_router.api.context import Context
from text_generation_router.errors import InvalidRequest, MalformedBody
from text_generation_router.request import GenerateRequest

_Count = Annotated[int, Field(ge=1, lt=2**32)]
_CountOrZero = Annotated[int, Field(ge=0, lt=2**32)]
_Factor = Annotated[float, Field(ge=1e-30, le=1e30)]  # well inside float32, in which it is applied
_Probability = Annotated[float, Field(gt=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]
_TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$")]

_MAX_WARPERS = 16
_MAX_WARPER_PARAMS = 64 * 1024  # bytes of JSON for each

# Parameters that this server does not implement. Ignoring one would give an answer that the client
# did not ask for.
_UNSUPPORTED = ("adapter_id", "response_format", "tools")


class WarperSpec(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    name: Annotated[str, Field(max_length=256)]
    params: dict[str, Any] | None = None


class Parameters(BaseModel):
    """Null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    best_of: _Count | None = None
    decoder_input_details: bool | None = None
    details: bool | None = None
    do_sample: bool | None = None
    frequency_penalty: _Penalty | None = None
    grammar: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    max_new_tokens: _Count | None = None
    min_new_tokens: _CountOrZero | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: _Factor | None = None
    return_full_text: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    stop: list[_StopString] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: _Count | None = None
    top_n_tokens: _CountOrZero | None = None
    top_p: _Probability | None = None
    truncate: _Count | None = None
    typical_p: _Probability | None = None
    warpers: Annotated[list[WarperSpec], Field(max_length=_MAX_WARPERS)] | None = None
    watermark: bool | None = None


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


async def to_requests(body: GenerateBody, context: Context, stream: bool) -> list[GenerateRequest]:
    """One request for each candidate of `best_of`."""
    asked, limits = body.parameters, context.limits
    _check_against_server(asked, context)
    _check_combinations(asked, stream)
    prompt = await context.tokenizer.encode(body.inputs, limits.max_input_tokens, asked.truncate)
    max_new_tokens = limits.new_tokens(len(prompt), asked.max_new_tokens)
    min_new_tokens = asked.min_new_tokens or 0
    if min_new_tokens > max_new_tokens:
        raise InvalidRequest(
            f"`min_new_tokens` is {min_new_tokens}, but at most {max_new_tokens} tokens will be generated"
        )
    constrained = asked.grammar is not None
    if asked.ignore_eos and constrained:
        # No text can follow EOS under a grammar, so it is put off for as long as the grammar allows.
        min_new_tokens = max_new_tokens
    closes = asked.grammar is not None and asked.grammar.get("on_length") != "cut"
    sampling = partial(_sampling, asked, min_new_tokens, close_within=max_new_tokens if closes else 0)
    first = GenerateRequest(
        prompt=prompt,
        max_new_tokens=max_new_tokens,
        sampling=sampling(),
        grammar=json.dumps(asked.grammar) if constrained else "",
        warpers=tuple(map(_warper_call, asked.warpers or ())),
        stop=tuple(asked.stop or ()),
        ignore_eos=bool(asked.ignore_eos) and not constrained,
        score_prompt=bool(asked.decoder_input_details),
    )
    others = range(1, asked.best_of or 1)
    return [first, *(replace(first, sampling=sampling()) for _ in others)]


def _check_against_server(asked: Parameters, context: Context) -> None:
    settings, limits = context.settings, context.limits
    for name in _UNSUPPORTED:
        if (asked.model_extra or {}).get(name):
            raise InvalidRequest(f"`{name}` is not supported by this server; leave it out")
    if asked.grammar is not None and not settings.grammar_support:
        raise InvalidRequest("`grammar` is turned off on this server (--disable-grammar-support)")
    last_token = len(context.tokenizer.token_bytes) - 1
    for name, value, limit, source in (
        ("the length of `stop`", len(asked.stop or ()), settings.max_stop_sequences, "--max-stop-sequences"),
        ("`truncate`", asked.truncate, limits.max_input_tokens, "--max-input-tokens"),
        ("`best_of`", asked.best_of, settings.max_best_of, "--max-best-of"),
        ("`best_of`", asked.best_of, settings.max_concurrent_requests, "--max-concurrent-requests"),
        ("`top_n_tokens`", asked.top_n_tokens, settings.max_top_n_tokens, "--max-top-n-tokens"),
        (
            "an id in `logit_bias`",
            max(map(int, asked.logit_bias or ()), default=0),
            last_token,
            "the last token",
        ),
    ):
        if value and value > limit:
            raise InvalidRequest(f"{name} is {value}, and the limit is {limit} ({source})")


def _check_combinations(asked: Parameters, stream: bool) -> None:
    if stream and asked.decoder_input_details:
        raise InvalidRequest("`decoder_input_details` can't be streamed; use /generate")
    if (asked.best_of or 1) > 1:
        if stream:
            raise InvalidRequest("`best_of` above 1 can't be streamed; use /generate")
        if asked.seed is not None:
            raise InvalidRequest("`best_of` above 1 gives each candidate a random seed; leave `seed` out")
        if not _samples(asked):
            raise InvalidRequest(
                "`best_of` above 1 needs sampling; set `do_sample` or a `temperature` above 0"
            )


def _warper_call(spec: WarperSpec) -> WarperCall:
    try:
        params = json.dumps(spec.params or {}, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except ValueError:
        raise InvalidRequest(f"the `params` of the warper {spec.name!r} hold NaN or an infinity") from None
    if len(params.encode()) > _MAX_WARPER_PARAMS:
        raise InvalidRequest(f"the `params` of the warper {spec.name!r} exceed {_MAX_WARPER_PARAMS} bytes")
    return WarperCall(name=spec.name, params=params)


def _unless_one(value: float | None) -> float:
    return 0 if value is None or value == 1 else value


def _shaping(asked: Parameters) -> Sampling:
    """The settings that matter only to a random draw."""
    return Sampling(
        temperature=_unless_one(asked.temperature),
        top_k=asked.top_k or 0,
        top_p=_unless_one(asked.top_p),
        min_p=asked.min_p or 0,
        typical_p=_unless_one(asked.typical_p),
    )


def _samples(asked: Parameters) -> bool:
    """Any of those turns sampling on, whatever `do_sample` says; a temperature of 0 turns it off."""
    return asked.temperature != 0 and bool(asked.do_sample or _shaping(asked).ListFields())


def _sampling(asked: Parameters, min_new_tokens: int, close_within: int) -> Sampling:
    sampling = Sampling(
        repetition_penalty=_unless_one(asked.repetition_penalty),
        frequency_penalty=asked.frequency_penalty or 0,
        presence_penalty=asked.presence_penalty or 0,
        logit_bias={int(token): bias for token, bias in (asked.logit_bias or {}).items()},
        min_new_tokens=min_new_tokens,
        close_within=close_within,
        watermark=bool(asked.watermark),
        top_n_tokens=asked.top_n_tokens or 0,
    )
    if _samples(asked):
        sampling.MergeFrom(_shaping(asked))
        sampling.sample = True
        sampling.seed = secrets.randbits(53) if asked.seed is None else asked.seed  # 53: exact in JavaScript
    return sampling
