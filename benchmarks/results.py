"""Results as JSON lines, written as they come, so that a run can be cut short, resumed and extended."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Results:
    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = path, model
        lines = path.read_text().splitlines() if path.exists() else []
        self.records: list[Record] = [each for each in map(json.loads, lines) if each["model"] == model]

    def add(self, **record: Any) -> None:
        self.records.append({"model": self._model} | record)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            file.write(json.dumps(self.records[-1]) + "\n")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))
