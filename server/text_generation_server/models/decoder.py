"""What the rest of a shard knows of a model, whichever backend runs it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

BLOCK_TOKENS = 16  # in a KV block; kernels/csrc has the same number

# The position of a run of tokens in its sequence, the tokens, and the sequence's block table.
Span = tuple[int, Sequence[int], Sequence[int]]


class Embedded(NamedTuple):
    """Inputs that take the place of some tokens' embeddings, as those of an image do."""

    rows: Sequence[int]  # which count through all spans
    values: torch.Tensor  # [rows, hidden]


class Decoder(Protocol):
    """One rank's part of a model. All ranks must call `forward` with the same arguments."""

    blocks: int
    weight_blocks: int  # how many blocks take as much memory as the weights
    max_positions: int
    # `needed[i, g]` says whether the i-th wanted row needs the logits of tokens 64g to 64g + 63. Where it
    # doesn't, they may hold anything. Rank 0 writes it between steps. None if all are computed anyway.
    needed: NDArray[np.bool_] | None

    def forward(
        self, spans: Sequence[Span], wanted: Sequence[int], embedded: Embedded | None = None
    ) -> torch.Tensor:
        """Float32 logits [wanted, vocabulary] after the `wanted` tokens, which count through all spans.

        They last until the next call, and rank 0 may edit them.
        """

    def discard_from(self, block: int) -> None:
        """This block and all later ones are unused, so their memory may be given back."""
