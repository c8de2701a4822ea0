"""OpenAI's text completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from text_generation_proto.json_writer import LazyArray
from text_generation_router.api.openai.common import (
    OpenaiOptions,
    answer,
    finish_reason,
    logprob,
)
from text_generation_router.chat.model import Prompt
from text_generation_router.chat.reply import PartKind, ReplyPart
from text_generation_router.errors import InvalidRequest
from text_generation_router.frontend.fields import CountOrZero, Items
from text_generation_router.frontend.requests import check_echo, check_limits, to_requests
from text_generation_router.frontend.responder import Responder
from text_generation_router.frontend.structure import read_output_spec
from text_generation_router.generation.logprobs import shown_tokens
from text_generation_router.generation.request import GenerateRequest
from text_generation_router.generation.state import Generation, GenerationUpdate, Token
from text_generation_router.throttling import throttled

_Text = Annotated[str, Field(min_length=1)]
_Ids = Annotated[Items[CountOrZero], Field(min_length=1)]


class CompletionBody(OpenaiOptions):
    prompt: _Text | _Ids | Annotated[Items[_Text | _Ids], Field(min_length=1)]
    max_tokens: CountOrZero | None = Field(default=None, description="By default, the rest of the context")
    echo: bool | None = Field(default=None, description="Put the prompt, and its logprobs, before the output")
    logprobs: CountOrZero | None = Field(
        default=None, description="How many alternatives to give for each token"
    )


async def completions(raw: bytes, responder: Responder) -> None:
    body, context = await responder.context.bodies.parse(CompletionBody, raw), responder.context
    given: Any = body.prompt
    prompts: list[str | list[int]] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(prompts) > (limit := context.settings.max_client_batch_size):
        raise InvalidRequest(
            f"`prompt` holds {len(prompts)} prompts, and the limit is {limit} (--max-client-batch-size)",
            "prompt",
        )
    # A step always gives a token. With `max_tokens` 0, which asks for the prompt's logprobs, it is dropped.
    params = body.to_params(
        context,
        await throttled(lambda: read_output_spec(body, context)),
        ("max_tokens", 1 if body.max_tokens == 0 else body.max_tokens),
        ("logprobs", body.logprobs),
        score_prompt=bool(body.echo and body.logprobs is not None),
    )
    await throttled(lambda: check_limits(params, context, len(prompts)))
    requests = await to_requests(params, [Prompt(p) if isinstance(p, str) else p for p in prompts], context)

    def shown(prompt: str | list[int], request: GenerateRequest) -> str:
        is_whole = isinstance(prompt, str) and len(request.prompt) != body.truncate
        return str(prompt) if is_whole else context.tokenizer.decode(request.prompt)

    texts = await throttled(lambda: list(map(shown, prompts, requests[:: params.copies])))
    characters = sum(map(len, texts))
    if body.echo:
        check_echo("echo", characters, body.n or 1)
    await answer(responder, body, requests, characters, _TextChoiceWriter(body, texts))


class _TextChoiceWriter:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, prompts: list[str]) -> None:
        self._body = body
        self._prompts = prompts
        self._offsets: dict[int, int] = {}  # for each choice, where its next token starts

    def generated(self, generation: Generation) -> int:
        return 0 if self._body.max_tokens == 0 else len(generation.tokens)

    def whole(self, index: int, generation: Generation) -> dict[str, Any]:
        return self._choice(index, generation, range(len(generation.tokens)), generation.output.parts)

    def chunks(self, update: GenerationUpdate) -> list[dict[str, Any]]:
        return [self._choice(*update)]

    def _choice(
        self, index: int, generation: Generation, among: range, parts: Sequence[ReplyPart]
    ) -> dict[str, Any]:
        body, prompt = self._body, self._prompts[index // (self._body.n or 1)]
        reason = finish_reason(generation)
        if body.max_tokens == 0:
            among, parts, reason = range(0), [], "length"
        echoed = body.echo and among.start == 0
        text = "".join([part.text for part in parts if part.kind is PartKind.TEXT])
        choice: dict[str, Any] = {
            "index": index,
            "text": prompt + text if echoed else text,
            "logprobs": None,
            "finish_reason": reason,
        }
        if thoughts := "".join([part.text for part in parts if part.kind is PartKind.THOUGHT]):
            choice["reasoning_content"] = thoughts
        if body.logprobs is not None:
            self._offsets.setdefault(index, 0 if body.echo else len(prompt))
            tokens = shown_tokens(generation, among)
            choice["logprobs"] = self._logprobs(
                index, generation.prompt_tokens if echoed else [], tokens, prompt
            )
        return choice

    def _logprobs(self, index: int, echoed: list[Token], output: list[Token], prompt: str) -> dict[str, Any]:
        tokens, offsets = echoed + output, []
        for position, token in enumerate(tokens):
            offsets.append(at := self._offsets[index])
            # The tokenizer may have added a token, or a space, that the prompt doesn't have.
            if position >= len(echoed) or prompt.startswith(token.text, at):
                self._offsets[index] += len(token.text)
            elif prompt.startswith(token.text.lstrip(" "), at):
                self._offsets[index] += len(token.text.lstrip(" "))
            if position + 1 == len(echoed):
                self._offsets[index] = len(prompt)
        values: list[Any] = [logprob(token.logprob) for token in tokens]
        ranked: list[Token | None] = list(tokens)
        if echoed:
            values[0] = ranked[0] = None  # nothing comes before the first token
        tops = LazyArray(self._top, ranked, 2 * (1 + (self._body.logprobs or 0)))
        texts = [token.text for token in tokens]
        return {"tokens": texts, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}

    def _top(self, token: Token | None) -> dict[str, float] | None:
        if token is None:
            return None
        # OpenAI lists the chosen token too. Where two tokens have one text, the likelier stands.
        ranked = sorted((token, *token.top()[: self._body.logprobs]), key=lambda each: each.logprob)
        top = {each.text: logprob(each.logprob) for each in ranked}
        return dict(sorted(top.items(), key=lambda entry: -entry[1]))
