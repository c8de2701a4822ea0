"""The arithmetic of sampling, as the stages see it, and its implementation by the C++ kernels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

if TYPE_CHECKING:
    from text_generation_server.kernels._native import Runtime

GREEDY = -1.0  # in place of a random number

Warp = Literal["temperature", "top_k", "top_p", "min_p", "typical_p"]
Pick = tuple[int, float, list[int], list[float]]  # a token, its logprob, the best tokens and theirs


class LogitOps(Protocol):
    """Works on some rows of `scores`, float32 [rows, vocabulary]. A token is removed by making it -inf.

    A row's result doesn't depend on the others. Only `pick` and `logprobs` wait for the device, once each.
    """

    def mask(self, scores: torch.Tensor, rows: Sequence[int], bitmasks: NDArray[np.int32]) -> None:
        """Removes the tokens whose bits are clear."""

    def warp(self, kind: Warp, scores: torch.Tensor, rows: Sequence[int], values: Sequence[float]) -> None:
        """Applies one setting in place, with a value for each row. csrc/ops/sampling.h defines them."""

    def pick(
        self, scores: torch.Tensor, rows: Sequence[int], uniforms: Sequence[float], top_n: Sequence[int]
    ) -> list[Pick]:
        """The token at each quantile, or for GREEDY the first of the best; -1 if the row has none."""

    def logprobs(self, scores: torch.Tensor, rows: Sequence[int], tokens: Sequence[int]) -> list[float]: ...


class NativeOps:
    """For scores on the CPU."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime

    def mask(self, scores: torch.Tensor, rows: Sequence[int], bitmasks: NDArray[np.int32]) -> None:
        self._runtime.mask(scores.numpy(), rows, bitmasks)

    def warp(self, kind: Warp, scores: torch.Tensor, rows: Sequence[int], values: Sequence[float]) -> None:
        getattr(self._runtime, kind)(scores.numpy(), rows, values)

    def pick(
        self, scores: torch.Tensor, rows: Sequence[int], uniforms: Sequence[float], top_n: Sequence[int]
    ) -> list[Pick]:
        return self._runtime.pick(scores.numpy(), rows, uniforms, top_n)

    def logprobs(self, scores: torch.Tensor, rows: Sequence[int], tokens: Sequence[int]) -> list[float]:
        return self._runtime.logprobs(scores.numpy(), rows, tokens)
