"""A model's tokens, as the bytes that they add to a text."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from ._engines.llguidance import LlguidanceEngine
from ._runtime.cache import GrammarCache
from ._runtime.matcher import Grammar
from ._tokenizer.token_bytes import read_tokens
from ._tokenizer.token_index import TokenIndex


class Vocabulary:
    """Build one for each model and share it between threads: it holds the cache of compiled grammars.

    Attributes:
        size: the width of the model's logits.
        token_bytes: what each id adds in the middle of a text. A special token holds its own text, and
            an unused id is empty.
        eos_token_ids: the tokens that end a text.
        special_token_ids: the tokens that never match a grammar's text, the EOS tokens among them.
    """

    def __init__(
        self,
        token_bytes: Sequence[bytes],
        *,
        eos_token_ids: int | Iterable[int],
        special_token_ids: Iterable[int] = (),
        size: int | None = None,
        encode: Callable[[str], Sequence[int]] | None = None,
    ) -> None:
        """`encode` splits forced text as the model expects; without it, the longest token goes first."""
        self.size: int = len(token_bytes) if size is None else operator.index(size)
        if not all(isinstance(data, bytes) for data in token_bytes):
            raise ValueError("token_bytes must hold one bytes object for each token id")
        # Tokens past the logits, which some tokenizers add, can never be generated.
        padding = (b"",) * (self.size - len(token_bytes))
        self.token_bytes: Sequence[bytes] = (*token_bytes[: self.size], *padding)

        eos = eos_token_ids if isinstance(eos_token_ids, Iterable) else [eos_token_ids]
        self.eos_token_ids: tuple[int, ...] = tuple(dict.fromkeys(map(operator.index, eos)))
        if not self.eos_token_ids or not all(0 <= token < self.size for token in self.eos_token_ids):
            raise ValueError(
                f"eos_token_ids must name at least one id, all below {self.size}; "
                f"got {list(self.eos_token_ids)}"
            )
        special = (token for token in special_token_ids if 0 <= token < self.size)
        self.special_token_ids: frozenset[int] = frozenset((*special, *self.eos_token_ids))

        self._tokens = TokenIndex(self.token_bytes, self.eos_token_ids, self.special_token_ids, encode)
        self._llguidance = LlguidanceEngine(self._tokens)
        self._cache = GrammarCache[Grammar]()

    @classmethod
    def from_tokenizer(
        cls, tokenizer: Any, *, eos_token_ids: int | Iterable[int] | None = None, size: int | None = None
    ) -> Self:
        """Read a transformers fast tokenizer, or a `tokenizers.Tokenizer` (which needs `eos_token_ids`).

        Raises ValueError if its decoder does more than join the bytes of each token.
        """
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(backend, "get_added_tokens_decoder"):
            raise ValueError(f"expected a fast tokenizer (tokenizer.json), got {type(tokenizer).__name__}")
        if eos_token_ids is None:
            eos_token_ids = getattr(tokenizer, "eos_token_id", None)
        if eos_token_ids is None:
            raise ValueError("this tokenizer names no EOS token: pass eos_token_ids")
        token_bytes, special = read_tokens(backend)
        return cls(
            token_bytes,
            eos_token_ids=eos_token_ids,
            special_token_ids=special.union(getattr(tokenizer, "all_special_ids", ())),
            size=size,
            encode=lambda text: backend.encode(text, add_special_tokens=False).ids,
        )
