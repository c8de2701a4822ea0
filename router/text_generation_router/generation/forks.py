"""Finds where the next turn's prompt will leave an answer, which comes back to us as text."""

from collections.abc import Sequence

from text_generation_router.scheduling.resume_points import FORK_DELAY
from text_generation_router.text.tokenizer import Tokenizer

_CONTEXT = 4  # tokens before those in question. A text that begins inside a word may be split otherwise


class AnswerForks:
    """The first call, whose arguments a template writes anew, and the first token of an unusual split."""

    def __init__(self, prompt_length: int, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._checked: int | None = prompt_length  # None once such a token is found
        self._has_called = False

    def find(self, tokens: Sequence[int], has_called: bool, block_tokens: int) -> list[int]:
        """The new ones. It tokenizes once for each block."""
        forks, settled = [], len(tokens) - FORK_DELAY
        if has_called and not self._has_called:
            self._has_called = True
            forks.append(settled)
        if self._checked is not None and settled // block_tokens > self._checked // block_tokens:
            start = max(self._checked - _CONTEXT, 0)
            # An image's tokens are negative.
            usual = self._tokenizer.survives_encoding([max(token, 0) for token in tokens[start:]])
            unusual = [at for at in range(self._checked, settled) if not usual[at - start]]
            forks += unusual[:1]
            self._checked = None if unusual else settled
        return forks
