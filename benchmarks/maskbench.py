"""MaskBench: how many real schemas pass, and what masks cost, beside bare llguidance.

A schema passes if it compiles, every valid instance gets to its end, and every invalid one is stopped.
"""

import argparse
import heapq
import json
import lzma
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.schema_engines import Engines, Run
from text_generation_server.grammar import GrammarError
from text_generation_server.grammar.internal import KEY_ORDERS

OUTCOMES = ("pass", "refused", "valid stopped", "invalid let through", "crash")

Step = tuple[float, float]  # seconds to fill a mask, and to accept a token


@dataclass
class Result:
    outcome: str = "pass"
    detail: str = ""
    first_mask: float | None = None  # seconds, compiling included
    masks: list[Step] = field(default_factory=list)


def measure(
    engines: Engines, engine: str, schema: Any, tests: list[tuple[bool, list[int]]], timed: bool
) -> Result:
    result = Result()
    try:
        began = perf_counter()
        start = engines.compilers[engine](schema)
        start().fill()
        result.first_mask = perf_counter() - began
        for number, (valid, tokens) in enumerate(tests):
            reached = follow(start, tokens, engines.row, result.masks) if timed else start().validate(tokens)
            if reached == len(tokens) and not valid:
                return Result("invalid let through", f"test {number}")
            if reached < len(tokens) and valid:
                result.outcome, result.detail = "valid stopped", f"test {number}, token {reached}"
    except GrammarError as error:
        return Result("refused", str(error)[:200])
    except Exception as error:
        return Result("crash", repr(error)[:200])
    return result


def follow(start: Callable[[], Run], tokens: list[int], row: np.ndarray, times: list[Step]) -> int:
    """How many tokens the masks allow."""
    fill, accept, _ = start()
    for count, token in enumerate(tokens):
        began = perf_counter()
        fill()
        filled = perf_counter()
        if not row[token >> 5] >> (token & 31) & 1:
            return count
        resumed = perf_counter()
        accept(token)
        times.append((filled - began, perf_counter() - resumed))
    return len(tokens)


def report(results: dict[str, list[Result]], timed: bool) -> None:
    print(f"| Engine | Schemas | {' | '.join(map(str.capitalize, OUTCOMES))} |\n{'|---' * 7}|")
    for engine, rows in results.items():
        counts = Counter(row.outcome for row in rows)
        others = " | ".join(str(counts[outcome]) for outcome in OUTCOMES[1:])
        print(f"| {engine} | {len(rows)} | {counts['pass'] / len(rows):.2%} | {others} |")
    if not timed:
        return
    shared = [pair for pair in zip(*results.values(), strict=True) if all(r.outcome == "pass" for r in pair)]
    print(f"\nOn the {len(shared)} schemas that both pass (p50, p99):\n")
    print("| Engine | First mask, ms | Mask, µs | Mask and accept, µs |\n|---|---|---|---|")
    figures = []
    for rows in zip(*shared, strict=True):
        steps = np.array([step for row in rows for step in row.masks]) * 1e6
        samples = [row.first_mask * 1e3 for row in rows], steps[:, 0], steps.sum(axis=1)
        figures.append(np.array([np.percentile(sample, [50, 99]) for sample in samples]))
    for name, table in zip([*results, "ratio"], [*figures, figures[0] / figures[1]], strict=True):
        print(f"| {name} | {' | '.join(f'{p50:.2f}, {p99:.2f}' for p50, p99 in table)} |")


def slowest(lines: list[bytes], results: list[Result], count: int) -> str:
    """The schemas that are slowest to compile, at their worst token and on average, one on each line."""
    costs: dict[str, Callable[[Result], float]] = {
        "first mask": lambda result: result.first_mask or 0,
        "worst token": lambda result: max(map(sum, result.masks), default=0),
        "mean token": lambda result: sum(map(sum, result.masks)) / max(len(result.masks), 1),
    }
    reasons: dict[int, str] = {}
    for reason, cost in costs.items():
        others = ((cost(result), at) for at, result in enumerate(results) if at not in reasons)
        reasons |= {at: reason for _, at in heapq.nlargest(count, others)}
    cases = ((json.loads(lines[at]), reason) for at, reason in reasons.items())
    entries = (
        {"name": f"{case['name']} ({reason})", "grammar": {"type": "json", "value": case["schema"]}}
        for case, reason in cases
    )
    return "".join(f"{json.dumps(entry)}\n" for entry in entries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="maskbench.jsonl, or the same as .xz")
    parser.add_argument("--sample", type=int, help="run this many schemas, drawn with a fixed seed")
    parser.add_argument("--no-masks", action="store_true", help="only pass or fail, which is much faster")
    parser.add_argument("--failures", action="store_true", help="list the schemas that our engine fails")
    parser.add_argument("--key-order", choices=KEY_ORDERS, help="of our engine (default: required)")
    parser.add_argument("--slowest", type=Path, metavar="FILE", help="write 12 for `neighbours --grammars`")
    arguments = parser.parse_args()

    with (lzma.open if arguments.path.suffix == ".xz" else open)(arguments.path, "rb") as file:
        lines = file.readlines()
    if arguments.sample:
        lines = random.Random(0).sample(lines, min(arguments.sample, len(lines)))
    engines = Engines(arguments.key_order)
    results: dict[str, list[Result]] = {engine: [] for engine in engines.compilers}
    for number, case in enumerate(map(json.loads, lines)):
        tests = [(test["valid"], engines.tokens(test["data"])) for test in case["tests"]]
        for engine in sorted(results, reverse=number % 2 == 1):  # neither always finds the caches warm
            results[engine].append(measure(engines, engine, case["schema"], tests, not arguments.no_masks))
        if arguments.failures and (ours := results["ours"][-1]).outcome != "pass":
            print(f"{case['name']}: {ours.outcome}: {ours.detail}", flush=True)
    if arguments.slowest:
        arguments.slowest.write_text(slowest(lines, results["ours"], 4))
    report(results, not arguments.no_masks)


if __name__ == "__main__":
    main()
