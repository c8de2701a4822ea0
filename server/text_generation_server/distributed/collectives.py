"""How the ranks of a stock model put their parts of a tensor together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import pad

from text_generation_server.distributed.group import RankGroup

if TYPE_CHECKING:
    from text_generation_server.kernels import Runtime

_SHARED_FLOATS = 1 << 20  # that a rank hands over at once


class Collectives:
    """Through torch.distributed. Every rank gets the same bits."""

    def __init__(self, group: RankGroup) -> None:
        self.rank, self.size = group.rank, group.size

    def all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        """It may overwrite `part`."""
        dist.all_reduce(part := part.contiguous())
        return part

    def join(self, part: torch.Tensor, width: int) -> torch.Tensor:
        """Along the last dimension, which was split as `torch.chunk` does it."""
        if missing := -(-width // self.size) - part.shape[-1]:
            part = pad(part, (0, missing))
        return torch.cat(self._gather(part.contiguous()).unbind(), -1)[..., :width].contiguous()

    def _gather(self, part: torch.Tensor) -> torch.Tensor:
        parts = part.new_empty(self.size, *part.shape)
        dist.all_gather(list(parts), part)  # the form for one tensor has another name in torch 2.11
        return parts


class SharedMemoryCollectives(Collectives):
    """Through one host's shared memory, in a hundredth of the time that gloo takes."""

    def __init__(self, group: RankGroup, runtime: "Runtime") -> None:
        super().__init__(group)
        # The two sets take turns, so a rank that runs ahead never overwrites what a slower one still reads.
        self._sets = list(torch.from_numpy(group.shared_zeros((2, self.size, _SHARED_FLOATS), np.float32)))
        self._barrier = runtime.program()
        self._barrier.barrier(group.shared_zeros((self.size, 16), np.uint64), self.rank)

    def all_reduce(self, part: torch.Tensor) -> torch.Tensor:
        part = part.contiguous()
        for span, pieces in self._pass_round(part):
            part.view(-1)[span] = pieces.sum(0)
        return part

    def _gather(self, part: torch.Tensor) -> torch.Tensor:
        parts = part.new_empty(self.size, part.numel())
        for span, pieces in self._pass_round(part):
            parts[:, span] = pieces
        return parts.view(self.size, *part.shape)

    def _pass_round(self, part: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Runs of the flattened tensor, each with what all the ranks have there."""
        for start in range(0, part.numel(), _SHARED_FLOATS):
            mine = part.view(-1)[start : start + _SHARED_FLOATS]
            self._sets.reverse()
            pieces = self._sets[0][:, : len(mine)]
            pieces[self.rank] = mine
            self._barrier.run([], [])
            yield slice(start, start + len(mine)), pieces
