"""A stock model on a GPU: the Triton kernel, a KV pool in the memory that is left, and graphs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from text_generation_proto.launch import StartupError
from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.config import ModelConfig
from text_generation_server.models.decoder import BLOCK_TOKENS, Capacity, Embedded, PerPool, Span
from text_generation_server.models.gpu import Gpu
from text_generation_server.models.hf import paged, warmup_check
from text_generation_server.models.hf.attention import Attend, layer_width, tensor_layer
from text_generation_server.models.hf.decoder import HfDecoder
from text_generation_server.models.hf.graphs import Graphs
from text_generation_server.models.hf.paged import Heads
from text_generation_server.models.hf.states import GPU_SCAN_BYTES
from text_generation_server.sampling.torch_ops import WORKING_BYTES

logger = logging.getLogger(__name__)

_POOL_SHARE = 0.95  # of the memory that is left; the rest is for fragments, and for kernels loaded later
_TOWER_BYTES = 1 << 30  # for the few tiles of an image that a vision tower works on beside a step


class CudaDecoder(HfDecoder):
    def __init__(
        self,
        config: ModelConfig,
        gpu: Gpu,
        group: RankGroup,
        *,
        dtype: torch.dtype,
        step_tokens: int,
        cache_tokens: int | None,
        graph_sizes: Sequence[int],
        most_drafted: int = 0,
        adapter_folders: Mapping[str, str] | None = None,
    ) -> None:
        self._gpu = gpu
        self._graph_sizes = {min(size, step_tokens) for size in graph_sizes}
        self._least_blocks = max([warmup_check.BLOCKS, *self._graph_sizes])  # that the warm-up fills
        self._set_aside = WORKING_BYTES + (_TOWER_BYTES if config.takes_images else 0)
        self.graphs = Graphs(self.run, gpu, group)
        super().__init__(
            config,
            None,
            group,
            device=gpu.device,
            dtype=dtype,
            step_tokens=step_tokens,
            cache_tokens=cache_tokens,
            most_drafted=most_drafted,
            adapter_folders=adapter_folders,
        )

    def forward(
        self, spans: Sequence[Span], wanted: Sequence[int], embedded: Embedded | None = None
    ) -> torch.Tensor:
        self._gpu.enter()
        is_plain = not embedded and not any(span.adapter for span in spans)  # as the graphs were captured
        if spans and is_plain and (logits := self.graphs.replay(spans, wanted)) is not None:
            return logits
        return super().forward(spans, wanted, embedded)

    def discard_from(self, unused: PerPool, free_slots: Sequence[int] = ()) -> None:
        """The pool keeps its memory, as the graphs hold its addresses."""

    def _set_up(self, config: ModelConfig, rows: int, cache_tokens: int | None, quantize: str | None) -> None:
        super()._set_up(config, rows, cache_tokens, quantize)  # over a pool of a few blocks
        if self._state_shapes:  # how a step's spans are cut for a recurrence is decided on the host
            self._graph_sizes = set()
            self._set_aside += GPU_SCAN_BYTES  # for many short spans, which the measured step lacks
        self.capacity = self._plan(rows, min(config.longest, cache_tokens or config.longest), cache_tokens)
        self.blocks = self.capacity.counts.blocks
        spare_block = max(self.blocks, self._least_blocks)
        self._attention.layers = self._pool(spare_block + 1)
        self._allocate_slots(max(self.capacity.counts.slots, warmup_check.SLOTS))
        if self.kernels == "triton":
            table_width = min(-(-config.longest // BLOCK_TOKENS), self.blocks)
            self.graphs.capture(self._graph_sizes, table_width, spare_block, self._check, self._dtype)
        if self._group.rank == 0:
            sizes = ", ".join(map(str, self.graphs.sizes)) or "none"
            logger.info("The KV pool holds %d tokens. CUDA graphs: %s", self.blocks * BLOCK_TOKENS, sizes)

    def _allocate(self, layers: Sequence[Heads], rows: int, tokens: int | None) -> list[Attend]:
        self._heads = layers
        self._block_bytes = sum(map(layer_width, layers)) * self._dtype.itemsize
        self.kernels, self._kernel = self._choose_kernel()
        self._allocate_slots(warmup_check.SLOTS)
        return self._pool(warmup_check.BLOCKS)

    def _choose_kernel(self) -> tuple[str, Callable[..., torch.Tensor]]:
        # Layers that differ only in the values of their sinks are one kind.
        kinds = {(*(vars(heads) | {"sinks": heads.sinks is None}).values(),): heads for heads in self._heads}
        fault = None
        try:
            from text_generation_server.models.hf import paged_triton

            for heads in kinds.values():
                if not paged_triton.agrees_with_reference(heads, self._device, self._dtype):
                    fault = "it gives other results than the reference"
        except Exception as error:  # Triton may be missing, or lack a C compiler, or not know this GPU
            logger.debug("The Triton kernel failed", exc_info=True)
            fault = f"{type(error).__name__}: {str(error)[-300:]}"
        if self._group.minimum(int(fault is None)):
            return "triton", paged_triton.paged_attention
        logger.warning(
            "The Triton kernel can't be used (%s), so attention runs in plain torch and without CUDA graphs, "
            "many times slower",
            fault or "it fails on another shard",
        )
        return "torch", paged.paged_attention

    def _allocate_slots(self, slots: int) -> None:
        sizes = self._layout.states.values()
        self._place_states(torch.zeros(slots, size, dtype=torch.uint8, device=self._device) for size in sizes)

    def _pool(self, blocks: int) -> list[Attend]:
        options: dict[str, Any] = {"dtype": self._dtype, "device": self._device}
        return [
            tensor_layer(heads, torch.zeros(blocks, layer_width(heads), **options), self._kernel)
            for heads in self._heads
        ]

    def _plan(self, rows: int, longest: int, tokens: int | None) -> Capacity:
        """What fits beside a largest step: all rows, at the end of the context, and logits for each."""
        ids, table = self._check.tokens(rows), [0] * -(-longest // BLOCK_TOKENS)
        parts = [ids[first : first + longest] for first in range(0, rows, longest)]
        spans = [Span(longest - len(part), part, table) for part in parts]
        try:
            # The chooser may copy the logits, as when it takes some of their rows.
            step = self._gpu.peak_bytes(lambda: self.forward(spans, range(rows)).clone())
        except torch.OutOfMemoryError as error:
            raise StartupError(
                f"a step of {rows} tokens does not fit on the GPU beside the weights; "
                "lower --max-batch-prefill-tokens or --max-total-tokens, or raise --num-shard"
            ) from error
        graphs = step * sum(self._graph_sizes) // rows
        left = self._gpu.free_bytes() - step - graphs - self._set_aside
        free = self._group.minimum(int(left * _POOL_SHARE) - self._block_bytes)  # less the spare block
        if free < self._block_bytes:
            raise StartupError(
                f"no GPU memory is left for the KV cache beside the weights and a step of {rows} tokens; "
                "lower --max-batch-prefill-tokens, or raise --cuda-memory-fraction or --num-shard"
            )
        self._layout.full = {"all": self._block_bytes}
        return self._layout.plan(self._group, free, tokens)
