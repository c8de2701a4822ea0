"""From stored runs to medians, ratios and a Markdown table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.results import Record, markdown
from benchmarks.servers import PEERS, Config
from benchmarks.workloads import WORKLOADS, Figures, Workload


@dataclass(frozen=True)
class Entry:
    """One server's runs of one workload."""

    config: Config
    runs: list[Record]

    def values(self, figure: str) -> list[float]:
        return [run["figures"][figure] for run in self.runs if figure in run["figures"]]

    def median(self, figure: str) -> float:
        return median(self.values(figure))

    def cores(self, user: str) -> float:
        return median(run["cpu_seconds"][user] / run["seconds"] for run in self.runs)


@dataclass(frozen=True)
class Standing:
    """All servers on one workload."""

    name: str
    workload: Workload
    requests: int
    entries: list[Entry]

    @property
    def subjects(self) -> list[Entry]:
        """The servers that are measured against the peers."""
        return [entry for entry in self.entries if not entry.config.group and entry.config.against == PEERS]

    def ranked(self, group: str, metric: str) -> list[Entry]:
        members = [entry for entry in self.entries if entry.config.group == group]
        return sorted(
            members, key=lambda each: each.median(metric), reverse=not self.workload.lower_is_better
        )

    def rival(self, entry: Entry, metric: str) -> Entry | None:
        """The best of its own group, or of the group that it is measured against."""
        return next(iter(self.ranked(entry.config.group or entry.config.against, metric)), None)

    def lead(self, entry: Entry, other: Entry, metric: str) -> float:
        """Above 1 if `entry` is the better one."""
        more, less = entry.median(metric), other.median(metric)
        if self.workload.lower_is_better:
            more, less = less, more
        return more / less if less else math.inf if more else 1.0

    def lag_in_group(self, config: Config) -> float:
        """How far the best of its group is ahead, on the metric where it is closest."""
        entry = next((each for each in self.entries if each.config.name == config.name), None)
        if not entry or not config.group:
            return 1.0
        return min(self.lead(self.rival(entry, metric), entry, metric) for metric in self.workload.metrics)


def standings(records: Sequence[Record], configs: Sequence[Config]) -> list[Standing]:
    """Runs with different numbers of requests don't compare, so the latest number counts."""
    found = []
    for name, workload in WORKLOADS.items():
        if own := [record for record in records if record["workload"] == name]:
            requests = own[-1]["requests"]
            own = [run for run in own if run["requests"] == requests]
            entries = [Entry(each, [run for run in own if run["server"] == each.name]) for each in configs]
            entries = [entry for entry in entries if entry.runs]
            found += [Standing(name, workload, requests, entries)] if entries else []
    return found


def table(standings: Sequence[Standing]) -> str:
    """A summary, then every server on every workload."""
    rows = [
        [f"`{each.name}`", metric, *_beside_rival(each, subject, metric)]
        for each in standings
        for metric in each.workload.metrics
        for subject in each.subjects
    ]
    summary = markdown(["Workload", "Measure", "Server", "Median", "Faster peer", "Median", "Ratio"], rows)
    return "\n".join([summary, *map(_details, standings)])


def number(value: float) -> str:
    """Three significant digits, or all before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if math.isfinite(ratio) else "∞"


def listed(figures: Figures) -> str:
    return ", ".join(f"{number(value)} {name}" for name, value in figures.items())


def _beside_rival(standing: Standing, entry: Entry, metric: str) -> list[str]:
    cells = [entry.config.name, number(entry.median(metric))]
    if not (rival := standing.rival(entry, metric)):
        return [*cells, "", "", ""]
    return [
        *cells,
        rival.config.name,
        number(rival.median(metric)),
        times(standing.lead(entry, rival, metric)),
    ]


def _details(standing: Standing) -> str:
    metrics = standing.workload.metrics
    names = (name for entry in standing.entries for run in entry.runs for name in run["figures"])
    others = [name for name in dict.fromkeys(names) if name not in metrics]
    rows = []
    for entry in standing.entries:
        cells = [entry.config.name, str(len(entry.runs))]
        for metric in metrics:
            values, rival = entry.values(metric), standing.rival(entry, metric)
            spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
            cells.append(number(entry.median(metric)) + spread)
            cells.append(times(standing.lead(entry, rival, metric)) if rival else "")
        cells += [number(entry.median(name)) if entry.values(name) else "" for name in others]
        rows.append(
            [*cells, " / ".join(f"{entry.cores(user):.2f}" for user in ("server", "client", "others"))]
        )
    ranked = [title for metric in metrics for title in (metric, "Ratio")]
    header = ["Server", "Runs", *ranked, *others, "Cores: server / client / others"]
    title = f"### `{standing.name}` (clients: {standing.workload.clients}, requests: {standing.requests})"
    return f"{title}\n\n{markdown(header, rows)}"
