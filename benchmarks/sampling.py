"""What sampling features cost at 16 rows, as a share of greedy throughput.

Flags that this script doesn't know go to the launcher.
"""

import argparse
from dataclasses import replace
from statistics import median

from benchmarks import servers
from benchmarks.workloads import DEFAULT_MODEL, Vocabulary, Workload

# Prompts are short, so that nearly all the time is spent in steps that sample.
WORKLOAD = Workload(clients=16, requests=16, prompt_tokens=4, new_tokens=96)

CASES = {
    "Temperature 0.8, top-p 0.9": {"temperature": 0.8, "top_p": 0.9},
    "Temperature 100, top-p 0.9 (nearly flat)": {"temperature": 100, "top_p": 0.9},
    "`logprobs` 5": {"logprobs": 5},
    "Top-k, min-p, typical-p, three penalties and a bias": {
        "temperature": 1,
        "top_k": 50,
        "min_p": 0.02,
        "typical_p": 0.9,
        "logit_bias": {"30": -1},
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "presence_penalty": 0.2,
    },
    "A regex that forces nothing, closed at the budget": {
        "grammar": {"type": "regex", "value": r"[\s\S]+!", "on_length": "close"}
    },
    "Watermark": {"watermark": True},
    "The `dry` warper": {"warpers": [{"name": "dry"}]},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", metavar="WORD", help="the cases whose names hold this")
    options, launcher_flags = parser.parse_known_args()
    cases = {name: fields for name, fields in CASES.items() if options.only in name}
    vocabulary = Vocabulary(options.model_id)

    # Drafts would help the greedy runs, whose text loops, more than the others.
    with servers.launched(options.model_id, ["--speculate", "0", *launcher_flags]) as server:
        client = server.connect()

        def measure(**fields: object) -> float:
            return WORKLOAD.measure(replace(client, fields=client.fields | fields), vocabulary)["tokens/s"]

        for fields in cases.values():  # compiles the grammar and fills the warpers' caches
            measure(**fields)
        greedy = [measure()]
        shares: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(options.runs):
            for name, parameters in cases.items():
                speed = measure(**parameters)
                greedy.append(measure())
                shares[name].append(2 * speed / (greedy[-2] + greedy[-1]))  # against the runs on either side

    print(f"Greedy: {median(greedy):.0f} tokens/s\n\n| Every row uses | Share of greedy |\n|---|---|")
    for name, values in shares.items():
        print(f"| {name} | {median(values):.0%} |")


if __name__ == "__main__":
    main()
