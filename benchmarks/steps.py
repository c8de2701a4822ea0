"""Times the forward pass alone, on the shapes of step that the workloads are made of.

    python -m benchmarks.steps [--model-id ...] [--threads 2] [--shards 1] [--quantize int8] [pattern ...]

The columns after `step`, which is the median run, say where its time went. The last three are what
bare loops that only read or only multiply reach, and the share of the tighter limit that the step reaches.
"""

import argparse
import fnmatch
import itertools
import math
import multiprocessing
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.workloads import DEFAULT_MODEL, model_folder
from text_generation_server.distributed.group import RankGroup
from text_generation_server.kernels import Runtime, available_isas
from text_generation_server.kernels.memory import Arena
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import BLOCK_TOKENS
from text_generation_server.models.fused.architecture import Architecture, Block
from text_generation_server.models.fused.blocks.attention import Attention
from text_generation_server.models.fused.blocks.experts import Experts, MlpAndExperts
from text_generation_server.models.fused.decoder import FusedDecoder, Span
from text_generation_server.models.fused.families import read_architecture

STEP_TOKENS, CACHE_TOKENS, MOST_DRAFTED = 512, 36_000, 11
KERNELS = (
    "linear",
    "experts",
    "route",
    "head",
    "attention",
    "store",
    "scan",
    "convolve",
    "norm",
    "round",
    "barrier",
    "other",
)


def sequences(contexts: list[int], rows: list[int], shared: int = 0) -> list[Span]:
    """Each adds its rows to its context, and all have the blocks of the first `shared` tokens in common."""
    common = list(range(shared // BLOCK_TOKENS))
    free = itertools.count(len(common))
    return [
        Span(
            context,
            [(context + 37 * i) % 1000 for i in range(count)],
            common + [next(free) for _ in range(len(common) * BLOCK_TOKENS, context + count, BLOCK_TOKENS)],
            slot=slot,
        )
        for slot, (context, count) in enumerate(zip(contexts, rows, strict=True))
    ]


def shapes() -> Iterator[tuple[str, list[Span], bool]]:
    """A name, the step, and whether every row wants logits or only each sequence's last."""
    for rows in (1, 2, 4, 6, 8, 12):
        (span,) = sequences([192], [rows])
        yield f"draft-{rows}", [span._replace(accepted=(rows - 1) // 2, drafted=rows - 1)], True
    for rows in (16, 128):
        yield f"batch-{rows}", sequences([128 + 128 * i // rows for i in range(rows)], [1] * rows), True
    yield "prefix-16x1", sequences([1040] * 16, [1] * 16, shared=1000), False
    yield "prefix-16x1..6", sequences([1040] * 16, [1 + i % 6 for i in range(16)], shared=1000), False
    for rows in (128, 512):
        yield f"prefill-{rows}", sequences([0], [rows]), False
    yield "prefill-512@512", sequences([512], [512]), False
    yield "prefill-128@4000", sequences([4000], [128]), False
    for context in (1024, 8000):
        yield f"decode@{context}", sequences([context], [1]), True


class Hardware:
    """Neighbours on a shared host move both limits, so they are measured between the steps."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        memory = Arena().zeros((512 << 20,), np.uint8)
        memory[:] = 1
        self._parts = itertools.cycle(np.split(memory, 16))

    def limits(self) -> tuple[float, float]:
        """Bytes and operations a second."""
        return self._runtime.read_speed(next(self._parts)), self._runtime.multiply_speed()


def weights_for_a_token(block: Block) -> int:
    weights = sum(math.prod(shape) for shape in block.shapes().values() if len(shape) == 2)
    if isinstance(mixture := block.experts if isinstance(block, MlpAndExperts) else block, Experts):
        weights -= (mixture.router.experts - mixture.router.chosen) * weights_for_a_token(mixture.each[0])
    return weights


def work(model: Architecture, decoder: FusedDecoder, spans: list[Span], wanted: int) -> tuple[float, float]:
    """The bytes that a step must read, and the operations in its matrix products."""
    rows = sum(len(span.tokens) for span in spans)
    seen = sum(len(tokens) * (start + (len(tokens) + 1) / 2) for start, tokens, *_ in spans)
    parts = [sublayer.block for sublayer in model.sublayers]
    sizes = list(map(weights_for_a_token, parts))
    heads = [part.query_heads * part.head_dim for part in parts if isinstance(part, Attention)]
    products = rows * sum(sizes) + 2 * seen * sum(heads) + wanted * model.vocab_size * model.hidden_size
    # After the last layer's attention, only the wanted rows go on.
    products -= (rows - wanted) * (sizes[-1] + heads[-1] * model.hidden_size)
    blocks = len({block for span in spans for block in span.blocks})
    return decoder.weights_read() + blocks * sum(decoder.capacity.sizes[:2]), 2 * products


def run_rank(flags: argparse.Namespace, rank: int, rendezvous: Path) -> None:
    torch.set_num_threads(1)
    runtime, folder = Runtime(flags.cpu_kernels, flags.threads), model_folder(flags.model_id)
    model, group = read_architecture(read_config(folder)), RankGroup(rank, flags.shards, rendezvous)
    decoder = FusedDecoder(
        folder,
        model,
        runtime,
        group,
        step_tokens=STEP_TOKENS,
        cache_tokens=CACHE_TOKENS,
        quantize=flags.quantize,
        most_drafted=MOST_DRAFTED,
    )
    hardware = Hardware(runtime)
    if rank == 0:
        print(f"{runtime.isa}, {decoder.weight_bytes / 1e6:.0f} MB of weights in a shard")
        print(f"{'ms':18}", *(f"{name:>9}" for name in ("step", *KERNELS, "GB/s", "GOP/s", "% limit")))
    for name, spans, all_rows in shapes():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in flags.patterns):
            continue
        layout = decoder.cache.layout
        if any(len(decoder.cache.layer(layer)) < len(spans) for layer in layout.states):
            continue  # the cache has too few slots
        # Untouched blocks would all be one page of zeros, which never leaves the processor's cache.
        for layer in (*layout.full, *layout.windowed):
            decoder.cache.layer(layer)[: max(max(span.blocks) for span in spans) + 1] = 0x3C003C00
        ends = list(itertools.accumulate(len(span.tokens) for span in spans))
        wanted = range(ends[-1]) if all_rows else [end - 1 for end in ends]
        runs: list[list[float]] = []
        limits = []
        deadline = time.monotonic() + flags.seconds
        while group.minimum(int(len(runs) < 3 or time.monotonic() < deadline)):
            decoder.forward(spans, wanted)
            runs.append([1000 * seconds for _, seconds in decoder.timings()])
            limits.append(hardware.limits())
        split: dict[str, float] = defaultdict(float)
        for (kernel, _), spent in zip(decoder.timings(), sorted(runs, key=sum)[len(runs) // 2], strict=True):
            split[kernel if kernel in KERNELS else "other"] += spent
        figures = [sum(split.values()), *(split[kernel] for kernel in KERNELS)]
        speeds = np.median(limits, axis=0)
        least = max(work(model, decoder, spans, len(wanted)) / speeds / [1, flags.shards])
        figures += [*(speeds / 1e9), 1e5 * least / figures[0]]
        if rank == 0:
            print(f"{name:18}", *(f"{figure:9.2f}" for figure in figures), flush=True)
    group.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--cpu-kernels", default=available_isas()[0])
    parser.add_argument("--threads", type=int, default=2, help="in each shard")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1, help="for each shape")
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the shapes' names")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder) / "rendezvous"
        for rank in range(1, flags.shards):
            multiprocessing.Process(target=run_rank, args=(flags, rank, rendezvous), daemon=True).start()
        run_rank(flags, 0, rendezvous)


if __name__ == "__main__":
    main()
