"""One request's output as it grows, and the rules that end it."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

from text_generation_proto import generate_pb2 as pb
from text_generation_router.detokenize import Detokenizer
from text_generation_router.errors import RequestError
from text_generation_router.request import GenerateRequest
from text_generation_router.scheduler import Sequence
from text_generation_router.tokenizer import Tokenizer

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class Token(NamedTuple):
    id: int
    text: str
    logprob: float
    special: bool
    top: tuple["Token", ...] = ()  # the best tokens at its position


class Generation:
    """The engine adds tokens, and one route reads them. A slow reader holds nobody up."""

    def __init__(self, request_id: int, request: GenerateRequest, tokenizer: Tokenizer) -> None:
        self.request = request
        self.sequence = Sequence(request_id, list(request.prompt), len(request.prompt) * request.score_prompt)
        self._prompt_logprobs = [math.nan]  # nothing comes before the first token
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None
        self.complete = False  # whether the text satisfies the request's grammar
        self._steered = False
        self.error: RequestError | None = None
        self.queued_at = time.perf_counter()
        self.started_at: float | None = None
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(request.stop)
        self._pieces: list[str] = []
        self._changed = asyncio.Event()
        self._streamed = False

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def text(self) -> str:
        """The output without its special tokens."""
        return "".join(self._pieces)

    @property
    def prompt_tokens(self) -> list[Token]:
        """Empty unless the request asked for them."""
        if not self.request.score_prompt:
            return []
        texts, tokenizer = Detokenizer(), self._tokenizer
        return [
            Token(token, texts.push(tokenizer.token_bytes[token]), logprob, token in tokenizer.special_ids)
            for token, logprob in zip(self.request.prompt, self._prompt_logprobs, strict=True)
        ]

    def record(self, output: pb.Generation) -> None:
        """Takes in what one step gave, up to the token that ends the request."""
        if output.prompt_logprobs:
            self._prompt_logprobs[output.prompt_position :] = output.prompt_logprobs  # again, if preempted
        for token in output.tokens:
            if not self.ended:
                self._add(token)

    def _add(self, token: pb.Token) -> None:
        self.sequence.score_until = 0
        self.sequence.tokens.append(token.id)
        piece = self._tokenizer.token_bytes[token.id]
        eos = token.id in self._tokenizer.eos_ids
        full = len(self.tokens) + 1 == self.request.max_new_tokens
        special = token.id in self._tokenizer.special_ids
        if special:
            self._pieces.append(self._detokenizer.push(b"", last=True))  # a character left unfinished
        text = self._detokenizer.push(piece, last=full)
        if not special:
            self._pieces.append(text)
        top = tuple(map(self._alone, token.top_ids, token.top_logprobs))
        self.tokens.append(Token(token.id, text, token.logprob, special, top))

        self._steered |= token.steered
        self.complete = token.complete and (special or not self._detokenizer.cut)
        if eos and not self.request.ignore_eos:
            self.finish_reason = "length" if self._steered else "eos_token"
        elif self._detokenizer.stopped:
            self.finish_reason = "stop_sequence"
        elif full:
            self.finish_reason = "length"

    def _alone(self, token: int, logprob: float) -> Token:
        text = self._tokenizer.token_bytes[token].decode(errors="replace")
        return Token(token, text, logprob, token in self._tokenizer.special_ids)

    def notify(self) -> None:
        """Wake the reader, if there is anything that it waits for."""
        if self._streamed or self.ended:
            self._changed.set()

    async def finished(self) -> None:
        while not self.ended:
            await self._changed.wait()
        if self.error:
            raise self.error

    async def updates(self) -> AsyncIterator[range]:
        """The indices of the tokens that have come since the reader last looked."""
        self._streamed = True
        seen = 0
        while seen < len(self.tokens) or not self.ended:
            if seen == len(self.tokens):
                self._changed.clear()
                await self._changed.wait()
            else:
                fresh = range(seen, len(self.tokens))
                seen = fresh.stop
                yield fresh
        if self.error:
            raise self.error
