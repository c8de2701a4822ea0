"""Runs the same workloads on any number of servers in turn, and writes a table and a chart.

Every result is stored at once. The same command resumes a run that was cut short, and more `--runs`, servers
or workloads extend it. The table and the chart are written beside the results.
"""

import argparse
import math
import random
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks import chart, natural, report
from benchmarks.load import Body, Client
from benchmarks.results import Record, Results
from benchmarks.servers import Config, Server, ServerError, chosen, cleanup, read_configs
from benchmarks.workloads import WORKLOADS, RunError, Vocabulary, Workload

_ROUTER = "text_generation_router"


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model, self.configs = read_configs(options.servers)
        self.results = Results(options.results, self.model)
        self.vocabulary = Vocabulary(self.model)
        self.failures: list[str] = []
        scales = dict(options.requests_scale)
        self.workloads = {
            name: WORKLOADS[name].scaled(scales.get(name, scales.get("", 1))) for name in options.workloads
        }
        # Servers that join later get the prompts that the others had.
        self.seed = self.results.records[0]["seed"] if self.results.records else random.getrandbits(48)

    def run(self) -> None:
        deadline = time.monotonic() + 60 * self.options.minutes
        needed = {config.name: config for _, _, config in self._turns()}
        for name in {name for _, name, _ in self._turns()}:
            self._bodies(name, self.options.runs - 1)  # so that missing data is found before servers start
        with cleanup() as stack:
            started, ready = [], {}
            for config in needed.values():
                try:
                    started.append(stack.enter_context(Server(config, self.model)))
                except ServerError as error:
                    self._fail(error)
            for server in started:
                try:
                    ready[server.config.name] = server, server.connect(self.options.timeout)
                except ServerError as error:
                    self._fail(error)
                server.pause()
            for run, name, config in self._turns():
                if time.monotonic() > deadline:
                    return
                if config.name in ready:
                    self._take_turn(run, name, *ready[config.name])

    def write(self) -> None:
        standings = report.standings(self.results.records, self.configs)
        table = report.table(standings)
        if self.failures:  # a peer that is missing flatters the ratios
            table += "\n### Missing from these figures\n\n" + "".join(f"- {each}\n" for each in self.failures)
        print(table)
        if standings:
            self.options.results.with_suffix(".md").write_text(table)
            self.options.results.with_suffix(".svg").write_text(chart.draw(self.model, standings))

    def _fail(self, reason: object) -> None:
        _say(reason)
        self.failures.append(str(reason).partition("\n")[0])

    def _turns(self) -> Iterator[tuple[int, str, Config]]:
        """What is left to run. Every workload has its first run before any has a second."""
        configs = chosen(self.configs, self.options.only)
        for run in range(self.options.runs):
            for name in self.workloads:
                for config in reversed(configs) if run % 2 else configs:
                    if config.takes(name) and self._is_due(run, name, config):
                        yield run, name, config

    def _is_due(self, run: int, name: str, config: Config) -> bool:
        own = (name, self.workloads[name].requests)
        records = [each for each in self.results.records if (each["workload"], each["requests"]) == own]
        if any(each["server"] == config.name and each["run"] == run for each in records):
            return False
        earlier = [each for each in records if each["run"] < run]
        standings = report.standings(earlier, self.configs)
        return not standings or standings[0].lag_in_group(config) <= self.options.drop_behind

    def _take_turn(self, run: int, name: str, server: Server, client: Client) -> None:
        workload, label = self.workloads[name], f"run {run + 1}, {name}, {server.config.name}"
        server.resume()
        try:
            record = self._measure(workload, self._bodies(name, run), server, client)
        except RunError as error:
            self._fail(f"{label}: FAILED: {error}")
        else:
            turn = {"workload": name, "requests": workload.requests, "run": run, "seed": self.seed}
            self.results.add(server=server.config.name, **turn, **record)
            _say(f"{label}: {report.listed(record['figures'])} ({record['seconds']:.0f} s)")
        server.settle()
        server.pause()

    def _bodies(self, name: str, run: int) -> list[Body]:
        workload = self.workloads[name]
        if not workload.deck:
            rng = random.Random(f"{self.seed} {name} {workload.requests} {run}")
            return workload.bodies(self.vocabulary, rng)
        if not self.options.data:
            sys.exit(f"{name} needs --data")
        try:
            deck = workload.deck(self.options.data)
        except OSError as error:
            sys.exit(f"{name}: {error}")
        bodies = natural.deal(deck, workload.clients, workload.requests, run, self.seed)
        if len(bodies) < workload.requests:
            sys.exit(f"the data has too few requests for run {run + 1} of {name}; ask for fewer --runs")
        return bodies

    def _measure(self, workload: Workload, bodies: list[Body], server: Server, client: Client) -> Record:
        workload.warm_up(client)
        before = _clocks(server)
        replies = workload.send(client, bodies)
        spent = {name: reading - before[name] for name, reading in _clocks(server).items()}
        figures = workload.figures(replies)
        tokens = sum(reply.new_tokens for reply in replies)
        if spent["router"] and tokens > len(replies):
            figures["µs of router CPU a token"] = 1e6 * spent["router"] / tokens
        others = max(0.0, spent.pop("machine") - spent["server"] - spent["client"])
        return {"figures": figures, "seconds": spent.pop("wall"), "cpu_seconds": spent | {"others": others}}


def _clocks(server: Server) -> dict[str, float]:
    machine = psutil.cpu_times()
    return {
        "server": server.cpu_seconds(),
        "router": server.cpu_seconds(_ROUTER),
        "client": time.process_time(),
        "machine": machine.user + machine.nice + machine.system,
        "wall": time.perf_counter(),
    }


def _say(message: object) -> None:
    print(message, file=sys.stderr, flush=True)


def _scale(text: str) -> tuple[str, float]:
    name, _, factor = text.rpartition("=")
    if name and name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"there is no workload {name!r}")
    return name, float(factor)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("servers", type=Path, help="a file like benchmarks/servers.example.toml")
    add("--data", type=Path, metavar="FOLDER", help="with prompts.jsonl and tool-calls.jsonl")
    add("--results", type=Path, default=Path("build/compare.jsonl"))
    add("--only", nargs="+", metavar="NAME", help="run only these servers")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--runs", type=int, default=3, help="of each workload on each server; the median counts")
    add(
        "--requests-scale",
        nargs="+",
        type=_scale,
        default=[],
        metavar="[WORKLOAD=]FACTOR",
        help="send fewer or more requests; the report shows each workload at the size that it last ran at",
    )
    add(
        "--drop-behind",
        type=float,
        nargs="?",
        const=1.5,
        default=math.inf,
        metavar="FACTOR",
        help="skip a server's later runs of a workload once another of its group is this far ahead (1.5)",
    )
    add("--minutes", type=float, default=math.inf, help="begin no run after this long")
    add("--timeout", type=float, default=Client.timeout, help="seconds for one request")
    add("--report", action="store_true", help="run nothing, and write the table and the chart")
    comparison = Comparison(parser.parse_args(arguments))
    try:
        if not comparison.options.report:
            comparison.run()
    finally:
        comparison.write()


if __name__ == "__main__":
    main()
