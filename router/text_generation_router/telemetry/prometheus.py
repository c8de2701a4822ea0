"""Prometheus' text format. Its Python client would add `_total` to the names of TGI's counters."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


def sample(name: str, labels: Mapping[str, str], value: float) -> str:
    pairs = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels.items())
    return f"{name}{{{pairs}}} {value!r}" if pairs else f"{name} {value!r}"


def heading(name: str, kind: str, meaning: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}"


class Counter:
    """With a label, it has a series for each of that label's values."""

    def __init__(self, name: str, meaning: str, label: str = "", values: Sequence[str] = ("",)) -> None:
        self._name, self._meaning, self._label = name, meaning, label
        self._totals: dict[str, float] = dict.fromkeys(values, 0)

    def add(self, amount: float = 1, value: str = "") -> None:
        self._totals[value] = self._totals.get(value, 0) + amount

    def lines(self) -> Iterator[str]:
        yield heading(self._name, "counter", self._meaning)
        for value, total in self._totals.items():
            yield sample(self._name, {self._label: value} if self._label else {}, total)


class Histogram:
    """Without bounds it is a summary, which has only a sum and a count."""

    def __init__(
        self, name: str, meaning: str, bounds: Sequence[float], label: str = "", values: Sequence[str] = ("",)
    ) -> None:
        self._name, self._meaning, self._bounds, self._label = name, meaning, bounds, label
        self._counts = {value: [0] * (len(bounds) + 1) for value in values}
        self._sums: dict[str, float] = dict.fromkeys(values, 0)

    def observe(self, amount: float, value: str = "") -> None:
        self._counts[value][bisect_left(self._bounds, amount)] += 1
        self._sums[value] += amount

    def lines(self) -> Iterator[str]:
        yield heading(self._name, "histogram" if self._bounds else "summary", self._meaning)
        for value, counts in self._counts.items():
            labels = {self._label: value} if self._label else {}
            if self._bounds:
                bounds = [repr(bound).removesuffix(".0") for bound in self._bounds]
                for bound, count in zip([*bounds, "+Inf"], accumulate(counts), strict=True):
                    yield sample(f"{self._name}_bucket", labels | {"le": bound}, count)
            yield sample(f"{self._name}_sum", labels, self._sums[value])
            yield sample(f"{self._name}_count", labels, sum(counts))
