"""The logits processor for vLLM's V2 model runner, which gives each request a slot until it leaves."""

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from ._params import check_params
from ._plugin import install_guards
from ._requests import Request, Requests, mask_rows

__all__ = ["GrammarLogitsProcessor"]

install_guards()


class GrammarLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Holds each request to the grammar in its `extra_args["grammar"]`, if it has one."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._requests = Requests(vllm_config)
        self._states = req_states
        self._slots: dict[int, Request] = {}  # nobody says that one has left: it stays until the next comes

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        check_params(sampling_params)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._slots.pop(req_idx, None)
        if request := self._requests.admit(sampling_params, int(self._states.prompt_len.np[req_idx])):
            self._slots[req_idx] = request
        return request is not None

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        states, rows = self._states, {}
        # Without drafts a request has one row, and the bound on its length is exact.
        for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
            length = ctx.seq_lens_upper_bound_np[row]
            if slot in self._slots and length >= states.prefill_len.np[slot]:  # or its token is discarded
                output = states.all_token_ids.gpu[slot, states.prompt_len.np[slot] : length]
                rows[row] = self._slots[slot], output.tolist()
        mask_rows(logits, rows)
        return logits
