"""Runs a tiny random model of every causal LM in transformers, and writes the lists in docs/models.md.

A model counts as served if the backend accepts it and its logits agree with transformers' in float32.
One that is accepted and disagrees makes this script fail.
"""

import argparse
import multiprocessing
import random
import re
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.tiny_configs import VOCABULARY, save_tiny
from text_generation_proto.launch import StartupError
from text_generation_server import kernels
from text_generation_server.distributed.group import RankGroup
from text_generation_server.models.config import read_config
from text_generation_server.models.decoder import BLOCK_TOKENS, Span
from text_generation_server.models.hf.decoder import HfDecoder

PAGE = Path(__file__).parents[1] / "docs/models.md"
_SEQUENCES = [random.Random(length).choices(range(3, VOCABULARY - 1), k=length) for length in (70, 33, 17)]
_BLOCKS = 16
ROUNDING = 0.02  # the kernels keep 8 bits of an activation on some processors, and 11 or more on others


def load(folder, group=None, dtype=torch.bfloat16, native=True, quantize=None, int8_cache=False, **reading):
    return HfDecoder(
        read_config(folder, **{"max_total_tokens": _BLOCKS * BLOCK_TOKENS} | reading),
        kernels.Runtime(kernels.available_isas()[0], 1) if native else None,
        group or RankGroup(0, 1, folder),
        device=torch.device("cpu"),
        dtype=dtype,
        step_tokens=256,
        cache_tokens=64 * BLOCK_TOKENS,
        quantize=quantize,
        int8_cache=int8_cache,
        most_drafted=8,
    )


def errors_of(decoder, folder, **loading):
    """For each row, relative to the spread of transformers' logits. The steps mix chunks of all sequences."""
    rng = random.Random(0)
    free = rng.sample(range(_BLOCKS), _BLOCKS)
    tables = [[free.pop() for _ in range(0, len(tokens), BLOCK_TOKENS)] for tokens in _SEQUENCES]
    rows = [[] for _ in _SEQUENCES]
    while pending := [i for i, tokens in enumerate(_SEQUENCES) if len(rows[i]) < len(tokens)]:
        spans = [
            Span(len(rows[i]), _SEQUENCES[i][len(rows[i]) :][: rng.choice([1, 5, 21])], tables[i], slot=i)
            for i in pending
        ]
        owners = [i for i, span in zip(pending, spans, strict=True) for _ in span.tokens]
        for i, row in zip(owners, decoder.forward(spans, range(len(owners))), strict=True):
            rows[i].append(row.clone())

    return _errors(torch.stack([row for each in rows for row in each]).cpu(), folder, **loading)


def kernel_error(folder, group=None):
    """The error that nine rows in ten stay below, unless rounding explains a large one.

    Some kernels round as bfloat16 does. That sends a few tokens to other experts, which shifts the rest of
    their sequences, and it costs some tiny models much. If the median row is no worse than it is from
    transformers in bfloat16, the model is judged by its worst row in float32.
    """
    errors = errors_of(load(folder, group), folder)
    if (error := float(errors.quantile(0.9))) < ROUNDING:
        return error
    if errors.median() > _errors(_own_logits(folder, torch.bfloat16), folder).median():
        return error
    return float(errors_of(load(folder, group, torch.float32, native=False), folder).max())


def _errors(logits, folder, **loading):
    expected = _own_logits(folder, torch.float32, **loading)
    return (logits - expected).norm(dim=-1) / (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)


@torch.no_grad()
def _own_logits(folder, dtype, **loading):
    loading |= {"dtype": dtype, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **loading)
    return torch.cat([model(torch.tensor([each]), use_cache=False).logits[0].float() for each in _SEQUENCES])


def try_models(folders, rank=0, ranks=1, rendezvous=None):
    """For each model, why it was refused, or else its `kernel_error`."""
    _quieten()
    group = RankGroup(rank, ranks, rendezvous)
    results = []
    for folder in folders:
        try:
            results.append(kernel_error(folder, group))
        except StartupError as error:
            results.append(str(error))
    return results


def try_sharded(folders, ranks=2):
    with tempfile.TemporaryDirectory() as private:
        pool = ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn"))
        rendezvous = Path(private) / "rendezvous"
        futures = [pool.submit(try_models, folders, rank, ranks, rendezvous) for rank in range(ranks)]
        try:
            return futures[0].result(timeout=60 + 10 * len(folders))
        finally:
            for process in pool._processes.values():  # a rank whose peer failed would wait for ever
                process.kill()


def _quieten():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()


def _verdict(result):
    if isinstance(result, float):
        return "served" if result < ROUNDING else "WRONG"
    reason = re.sub(r"^cannot serve this \S+ model: |^\S+ (?=is an)", "", result).partition(";")[0]
    return "its code fails in a flattened step" if re.match(r"\w+Error", reason) else reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types to try; the page is written only without any")
    options = parser.parse_args()
    _quieten()
    lists = defaultdict(list)
    with tempfile.TemporaryDirectory() as root:
        served = []
        for name in options.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            try:
                folder = save_tiny(Path(root) / name, name)
            except Exception as error:
                print(name, "not built:", repr(error)[:200], flush=True)
                lists["Not tried: the script can't shrink its config"].append(name)
                continue
            (result,) = try_models([folder])
            print(name, str(result)[:300], flush=True)
            if (verdict := _verdict(result)) == "served":
                served.append(folder)
            else:
                lists[verdict if verdict == "WRONG" else f"Refused: {verdict}"].append(name)
        for folder, result in zip(served, try_sharded(served), strict=True):
            print(folder.name, "on 2 shards:", str(result)[:300])
            titles = {"served": "Served, also on 2 shards", "WRONG": "WRONG"}
            lists[titles.get(_verdict(result), "Served on 1 shard")].append(folder.name)
    if wrong := lists.get("WRONG"):
        sys.exit(f"accepted, but with other logits than transformers': {', '.join(wrong)}")
    if options.types:
        print(_listed(lists))
    else:
        lead = "\nModel types in transformers"
        before = PAGE.read_text().partition(lead)[0]
        PAGE.write_text(f"{before}{lead} {transformers.__version__}:\n\n{_listed(lists)}\n")


def _listed(lists):
    order = sorted(
        lists, key=lambda title: (not title.startswith("Served"), title[0] == "N", -len(lists[title]))
    )
    items = (f"- **{title}** ({len(lists[title])}): {', '.join(lists[title])}" for title in order)
    wrapped = (textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items)
    return "\n".join(wrapped)


if __name__ == "__main__":
    main()
