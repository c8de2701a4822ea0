"""Turns prompts into token ids without holding up the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import tokenizers

from text_generation_proto import generate_pb2 as pb
from text_generation_router.errors import InvalidRequest

# Up to about a millisecond of work, which is less than the trip to a thread costs on busy cores.
_INLINE_CHARACTERS = 2000


class Tokenizer:
    def __init__(self, described: pb.Tokenizer, workers: int) -> None:
        self.token_bytes = list(described.token_bytes)
        self.special_ids = frozenset(described.special_ids)
        self.eos_ids = frozenset(described.eos_ids)
        self._longest_token = max(map(len, self.token_bytes))
        self._tokenizer = tokenizers.Tokenizer.from_str(described.json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._workers = ThreadPoolExecutor(workers)

    async def encode(self, text: str, limit: int, truncate: int | None) -> list[int]:
        """At most `truncate` tokens, if given. A text that can't be within `limit` isn't even read."""
        if truncate:
            # The margin keeps a word that this cuts in two away from the tokens that stay.
            text = text[-(truncate + 64) * self._longest_token :]
        elif len(text) > limit * self._longest_token:
            raise InvalidRequest(
                f"`inputs` has {len(text)} characters, far more than {limit} tokens (--max-input-tokens); "
                "shorten it or set `truncate`"
            )
        if len(text) <= _INLINE_CHARACTERS:
            ids = self._encode(text, truncate)
        else:
            ids = await asyncio.get_running_loop().run_in_executor(
                self._workers, self._encode, text, truncate
            )
        if not ids:
            raise InvalidRequest("`inputs` gives no tokens")
        if max(ids) >= len(self.token_bytes):
            raise InvalidRequest(
                f"`inputs` holds the token {self._tokenizer.id_to_token(max(ids))!r}, which the model lacks"
            )
        return ids

    def _encode(self, text: str, truncate: int | None) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast([text])  # the batch form releases the GIL
        ids: list[int] = encoding.ids
        if truncate and len(ids) > truncate:
            # What the tokenizer puts in front, such as BOS, stays: the model was trained with it.
            added = len(list(takewhile(bool, encoding.special_tokens_mask[: truncate - 1])))
            del ids[added : added + len(ids) - truncate]
        return ids
