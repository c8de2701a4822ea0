"""What one costly request does to a stream that runs beside it.

Each neighbour is compared with a plain one that has its prompt, `n` and `max_tokens`. The stream's longest
gap is given in its usual steps alone, and in those beside the plain neighbour. Its speed is a share of that
beside the plain neighbour: over the whole watch, and from the neighbour's first token on.

Flags that this script doesn't know go to the launcher.
"""

import argparse
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks import servers, slow_warpers
from benchmarks.costly_requests import HOT, Cases, costly_requests
from benchmarks.load import Body, Reply
from benchmarks.tasks.task import closed_object
from benchmarks.workloads import DEFAULT_MODEL, RunError, Vocabulary

ENDLESS = {"ignore_eos": True, "stream_options": {"continuous_usage_stats": True}}
PROMPT = {"prompt": "The people of the town:"}
PERSON = closed_object({"name": {"type": "string", "maxLength": 20}, "adult": {"type": "boolean"}})
PEOPLE = {"grammar": {"type": "json", "value": {"type": "array", "items": PERSON, "minItems": 2000}}}

HEADER = (
    "| Neighbour | Longest gap, ms | In steps alone | In steps beside a plain one | Speed | Once it answers "
    f"| Its first answer, s | Its tokens | Its status |\n{'|---' * 9}|"
)


@dataclass(frozen=True)
class Watch:
    """A stream, and the neighbour that was sent beside it once or more."""

    stream: Reply
    neighbours: Sequence[Reply]

    @property
    def start(self) -> float:
        return self.neighbours[0].sent

    @property
    def answered(self) -> float | None:
        return self.neighbours[0].answered

    @property
    def longest_gap(self) -> float:
        return max(self._gaps(self.start))

    @property
    def usual_step(self) -> float:
        return median(self._gaps(self.answered or self.start, self.neighbours[-1].ended))

    def speed(self, start: float) -> float:
        """Steps a second, until the neighbour has left. A step that is partly inside counts in part."""
        end = self.neighbours[-1].ended
        moments = [moment for moment, _ in self.stream.events]
        inside = (
            (min(b, end) - max(a, start)) / (b - a) if a < b else 1
            for a, b in pairwise(moments)
            if b > start and a < end
        )
        return sum(inside) / (end - start)

    @property
    def status(self) -> str:
        errors = (reply.refusal or reply.reported_error for reply in self.neighbours)
        if error := next(filter(None, errors), None):
            return error[:160].replace("|", "\\|")
        return "no answer" if self.answered is None else f"200, sent {len(self.neighbours)}×"

    def _gaps(self, start: float, end: float = float("inf")) -> list[float]:
        return [b - a for a, b in pairwise(self.stream.arrivals) if b > start and a < end]


def plain_twin(body: Body) -> Body:
    kept = ("n", "max_tokens") if "truncate" in body else ("n", "max_tokens", "prompt")
    return {key: body[key] for key in kept if key in body}


def row(name: str, costly: Watch, plain: Watch, step_alone: float) -> str:
    gap, first = costly.longest_gap, costly.answered
    cells = [
        name,
        f"{gap * 1e3:.0f}",
        f"{gap / step_alone:.1f}",
        f"{gap / plain.usual_step:.1f}",
        f"{costly.speed(costly.start) / plain.speed(plain.start):.0%}",
        f"{costly.speed(first) / plain.speed(plain.answered):.0%}" if first and plain.answered else "",
        f"{first - costly.start:.1f}" if first else "",
        str(sum(reply.new_tokens for reply in costly.neighbours)),
        costly.status,
    ]
    return f"| {' | '.join(cells)} |"


def read_grammars(paths: Sequence[Path]) -> Cases:
    entries = (json.loads(line) for path in paths for line in path.read_bytes().splitlines())
    return {entry["name"]: partial(dict, HOT, grammar=entry["grammar"]) for entry in entries}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-id", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the names that hold any")
    parser.add_argument("--schema", action="store_true", help="the watched stream has a small JSON Schema")
    parser.add_argument("--seconds", type=float, default=1.5, help="to watch after a neighbour's first token")
    parser.add_argument("--patience", type=float, default=25, help="seconds to wait for that token")
    parser.add_argument(
        "--grammars",
        nargs="+",
        type=Path,
        metavar="FILE",
        help='neighbours to try instead: lines of {"name", "grammar"}, as `--slowest` of maskbench '
        "and of engine_limits writes them",
    )
    options, launcher_flags = parser.parse_known_args()
    known = (
        read_grammars(options.grammars) if options.grammars else costly_requests(Vocabulary(options.model_id))
    )
    cases = {name: make for name, make in known.items() if any(word in name for word in options.only)}
    if not cases:
        parser.error(f"--only matches none of: {'; '.join(known)}")
    watched = ENDLESS | PROMPT | (PEOPLE if options.schema else {})

    # Without drafts, a chunk is a step.
    flags = ["--speculate", "0", *slow_warpers.FLAGS, *launcher_flags]
    with servers.launched(options.model_id, flags) as server:
        client = server.connect()

        def watch(fields: Body) -> Watch:
            body = ENDLESS | ({} if "messages" in fields else PROMPT) | fields
            server.settle()
            salted = body | {"cache_salt": secrets.token_hex()}  # so that nothing is cached for it
            stream, *neighbours = client.disturb(watched, salted, options.seconds, options.patience)
            if error := stream.refusal or stream.reported_error:
                raise RunError(f"the watched stream failed: {error}")
            if stream.choices[-1]["finish_reason"]:
                raise RunError("the watched stream filled the context; lower --seconds or --patience")
            return Watch(stream, neighbours)

        client.send([watched | {"max_tokens": 8}])  # compiles its schema
        (alone,) = client.send([watched | {"max_tokens": 200}])
        step_alone = median(b - a for a, b in pairwise(alone.arrivals))
        print(f"A step alone: {step_alone * 1e3:.1f} ms\n\n{HEADER}", flush=True)
        for name, make in cases.items():
            try:
                plain = watch(plain_twin(body := make()))  # anew each time, as a machine's speed drifts
                print(row(name, watch(body), plain, step_alone), flush=True)
            except RunError as error:
                print(f"| {name} {'| ' * 8}{error} |", flush=True)


if __name__ == "__main__":
    main()
