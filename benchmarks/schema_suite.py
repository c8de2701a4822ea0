"""The JSON Schema Test Suite: the valid instances accepted and the invalid let through, beside llguidance.

An instance is written as `json.dumps` writes it, so a valid one whose keys are out of order is stopped.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from benchmarks.schema_engines import Engines
from text_generation_server.grammar import GrammarError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the suite's folder, which holds draft2020-12")
    parser.add_argument("--sample", type=int, help="run this many schemas, drawn with a fixed seed")
    parser.add_argument("--failures", action="store_true", help="list the tests that our engine fails")
    arguments = parser.parse_args()

    folder = arguments.path / "draft2020-12"
    groups = [
        (file.relative_to(folder), group)
        for file in sorted(folder.rglob("*.json"))
        for group in json.loads(file.read_bytes())
    ]
    if arguments.sample:
        groups = random.Random(0).sample(groups, min(arguments.sample, len(groups)))
    engines = Engines()
    tallies: dict[tuple[str, str], Counter[str]] = {}
    for file, group in groups:
        for engine, compiler in engines.compilers.items():
            tally = tallies.setdefault((str(file.parent).replace(".", "required"), engine), Counter())
            try:
                start, refusal = compiler(group["schema"]), ""
            except GrammarError as error:
                start, refusal = None, str(error)
            tally.update(schemas=1, refused=start is None)
            for test in group["tests"]:
                tokens = engines.tokens(test["data"])
                accepted = start is not None and start().validate(tokens) == len(tokens)
                kind = "valid" if test["valid"] else "invalid"
                tally.update({kind: 1, f"{kind} accepted": accepted})
                if arguments.failures and engine == "ours" and accepted != test["valid"]:
                    print(f"{file}: {kind}: {group['description']}: {test['description']}. {refusal}")

    print(
        "| Tests | Engine | Schemas refused | Valid accepted | Invalid let through |\n|---|---|---|---|---|"
    )
    for (part, engine), tally in sorted(tallies.items(), reverse=True):
        share = tally["valid accepted"] / max(tally["valid"], 1)
        print(
            f"| {part} | {engine} | {tally['refused']} of {tally['schemas']} "
            f"| {tally['valid accepted']} of {tally['valid']} ({share:.1%}) "
            f"| {tally['invalid accepted']} of {tally['invalid']} |"
        )


if __name__ == "__main__":
    main()
