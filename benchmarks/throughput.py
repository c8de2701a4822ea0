"""Tokens per second through HTTP beside `transformers.generate`, on random words.

Flags that this script doesn't know go to the launcher.
"""

import argparse
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import median

from benchmarks import baseline, servers
from benchmarks.workloads import DEFAULT_MODEL, WORKLOADS, Vocabulary, model_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument(
        "--runs", type=int, default=3, help="of each workload on the server; the median counts"
    )
    parser.add_argument(
        "--baselines", nargs="*", default=["bfloat16", "float32"], help="dtypes for transformers"
    )
    parser.add_argument("--baseline-device", default="cpu", help="where transformers runs")
    options, launcher_flags = parser.parse_known_args()
    folder = model_folder(options.model_id)
    vocabulary = Vocabulary(str(folder))
    workloads = {"1": replace(WORKLOADS["batch"], clients=1, requests=3), "16": WORKLOADS["batch"]}

    with servers.launched(options.model_id, launcher_flags) as server:
        client = server.connect()
        ours = {
            name: median(workload.measure(client, vocabulary)["tokens/s"] for _ in range(options.runs))
            for name, workload in workloads.items()
        }

    print("| Clients | Tokens/s |", *(f"`generate`, {dtype} | Ratio |" for dtype in options.baselines))
    print("|---|---|" + "---|---|" * len(options.baselines))
    for name, workload in workloads.items():
        cells = [name, f"{ours[name]:.1f}"]
        for dtype in options.baselines:
            prompts = [body["prompt"] for body in workload.bodies(vocabulary, random.Random())]
            theirs = _in_a_new_process(
                baseline.tokens_per_second, str(folder), dtype, workload, prompts, options.baseline_device
            )
            cells += [f"{theirs:.1f}", f"{ours[name] / theirs:.1f}x"]
        print("|", " | ".join(cells), "|", flush=True)


def _in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    main()
