"""The logits processor for vLLM's V1 model runner, which says how the rows of its batch move."""

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor, MoveDirectionality

from ._params import check_params
from ._plugin import install_guards, require_plugin
from ._requests import Request, Requests, mask_rows

__all__ = ["GrammarLogitsProcessor"]

install_guards()


class GrammarLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Holds each request to the grammar in its `extra_args["grammar"]`, if it has one."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        require_plugin()
        self._requests = Requests(vllm_config)
        self._rows: dict[int, tuple[Request, list[int]]] = {}  # vLLM keeps each list of tokens up to date

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        check_params(sampling_params)

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        if batch_update is None:
            return
        rows = self._rows
        for row in batch_update.removed:
            rows.pop(row, None)
        for row, params, prompt, output in batch_update.added:
            rows.pop(row, None)
            if request := self._requests.admit(params, len(prompt or ())):
                rows[row] = request, output
        for source, target, direction in batch_update.moved:
            moving, displaced = rows.pop(source, None), rows.pop(target, None)
            if moving:
                rows[target] = moving
            if displaced and direction is MoveDirectionality.SWAP:
                rows[source] = displaced

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        # Tokens are read no earlier than this: under async scheduling the last one was -1 until now.
        mask_rows(logits, self._rows)
        return logits
