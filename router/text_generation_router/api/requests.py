"""Turns what any route has parsed into requests for the engine."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from text_generation_proto.generate_pb2 import Sampling, WarperCall
from text_generation_router.api.context import Context
from text_generation_router.api.fields import Options, WarperSpec
from text_generation_router.api.structure import Wanted, to_structure
from text_generation_router.chat.model import Prompt
from text_generation_router.errors import InvalidRequest
from text_generation_router.request import GenerateRequest

_MAX_WARPER_PARAMS = 64 * 1024  # bytes of JSON for each
_SEED_STRIDE = 0xD1342543DE82EF95  # between the seeds of one request's copies


@dataclass(frozen=True, kw_only=True)
class Asked:
    """A request, less its prompt. Beside `options` stand the settings that routes spell differently."""

    options: Options
    wanted: Wanted
    max_new_tokens: int | None
    sample: bool  # unless the options decide otherwise
    seed: int | None
    copies: int
    stop: Sequence[str]
    strip_stop: bool
    logit_bias: Mapping[str, float]
    top_n_tokens: int
    score_prompt: bool = False
    is_chat: bool = False
    names: Mapping[str, str] = field(default_factory=dict)  # the route's own, where they differ

    def name(self, setting: str) -> str:
        return self.names.get(setting, setting)

    @property
    def samples(self) -> bool:
        """Any shaping turns sampling on, whatever `do_sample` says; a temperature of 0 turns it off."""
        return self.options.temperature != 0 and bool(self.sample or _shaping(self.options).ListFields())


def check_limits(asked: Asked, context: Context, prompts: int = 1) -> None:
    settings, name = context.settings, asked.name
    highest_biased = max(map(int, asked.logit_bias), default=0)
    for setting, what, value, limit, source in (
        ("stop", "the length of ", len(asked.stop), settings.max_stop_sequences, "--max-stop-sequences"),
        ("truncate", "", asked.options.truncate, context.limits.max_input_tokens, "--max-input-tokens"),
        ("best_of", "", asked.copies, settings.max_best_of, "--max-best-of"),
        (
            "best_of",
            "the number of prompts times " if prompts > 1 else "",
            asked.copies * prompts,
            settings.max_concurrent_requests,
            "--max-concurrent-requests",
        ),
        ("top_n_tokens", "", asked.top_n_tokens, settings.max_top_n_tokens, "--max-top-n-tokens"),
        ("logit_bias", "an id in ", highest_biased, len(context.tokenizer.token_bytes) - 1, "the last token"),
    ):
        if value and value > limit:
            raise InvalidRequest(
                f"{what}`{name(setting)}` is {value}, and the limit is {limit} ({source})", name(setting)
            )


async def to_requests(asked: Asked, prompt: Prompt | list[int], context: Context) -> list[GenerateRequest]:
    """One request for each copy."""
    options, limits = asked.options, context.limits
    if isinstance(prompt, Prompt):
        ids = await context.tokenizer.encode(
            prompt.text, limits.max_input_tokens, options.truncate, add_special=not asked.is_chat
        )
    else:
        ids = prompt[-(options.truncate or len(prompt)) :]
        if max(ids) >= (size := len(context.tokenizer.token_bytes)):
            raise InvalidRequest(
                f"`prompt` holds the id {max(ids)}, and the model has {size} tokens", "prompt"
            )
        prompt = Prompt(context.tokenizer.decode(ids[-16:]))
    max_new_tokens = limits.new_tokens(len(ids), asked.max_new_tokens, asked.name("max_new_tokens"))
    if (options.min_new_tokens or 0) > max_new_tokens:
        raise InvalidRequest(
            f"`min_new_tokens` is {options.min_new_tokens}, but there is room for {max_new_tokens} tokens",
            "min_new_tokens",
        )
    first = GenerateRequest(
        prompt=ids,
        max_new_tokens=max_new_tokens,
        sampling=_sampling(asked, 0),
        structure=to_structure(asked.wanted, prompt, context, asked.is_chat),
        tool_format=context.chat.tool_format if asked.wanted.tools else None,
        warpers=tuple(map(_warper_call, options.warpers or ())),
        stop=tuple(asked.stop),
        strip_stop=asked.strip_stop,
        ignore_eos=bool(options.ignore_eos),
        score_prompt=asked.score_prompt,
    )
    requests = [first, *(replace(first, sampling=_sampling(asked, copy)) for copy in range(1, asked.copies))]
    if first.ignore_eos and first.guided:
        # No text can follow EOS under a grammar, so it is put off for as long as the grammar allows.
        for request in requests:
            request.sampling.min_new_tokens = max_new_tokens
        return [replace(request, ignore_eos=False) for request in requests]
    return requests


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


def _shaping(options: Options) -> Sampling:
    """The settings that matter only to a random draw."""
    return Sampling(
        temperature=_unless_one(options.temperature),
        top_k=options.top_k or 0,
        top_p=_unless_one(options.top_p),
        min_p=options.min_p or 0,
        typical_p=_unless_one(options.typical_p),
    )


def _sampling(asked: Asked, copy: int) -> Sampling:
    options = asked.options
    sampling = Sampling(
        repetition_penalty=_unless_one(options.repetition_penalty),
        frequency_penalty=options.frequency_penalty or 0,
        presence_penalty=options.presence_penalty or 0,
        logit_bias={int(token): bias for token, bias in asked.logit_bias.items()},
        min_new_tokens=options.min_new_tokens or 0,
        watermark=bool(options.watermark),
        top_n_tokens=asked.top_n_tokens,
    )
    if asked.samples:
        sampling.MergeFrom(_shaping(options))
        sampling.sample = True
        if asked.seed is None:
            sampling.seed = secrets.randbits(53)  # exact in JavaScript
        else:
            sampling.seed = (asked.seed + copy * _SEED_STRIDE) % 2**64
    return sampling
