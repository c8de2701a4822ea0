"""How often any servers are right on generated tasks with known answers.

Every answer is stored, so servers can be run at different times, and a run that was cut short goes on.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.load import Reply
from benchmarks.results import Record, Results, markdown
from benchmarks.servers import Config, Server, ServerError, chosen, cleanup, read_configs
from benchmarks.tasks import KINDS, UNPROMPTED, make_tasks
from benchmarks.tasks.task import Task

WORKLOAD = "accuracy"  # its name in a server's `workloads`
Key = tuple[str, int]  # a kind, and a task's place among those of the kind


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("servers", type=Path, help="a file like benchmarks/servers.example.toml")
    parser.add_argument("--results", type=Path, default=Path("build/accuracy.jsonl"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these servers")
    parser.add_argument("--model", help="in place of the file's")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--tasks", type=int, default=30, help="of each kind")
    parser.add_argument("--seed", type=int, default=1, help="0 gives the tasks that the hints were tuned on")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--report", action="store_true", help="run nothing, and print the table")
    options = parser.parse_args(arguments)
    model, configs = read_configs(options.servers)
    model = options.model or model
    results = Results(options.results, model)
    tasks = {
        (kind, index): task
        for kind in options.kinds
        for index, task in enumerate(make_tasks(kind, options.tasks, options.seed))
    }

    def stored() -> list[Record]:
        return [each for each in results.records if each["seed"] == options.seed and _key(each) in tasks]

    for config in [] if options.report else chosen(configs, options.only):
        done = {_key(each) for each in stored() if each["server"] == config.name}
        missing = {key: task for key, task in tasks.items() if key not in done}
        if missing and config.takes(WORKLOAD):
            try:
                _run(config, model, missing, results, options)
            except ServerError as error:
                print(error, file=sys.stderr)
    print(table(stored()))


def _key(record: Record) -> Key:
    return record.get("kind", ""), record["task"]


def _run(
    config: Config, model: str, tasks: dict[Key, Task], results: Results, options: argparse.Namespace
) -> None:
    keys = list(tasks)

    def store(place: int, reply: Reply) -> None:
        (kind, index), task = keys[place], tasks[keys[place]]
        if reply.error:  # no answer at all says nothing about accuracy; the next run asks again
            print(f"{config.name}, {kind} {index}: {reply.error}", file=sys.stderr)
            return
        answer = task.read(reply)
        results.add(
            server=config.name,
            seed=options.seed,
            kind=kind,
            task=index,
            answer=reply.text,
            valid=answer is not None,
            correct=task.judge(answer),
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
        )

    print(f"{config.name}: {len(tasks)} tasks", file=sys.stderr)
    with cleanup() as stack:
        client = stack.enter_context(Server(config, model)).connect()
        client.send([task.body(config.dialect) for task in tasks.values()], options.clients, store)


def table(records: Sequence[Record]) -> str:
    """A task is right only if all its fields are."""
    servers = list(dict.fromkeys(record["server"] for record in records))

    def row(label: str, kinds: Sequence[str]) -> list[str]:
        among = [record for record in records if record["kind"] in kinds]
        scores = (
            [all(each["correct"].values()) for each in among if each["server"] == name] for name in servers
        )
        return [label, *map(_percent, scores)]

    rows = [row(kind, [kind]) for kind in KINDS]
    rows.insert(len(UNPROMPTED), row("All of the above", list(KINDS)[: len(UNPROMPTED)]))
    rows = [each for each in rows if any(each[1:])]
    own = [[record for record in records if record["server"] == name] for name in servers]
    rows.append(["Valid", *(f"{sum(each['valid'] for each in given)} of {len(given)}" for given in own)])
    for label, name in (("Tokens in", "prompt_tokens"), ("Tokens out", "new_tokens")):
        rows.append([label, *(f"{fmean(each[name] for each in given):.0f}" for given in own)])
    return markdown(["Tasks right, %", *servers], rows) + "\n± is one standard error."


def _percent(values: Sequence[bool]) -> str:
    if len(values) < 2:
        return ""
    return f"{100 * fmean(values):.0f} ± {100 * stdev(values) / math.sqrt(len(values)):.0f}"


if __name__ == "__main__":
    main()
