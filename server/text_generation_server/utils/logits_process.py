"""The stages that edit a batch of logits in which every row has settings of its own.

Each is called with the step's choices and their scores, float32 [rows, vocabulary], and edits the
scores in place. A stage keeps nothing between steps and leaves rows that don't use it untouched, so
a row's result never depends on its neighbours.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np
import torch

from text_generation_server.grammar import GrammarError, Vocabulary
from text_generation_server.kernels import Runtime
from text_generation_server.utils.choice import Choice

Stage = Callable[[Sequence[Choice], torch.Tensor], None]


def _rows_using(setting: str, choices: Sequence[Choice]) -> tuple[list[int], list[float]]:
    rows = [row for row, choice in enumerate(choices) if getattr(choice.sampling, setting)]
    return rows, [getattr(choices[row].sampling, setting) for row in rows]


class HeterogeneousRepetitionPenaltyLogitsProcessor:
    """Divides the positive logits of tokens in the prompt or output, and multiplies the negative."""

    def __call__(self, choices: Sequence[Choice], scores: torch.Tensor) -> None:
        rows, penalties = _rows_using("repetition_penalty", choices)
        if not rows:
            return
        seen = [choices[row].input_ids for row in rows]
        lengths = torch.tensor([len(ids) for ids in seen])
        where = torch.tensor(rows).repeat_interleave(lengths), torch.cat(seen)
        penalty = torch.tensor(penalties).repeat_interleave(lengths)
        logits = scores[where]
        scores[where] = torch.where(logits < 0, logits * penalty, logits / penalty).nan_to_num(torch.nan)


class HeterogeneousGrammarLogitProcessor:
    """Removes the tokens that a request's grammar forbids, and EOS before `min_new_tokens`."""

    def __init__(self, runtime: Runtime, vocabulary: Vocabulary) -> None:
        self._runtime = runtime
        allowed = np.zeros(-(-vocabulary.size // 32) * 32, bool)
        allowed[: vocabulary.size] = True
        allowed[list(vocabulary.eos_token_ids)] = False
        self._all_but_eos = np.packbits(allowed, bitorder="little").view(np.int32)

    def __call__(self, choices: Sequence[Choice], scores: torch.Tensor) -> None:
        rows = [row for row, choice in enumerate(choices) if choice.matcher or _too_early(choice)]
        if not rows:
            return
        bitmasks = np.empty((len(rows), len(self._all_but_eos)), np.int32)
        for row, bitmask in zip(rows, bitmasks, strict=True):
            choice = choices[row]
            if choice.matcher is None:
                bitmask[:] = self._all_but_eos
                continue
            try:
                choice.matcher.fill_bitmask(bitmask)
            except GrammarError as error:
                choice.fail(f"the grammar failed: {error}")
            if _too_early(choice) and (bitmask & self._all_but_eos).any():
                bitmask &= self._all_but_eos
        self._runtime.mask(scores.numpy(), rows, bitmasks)


def _too_early(choice: Choice) -> bool:
    return choice.generated < choice.sampling.min_new_tokens


class _KernelWarper:
    """A stage that is one kernel, named like its setting."""

    setting: ClassVar[str]

    def __init__(self, runtime: Runtime) -> None:
        self._kernel = getattr(runtime, self.setting)

    def __call__(self, choices: Sequence[Choice], scores: torch.Tensor) -> None:
        rows, values = _rows_using(self.setting, choices)
        if rows:
            self._kernel(scores.numpy(), rows, values)


class HeterogeneousTemperatureLogitsWarper(_KernelWarper):
    """Divides the logits by the temperature."""

    setting = "temperature"


class HeterogeneousTopKLogitsWarper(_KernelWarper):
    """Keeps the k best tokens, and any that tie with the last of them."""

    setting = "top_k"


class HeterogeneousTopPLogitsWarper(_KernelWarper):
    """Keeps the fewest tokens whose probabilities add up to p."""

    setting = "top_p"
