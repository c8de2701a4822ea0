"""Results as JSON lines, written as they come, so that a run can be cut short, resumed and extended."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class Results:
    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = path, model
        self.records = [each for each in json_lines(path) if each["model"] == model] if path.exists() else []

    def add(self, **record: Any) -> None:
        self.records.append({"model": self._model} | record)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            file.write(json.dumps(self.records[-1]) + "\n")


def json_lines(path: Path) -> list[Record]:
    with path.open(encoding="utf-8-sig") as file:
        return [json.loads(line) for line in file if line.strip()]


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))
