"""Turns prompts into token ids without holding up the event loop."""

import asyncio
import re
import secrets
import string
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, takewhile
from typing import NamedTuple, TypeVar

import tokenizers
from tokenizers import pre_tokenizers

from text_generation_proto import generate_pb2 as pb
from text_generation_router.errors import ContextOverflow, InvalidRequest
from text_generation_router.text.detokenize import utf8_decoder

# Up to about a millisecond of work, which is less than the trip to a thread costs on busy cores.
_INLINE_CHARACTERS = 2000
_MAX_SPLIT_CHARACTERS = 2**20  # or the most that a prompt could have, if that is more

# Put into the middle of a special token's text, this keeps it from being read as that token. It goes
# again once the special tokens have been found. No client can guess it, and no escaping changes it.
# As it is all small letters, pre-tokenizers leave it in one piece.
_WEDGE = "zq" + "".join(secrets.choice(string.ascii_lowercase) for _ in range(22))

_T = TypeVar("_T")


class TokenSpan(NamedTuple):
    """A token of a text, and the bytes of that text that it stands for."""

    id: int
    text: str
    start: int
    stop: int


def as_shown(text: str) -> str:
    """Undoes `Tokenizer.as_text`."""
    return text.replace(_WEDGE, "")


class Tokenizer:
    def __init__(self, described: pb.Tokenizer, workers: int) -> None:
        self.token_bytes = list(described.token_bytes)
        self.special_ids = frozenset(described.special_ids)
        self.never_text_ids = self.special_ids.difference(described.marker_ids)
        self.eos_ids = frozenset(described.eos_ids)
        self._longest_token = max(map(len, self.token_bytes))
        self._special = self._any_of(self.special_ids)
        self._never_text = self._any_of(self.never_text_ids)
        self._tokenizer = tokenizers.Tokenizer.from_str(described.json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        # The wedge goes last, as some pre-tokenizers put a space before each piece that they are given.
        steps = [self._tokenizer.pre_tokenizer, pre_tokenizers.Split(_WEDGE, "removed")]
        if steps[0] is not None and not any(
            _WEDGE in piece for piece, _ in steps[0].pre_tokenize_str(_WEDGE)
        ):
            steps.reverse()
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        self._workers = ThreadPoolExecutor(workers)

    def as_text(self, text: str, keep_markers: bool = False) -> str:
        """A form of `text` in which `encode` and `split` find no special token."""
        special = self._never_text if keep_markers else self._special
        return special.sub(lambda found: found[0] + _WEDGE, text)

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(self.token_bytes[token] for token in ids).decode(errors="replace")

    def survives_encoding(self, ids: Sequence[int]) -> list[bool]:
        """For each token, whether it is there again once their text is encoded. For a few tokens only."""
        decoder = utf8_decoder()
        text = decoder.decode(b"".join(self.token_bytes[token] for token in ids))
        try:
            again = set(self._places(self._encode(text, None, False), len(decoder.getstate()[0])))
        except Exception:  # a tokenizer without an unknown token may refuse a text
            again = set()
        return [place in again for place in self._places(ids, 0)]

    def before_tail(self, ids: Sequence[int], tail: str) -> int:
        """The number of tokens that lie wholly before this end of their text."""
        lengths = accumulate((len(self.token_bytes[token]) for token in reversed(ids)), initial=0)
        size = len(as_shown(tail).encode())
        return max(len(ids) - len(list(takewhile(lambda length: length < size, lengths))), 0)

    async def encode(
        self, text: str, limit: int, truncate: int | None, add_special: bool = True
    ) -> list[int]:
        """At most `truncate` tokens, if given. A text that can't be within `limit` isn't even read."""
        if truncate:
            # The margin keeps a word that this cuts in two away from the tokens that stay.
            text = text[-(truncate + 64) * self._longest_token :]
        elif len(text) > limit * self._longest_token:
            raise ContextOverflow(
                f"it has {len(text)} characters, far more than {limit} tokens (--max-input-tokens); "
                "shorten it or set `truncate`",
                limit,
            )
        ids = await self._run(text, lambda: self._encode(text, truncate, add_special))
        if not ids:
            raise InvalidRequest("the prompt gives no tokens")
        if max(ids) >= len(self.token_bytes):
            token = self._tokenizer.id_to_token(max(ids))
            raise InvalidRequest(f"the prompt holds the token {token!r}, which the model lacks")
        return ids

    async def split(self, text: str, limit: int, add_special: bool) -> list[TokenSpan]:
        if len(text) > (most := max(_MAX_SPLIT_CHARACTERS, limit * self._longest_token)):
            raise InvalidRequest(f"the text has {len(text)} characters, and the limit is {most}")
        return await self._run(text, lambda: self._split(text, add_special))

    async def in_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def _run(self, text: str, work: Callable[[], _T]) -> _T:
        return work() if len(text) <= _INLINE_CHARACTERS else await self.in_thread(work)

    def _encode(self, text: str, truncate: int | None, add_special: bool) -> list[int]:
        # The batch form releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special)
        ids: list[int] = encoding.ids
        if truncate and len(ids) > truncate:
            # What the tokenizer puts in front, such as BOS, stays: the model was trained with it.
            added = len(list(takewhile(bool, encoding.special_tokens_mask[: truncate - 1])))
            del ids[added : added + len(ids) - truncate]
        return ids

    def _places(self, ids: Sequence[int], after: int) -> list[tuple[int, int]]:
        """Each token with the bytes after it: from the end, as some tokenizers put a space before a text."""
        lengths = (len(self.token_bytes[token]) for token in reversed(ids))
        return list(zip(reversed(ids), accumulate(lengths, initial=after), strict=False))[::-1]

    def _split(self, text: str, add_special: bool) -> list[TokenSpan]:
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special)
        first, *others = ([len(char.encode()) for char in part] for part in text.split(_WEDGE))
        sizes = first + [size for part in others for size in (*[0] * len(_WEDGE), *part)]
        at = list(accumulate(sizes, initial=0))
        return [
            TokenSpan(token, as_shown(text[start:stop]), at[start], at[stop])
            for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        ]

    def _any_of(self, ids: Iterable[int]) -> re.Pattern[str]:
        """Matches the first character of each of these tokens, even where they overlap."""
        rests: dict[str, list[str]] = {}
        for token in ids:
            if len(text := self.decode([token]).strip()) > 1:
                rests.setdefault(text[0], []).append(re.escape(text[1:]))
        options = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        return re.compile("|".join(options) or "(?!)")
