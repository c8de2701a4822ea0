"""The stage that runs users' warpers, and keeps each one's faults inside its own request."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from text_generation_server.host_to_device import consecutive, indices, take_rows, upload
from text_generation_server.sampling.ops import LogitOps
from text_generation_server.sampling.state import SamplingState
from text_generation_server.warpers.plugin import Warper, WarperError, call_together


class HeterogeneousProcessorWrapper:
    """Runs each request's warpers in its own order, with the grammar's mask applied again after each.

    A warper gets its scores on the CPU unless it asks for the device. On a GPU, an index out of range raises
    nothing that could be caught for one request: it ends all work of the process.
    """

    def __init__(self, ops: LogitOps) -> None:
        self._ops = ops

    def __call__(self, states: Sequence[SamplingState], scores: torch.Tensor) -> None:
        for turn in range(max((len(state.warpers) for state in states), default=0)):
            places: defaultdict[bool, list[int]] = defaultdict(list)
            for row, state in enumerate(states):
                if turn < len(state.warpers) and not state.error:
                    places[scores.is_cpu or state.warpers[turn].on_device].append(row)
            # Either way waits for the device once: to fetch the scores, or to learn of faults.
            for stay, rows in places.items():
                part = take_rows(scores, rows) if stay else take_rows(scores, rows).cpu()
                self._warp(turn, [states[row] for row in rows], part)
                if not (stay and consecutive(rows)):
                    part = part if stay else upload(part, scores.device)
                    scores.index_copy_(0, indices(rows, scores.device), part)

    def _warp(self, turn: int, states: Sequence[SamplingState], scores: torch.Tensor) -> None:
        groups: defaultdict[object, dict[int, Warper]] = defaultdict(dict)
        for row, state in enumerate(states):
            groups[state.warpers[turn].batch_key][row] = state.warpers[turn]
        for group in groups.values():
            _run(group, states, scores)

        if masks := {row: c.bitmask for row, c in enumerate(states) if c.bitmask is not None}:
            self._ops.mask(scores, list(masks), np.array(list(masks.values())))
        for state, logits, best in zip(states, scores, scores.amax(1).tolist(), strict=True):
            if best == math.inf:  # a way to insist on a token
                logits.copy_(torch.where(logits == math.inf, 0, -math.inf))
            elif not math.isfinite(best):
                state.fail(f"the warper {state.warpers[turn].name!r} {_fault(best, state)}")


def _run(group: dict[int, Warper], states: Sequence[SamplingState], scores: torch.Tensor) -> None:
    rows = list(group)
    # Copies, as in transformers: a warper may keep or edit what it is given.
    input_ids = [states[row].input_ids[None].clone() for row in rows]
    try:
        warped = call_together(list(group.values()), input_ids, torch.stack([scores[row] for row in rows]))
    except WarperError as error:
        if len(group) == 1:
            states[rows[0]].fail(str(error))
        else:  # to find out whose fault it was
            for row, warper in group.items():
                _run({row: warper}, states, scores)
        return
    for row, logits in zip(rows, warped, strict=True):
        scores[row] = logits


def _fault(best: float, state: SamplingState) -> str:
    if math.isnan(best):
        return "returned NaN"
    return "left no token" + ("" if state.guide is None else " that the grammar allows")
