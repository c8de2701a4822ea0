"""One request's output as it grows, and the rules that end it."""

import asyncio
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


class Generation:
    """The engine adds tokens, and one route reads them. A slow reader holds nobody up."""

    def __init__(self, request_id: int, request: GenerateRequest, tokenizer: Tokenizer) -> None:
        self.request = request
        self.sequence = Sequence(request_id, list(request.prompt))
        self.tokens: list[Token] = []
        self.finish_reason: FinishReason | None = None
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

    def add(self, token: pb.Token) -> None:
        self.sequence.tokens.append(token.id)
        piece = self._tokenizer.token_bytes[token.id]
        eos = token.id in self._tokenizer.eos_ids
        full = len(self.tokens) + 1 == self.request.max_new_tokens
        special = eos or token.id in self._tokenizer.special_ids
        if special:
            self._pieces.append(self._detokenizer.push(b"", last=True))  # a character left unfinished
        text = self._detokenizer.push(piece, last=full)
        if not special:
            self._pieces.append(text)
        self.tokens.append(Token(token.id, text, token.logprob, special))

        if eos and not self.request.ignore_eos:
            self.finish_reason = "eos_token"
        elif self._detokenizer.stopped:
            self.finish_reason = "stop_sequence"
        elif full:
            self.finish_reason = "length"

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
