"""The stage that runs users' warpers, and keeps each one's faults inside its own request."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from text_generation_server.kernels import Runtime
from text_generation_server.utils.choice import Choice
from text_generation_server.warpers.plugin import Warper, WarperError, call_together


class HeterogeneousProcessorWrapper:
    """Runs each request's warpers in its own order, with the grammar's mask applied again after each."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __call__(self, choices: Sequence[Choice], scores: torch.Tensor) -> None:
        for turn in range(max((len(choice.warpers) for choice in choices), default=0)):
            groups: defaultdict[object, dict[int, Warper]] = defaultdict(dict)
            for row, choice in enumerate(choices):
                if turn < len(choice.warpers) and not choice.error:
                    groups[choice.warpers[turn].batch_key][row] = choice.warpers[turn]
            for group in groups.values():
                self._run(group, choices, scores)

    def _run(self, group: dict[int, Warper], choices: Sequence[Choice], scores: torch.Tensor) -> None:
        rows = list(group)
        # Copies, as in transformers: a warper may keep or edit what it is given.
        input_ids = [choices[row].input_ids[None].clone() for row in rows]
        try:
            warped = call_together(list(group.values()), input_ids, scores[rows])
        except WarperError as error:
            if len(group) == 1:
                choices[rows[0]].fail(str(error))
            else:  # to find out whose fault it was
                for row, warper in group.items():
                    self._run({row: warper}, choices, scores)
            return
        for row, logits in zip(rows, warped, strict=True):
            scores[row] = logits
            if fault := self._settle(scores.numpy(), row, choices[row]):
                choices[row].fail(f"the warper {group[row].name!r} {fault}")

    def _settle(self, scores: np.ndarray, row: int, choice: Choice) -> str | None:
        """Makes the row fit for the next stage, or says why it can't be."""
        if choice.bitmask is not None:
            self._runtime.mask(scores, [row], choice.bitmask[None])
        best = float(scores[row].max())
        if math.isnan(best):
            return "returned NaN"
        if best == -math.inf:
            return "left no token" + ("" if choice.guide is None else " that the grammar allows")
        if best == math.inf:  # a way to insist on a token
            scores[row] = np.where(scores[row] == math.inf, 0, -math.inf)
        return None
