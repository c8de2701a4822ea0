"""Turns prompts into token ids without holding up the event loop."""

import asyncio
import re
import secrets
import string
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple, TypeVar

import tokenizers
from tokenizers import pre_tokenizers

from text_generation_proto import generate_pb2 as pb
from text_generation_proto.priority import lower_priority
from text_generation_router.errors import ContextOverflow, InvalidRequest
from text_generation_router.text.detokenize import utf8_decoder
from text_generation_router.throttling import USUAL_BYTES, account, pause, throttled

# Up to about a millisecond of work, which is less than the trip to a thread costs on busy cores.
_INLINE_CHARACTERS = 2000
_SLICE_CHARACTERS = 2**17  # searched in one go, with the GIL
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


def _ends(pattern: re.Pattern[str], text: str, start: int, reach: int) -> list[int]:
    """Of the matches in one slice. The pattern looks ahead by up to `reach` characters."""
    end = start + _SLICE_CHARACTERS
    return [found.end() for found in pattern.finditer(text, start, end + reach) if found.start() < end]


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
        self._niced_workers = ThreadPoolExecutor(workers, initializer=lower_priority)

    def as_text(self, text: str, keep_markers: bool = False) -> str:
        """A form of `text` in which `encode` and `split` find no special token."""
        special = self._never_text if keep_markers else self._special
        if len(text) <= _SLICE_CHARACTERS:
            return special.sub(lambda found: found[0] + _WEDGE, text)
        cuts = [0]
        for start in range(0, len(text), _SLICE_CHARACTERS):
            cuts += _ends(special, text, start, self._longest_token)
        return _WEDGE.join([text[start:end] for start, end in pairwise([*cuts, len(text)])])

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
        encode = partial(self._tokenizer.encode_batch, [text], add_special_tokens=add_special)
        (encoding,) = await self._run(text, encode)
        return await throttled(lambda: _spans(text, encoding), 32 * len(text))

    async def _run(self, text: str, work: Callable[[], _T]) -> _T:
        """The work must release the GIL, so its thread can be niced."""
        if len(text) <= _INLINE_CHARACTERS:
            return await throttled(work)
        own = account()
        own.tokenized += len(text)
        workers = self._niced_workers if own.tokenized > USUAL_BYTES else self._workers
        return await asyncio.get_running_loop().run_in_executor(workers, work)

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

    def _any_of(self, ids: Iterable[int]) -> re.Pattern[str]:
        """Matches the first character of each of these tokens, even where they overlap."""
        rests: dict[str, list[str]] = {}
        for token in ids:
            if len(text := self.decode([token]).strip()) > 1:
                rests.setdefault(text[0], []).append(re.escape(text[1:]))
        options = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
        return re.compile("|".join(options) or "(?!)")


def _spans(text: str, encoding: tokenizers.Encoding) -> list[TokenSpan]:
    first, *others = ([len(char.encode()) for char in part] for part in text.split(_WEDGE))
    sizes = first + [size for part in others for size in (*[0] * len(_WEDGE), *part)]
    at = list(accumulate(sizes, initial=0))
    spans = []
    for index, token in enumerate(encoding.ids):
        pause()
        start, stop = encoding.token_to_chars(index) or (0, 0)  # `offsets` would keep the GIL for all
        spans.append(TokenSpan(token, as_shown(text[start:stop]), at[start], at[stop]))
    return spans
