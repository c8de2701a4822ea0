"""The check at warm-up that a stock model gives the same in our flattened, paged steps as on its own."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from text_generation_proto.launch import StartupError
from text_generation_server.models.decoder import BLOCK_TOKENS, Span

BLOCKS = 4  # that the check fills
LEAST_STEP_TOKENS = 24
_LENGTHS = (24, 21)  # each reaches into a second block
_CHUNKS = (7, 1, 3, 2, 1, 3, 2, 3, 2)  # many cuts, as a fault may show only in the tokens just after one
# Of the error, relative to the spread of a row's logits. Rounding gives less than a third of these.
_TOLERANCES = {torch.float32: 0.03, torch.float16: 0.06, torch.bfloat16: 0.15}

Forward = Callable[[Sequence[Span], Sequence[int]], torch.Tensor]


class WarmupCheck:
    def __init__(self, model: Any, vocabulary: int, positions: int) -> None:
        """Runs the model, which must still have its own attention, on two sequences."""
        rng = random.Random(0)
        special = {value for key, value in model.config.to_dict().items() if _names_a_token(key, value)}
        self._usual = usual = [token for token in range(3, min(vocabulary, 5000)) if token not in special]
        self._sequences = [rng.choices(usual, k=min(length, positions)) for length in _LENGTHS]
        inputs = (torch.tensor([tokens], device=model.device) for tokens in self._sequences)
        with _own_attention_in_float32():
            own = [model(input_ids=each, use_cache=False).logits[0].float() for each in inputs]
        self._own = torch.cat(own)

    def tokens(self, count: int) -> list[int]:
        """Random ones, none of which has a special meaning."""
        return random.Random(count).choices(self._usual, k=count)

    def run(self, forward: Forward, dtype: torch.dtype, cache_dtype: torch.dtype) -> None:
        """`dtype` is that of the activations, and `cache_dtype` what our attention rounds them to."""
        if not self._own.isfinite().all():
            raise StartupError("its logits are not finite; try another --dtype")
        tables = [range(first, BLOCKS, 2) for first in range(2)]
        assert all(length <= len(tables[0]) * BLOCK_TOKENS for length in _LENGTHS)
        requests = list(zip(self._sequences, map(list, tables), strict=True))
        alone = torch.cat(
            [forward([Span(0, *request)], range(len(request[0]))).clone() for request in requests]
        )
        if not agree(alone, self._own, cache_dtype):
            raise StartupError("with paged attention it gives other logits than with its own")
        del self._own  # tens of MB, with a large vocabulary

        rows: list[list[torch.Tensor]] = [[], []]
        start = 0
        for size in _CHUNKS:
            spans = [
                Span(start, chunk, table) for tokens, table in requests if (chunk := tokens[start:][:size])
            ]
            if sizes := [len(span.tokens) for span in spans]:
                for each, logits in zip(rows, forward(spans, range(sum(sizes))).split(sizes), strict=False):
                    each.append(logits.clone())
            start += size
        if not agree(torch.cat([*rows[0], *rows[1]]), alone, dtype):
            raise StartupError("two requests in one step get other logits than each gets alone")


def agree(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    # Logits far from 0, as those of GPT-2 are, lose much to their own last rounding.
    rounding = expected.abs().mean(-1) * torch.finfo(dtype).eps / 2
    errors = ((logits - expected).std(-1) - rounding) / expected.std(-1)
    # Not that of the worst row, since rounding may send a few tokens to other experts.
    return float(errors.quantile(0.8)) <= _TOLERANCES[dtype]


@contextmanager
def _own_attention_in_float32() -> Iterator[None]:
    """As ours has its scores. In 16 bits those of some models, such as Pythia, overflow or drown in noise."""
    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = lambda _name, own: partial(_in_float32, own)
    try:
        yield
    finally:
        del vars(ALL_ATTENTION_FUNCTIONS)["get_interface"]


def _in_float32(
    own: Callable[..., tuple[torch.Tensor, Any]],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    mask = attention_mask.float().masked_fill(attention_mask < 0, -torch.inf)
    output, _ = own(module, query.float(), key.float(), value.float(), mask, **options)
    return output.to(query.dtype), None


def _names_a_token(key: str, value: Any) -> bool:
    return isinstance(value, int) and key.endswith(("_token_id", "_token_index"))
