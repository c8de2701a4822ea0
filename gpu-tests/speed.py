"""Workloads through the launcher, beside `transformers.generate` on the same GPU and weights."""

import random
import sys
import time
from dataclasses import replace
from typing import NamedTuple

import torch
from harness import DEVICE, report, report_header, report_row, scaled, synchronize
from launching import graph_sizes, launched_on_one_gpu, metric
from random_models import folder_of
from transformers import AutoModelForCausalLM

from benchmarks.load import Client
from benchmarks.workloads import WORKLOADS, Prefill, RunError, Vocabulary, Workload, seconds

RUNS = scaled(2, 1)
_STEP_METRICS = ("inference_duration_count", "inference_duration_sum", "forward_duration_sum")


class Mixed(Workload):
    """Lengths with a long tail around the given ones, as in chats. Every run has the same lengths."""

    def bodies(self, vocabulary, rng):
        lengths = random.Random(0)

        def around(median):
            return round(median * min(lengths.lognormvariate(0, 0.8), 3)) + 1

        return [
            body
            for _ in range(self.requests)
            for body in Workload(1, 1, around(self.prompt_tokens), around(self.new_tokens)).bodies(
                vocabulary, rng
            )
        ]


CHOSEN = {
    "mixed1": Mixed(clients=1, requests=3, prompt_tokens=200, new_tokens=100),
    "mixed16": Mixed(clients=16, requests=32, prompt_tokens=200, new_tokens=100),
    "mixed64": Mixed(clients=64, requests=128, prompt_tokens=200, new_tokens=100),
    "prefill": Prefill(clients=1, requests=3, prompt_tokens=1024, new_tokens=1),
    **{name: WORKLOADS[name] for name in ("long", "json")},
}


class Run(NamedTuple):
    seconds: float
    figures: dict[str, float]
    lengths: list[tuple[int, int]]  # of each request's prompt and answer
    step_seconds: float
    shard_share: float  # of the run's time


def measure(server, workload, vocabulary, seed):
    before = [metric(server, f"tgi_batch_{name}") for name in _STEP_METRICS]
    replies = workload.send(Client(server.url, timeout=90), workload.bodies(vocabulary, random.Random(seed)))
    figures, took = workload.figures(replies), seconds(replies)
    if figures.get("% valid", 100) < 100:
        raise RunError(f"only {figures['% valid']:.0f}% of the documents are valid")
    steps, stepping, in_shard = (
        metric(server, f"tgi_batch_{name}") - earlier
        for name, earlier in zip(_STEP_METRICS, before, strict=True)
    )
    lengths = [(reply.prompt_tokens, reply.new_tokens) for reply in replies]
    return Run(
        took, {name: figures[name] for name in workload.metrics}, lengths, stepping / steps, in_shard / took
    )


def serve(model, workloads):
    """The best run of each workload that succeeds."""
    vocabulary, results, start = Vocabulary(str(folder_of(model))), {}, time.perf_counter()
    with launched_on_one_gpu(model) as (server, log):
        kernels, took = server.http.get("/info").json()["kernels"], time.perf_counter() - start
        report(f"## {model}\n\nReady after {took:.0f} s, with {kernels} and graphs for {graph_sizes(log)}.\n")
        report_header("Workload", "Clients", "Best run", "Slowest / best", "ms a step", "Time in the shard")
        for name, workload in workloads.items():
            try:
                workload.warm_up(Client(server.url))
                runs = [measure(server, workload, vocabulary, f"{name} {run}") for run in range(RUNS)]
            except RunError as error:
                report_row(f"`{name}`", workload.clients, f"FAILED: {error}", "", "", "")
                continue
            results[name] = best = min(runs, key=lambda run: run.seconds)
            report_row(
                f"`{name}`",
                workload.clients,
                ", ".join(f"{value:,.1f} {unit}" for unit, value in best.figures.items()),
                f"{max(run.seconds for run in runs) / best.seconds:.2f}",
                f"{1000 * best.step_seconds:.1f}",
                f"{best.shard_share:.0%}",
            )
    report()
    return results


def generate(model, lengths, clients):
    """The seconds for as many tokens without a grammar, in padded batches that end with their longest."""
    start = time.perf_counter()
    for first in range(0, len(lengths), clients):
        prompts, answers = zip(*lengths[first : first + clients], strict=True)
        mask = torch.arange(max(prompts), 0, -1) <= torch.tensor(prompts)[:, None]
        model.generate(
            input_ids=torch.randint(128000, mask.shape, device=DEVICE),
            attention_mask=mask.long().to(DEVICE),
            do_sample=False,
            max_new_tokens=max(answers),
            min_new_tokens=max(answers),
            pad_token_id=0,
        )
    synchronize()
    return time.perf_counter() - start


def main(name):
    workloads = scaled(CHOSEN, {key: _tiny(workload) for key, workload in CHOSEN.items()})
    ours = serve(name, workloads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which would flatter us
    model = AutoModelForCausalLM.from_pretrained(folder_of(name), dtype=torch.bfloat16, device_map=DEVICE)
    report_header("Workload", "Seconds", "Seconds for `generate`", "Ratio")
    for key, run in ours.items():
        clients = workloads[key].clients
        generate(model, [(prompt, 2) for prompt, _ in run.lengths[:clients]], clients)
        theirs = generate(model, run.lengths, clients)
        report_row(f"`{key}`", f"{run.seconds:.2f}", f"{theirs:.2f}", f"{theirs / run.seconds:.2f}x")
    report()
    if failed := workloads.keys() - ours.keys():
        sys.exit(f"no figure for {', '.join(sorted(failed))}")


def _tiny(workload):
    clients, new_tokens = min(workload.clients, 2), 96 if "valid documents/s" in workload.metrics else 3
    return replace(workload, clients=clients, requests=clients, prompt_tokens=12, new_tokens=new_tokens)


if __name__ == "__main__":
    main(sys.argv[1])
