"""Field accuracy of any servers on generated extraction tasks with known answers.

Every answer is stored, so servers can be run at different times, and a run that was cut short goes on.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.extraction import Task, make_tasks
from benchmarks.load import Reply
from benchmarks.results import Record, Results, markdown
from benchmarks.servers import Config, Server, ServerError, chosen, cleanup, read_configs

WORKLOAD = "accuracy"  # its name in a server's `workloads`


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("servers", type=Path, help="a file like benchmarks/servers.example.toml")
    parser.add_argument("--results", type=Path, default=Path("build/accuracy.jsonl"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these servers")
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--report", action="store_true", help="run nothing, and print the table")
    options = parser.parse_args(arguments)
    model, configs = read_configs(options.servers)
    results = Results(options.results, model)
    tasks = make_tasks(options.tasks, options.seed)

    def stored() -> list[Record]:
        return [
            each for each in results.records if each["seed"] == options.seed and each["task"] < len(tasks)
        ]

    for config in [] if options.report else chosen(configs, options.only):
        done = {each["task"] for each in stored() if each["server"] == config.name}
        missing = {index: task for index, task in enumerate(tasks) if index not in done}
        if missing and config.takes(WORKLOAD):
            try:
                _run(config, model, missing, results, options)
            except ServerError as error:
                print(error, file=sys.stderr)
    print(table(stored()))


def _run(
    config: Config, model: str, tasks: dict[int, Task], results: Results, options: argparse.Namespace
) -> None:
    indices = list(tasks)

    def store(place: int, reply: Reply) -> None:
        index = indices[place]
        if reply.error:  # no answer at all says nothing about accuracy; the next run asks again
            print(f"{config.name}, task {index}: {reply.error}", file=sys.stderr)
            return
        results.add(
            server=config.name,
            seed=options.seed,
            task=index,
            answer=reply.text,
            valid=reply.document is not None,
            correct=tasks[index].correct(reply.document),
            prompt_tokens=reply.prompt_tokens,
            new_tokens=reply.new_tokens,
        )

    print(f"{config.name}: {len(tasks)} tasks", file=sys.stderr)
    with cleanup() as stack:
        client = stack.enter_context(Server(config, model)).connect()
        client.send([task.body() for task in tasks.values()], options.clients, store)


def table(records: Sequence[Record]) -> str:
    """A task's score is its share of right fields. Errors are over tasks, as a task's fields go together."""
    answers: dict[str, dict[int, Record]] = {}
    for record in records:
        answers.setdefault(record["server"], {})[record["task"]] = record
    scores = {
        server: {task: fmean(record["correct"].values()) for task, record in own.items()}
        for server, own in answers.items()
    }
    best = max(scores, key=lambda server: (len(scores[server]), fmean(scores[server].values())), default=None)
    rows = []
    for server, own in scores.items():
        differences = [score - scores[best][task] for task, score in own.items() if task in scores[best]]
        given = answers[server].values()
        rows.append(
            [
                server,
                str(len(own)),
                str(sum(record["valid"] for record in given)),
                _percent(list(own.values())),
                "best" if server == best else _percent(differences, sign="+"),
                f"{fmean(record['prompt_tokens'] for record in given):.0f}",
                f"{fmean(record['new_tokens'] for record in given):.0f}",
            ]
        )
    header = ["Server", "Tasks", "Valid", "Fields right, %", "Paired difference", "Tokens in", "Tokens out"]
    return markdown(header, rows) + "\n± is one standard error."


def _percent(values: Sequence[float], sign: str = "") -> str:
    if len(values) < 2:
        return ""
    return f"{100 * fmean(values):{sign}.1f} ± {100 * stdev(values) / math.sqrt(len(values)):.1f}"


if __name__ == "__main__":
    main()
