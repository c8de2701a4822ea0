"""An SVG bar chart of a comparison. It has no background, and its colours suit both white and black."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle

from benchmarks.report import Standing, number, times
from benchmarks.servers import PEERS

_INK = "#757c85"
_COLOURS = ("#2f81f7", "#d9822b", "#2a9d8f", "#a371f7", "#db61a2")
_WIDTH, _LABELS, _LONGEST_BAR, _BAR, _GAP, _TOP = 760, 170, 450, 16, 14, 78


@dataclass(frozen=True)
class _Bar:
    series: str
    ratio: float  # to the faster peer
    value: float


def draw(model: str, standings: Sequence[Standing]) -> str:
    groups = [
        (standing.name, metric, bars)
        for standing in standings
        for metric in standing.workload.metrics
        if (bars := _bars(standing, metric))
    ]
    every_bar = [bar for _, _, bars in groups for bar in bars]
    colours = dict(zip(dict.fromkeys(bar.series for bar in every_bar), cycle(_COLOURS), strict=False))
    unit = _LONGEST_BAR / max((bar.ratio for bar in every_bar if bar.ratio < float("inf")), default=1)
    title = f"{model.rpartition('/')[2]}: speed relative to the faster peer (longer is better)"
    parts, x, y = [_text(8, 22, title, 'font-size="15" font-weight="600"')], _LABELS, _TOP
    for series, colour in colours.items():
        parts += [_box(x, 38, 12, 12, colour), _text(x + 18, 49, series)]
        x += 44 + 7 * len(series)
    for name, metric, bars in groups:
        parts.append(_text(_LABELS - 10, y + 12, name, 'text-anchor="end" font-size="14" font-weight="600"'))
        parts.append(_text(_LABELS - 10, y + 27, metric, 'text-anchor="end"'))
        for row, bar in enumerate(bars):
            length, top = min(bar.ratio * unit, _LONGEST_BAR), y + row * _BAR
            label = f"{times(bar.ratio)} ({number(bar.value)})"
            parts.append(_box(_LABELS, top, length, _BAR - 2, colours[bar.series]))
            parts.append(_text(_LABELS + max(length, unit) + 6, top + 11, label))
        y += max(len(bars), 2) * _BAR + _GAP
    line = f"M{_LABELS + unit:.1f} {_TOP - 8}V{y - _GAP + 4}"
    parts.append(f'<path d="{line}" stroke="{_INK}" stroke-dasharray="3 3"/>')
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}" role="img">'
    )
    return "\n".join([opening, f"<title>{escape(title)}</title>", *parts, "</svg>\n"])


def _bars(standing: Standing, metric: str) -> list[_Bar]:
    """Each of ours, and each peer in its best configuration. A name's first comma ends the peer's name."""
    peers = standing.ranked(PEERS, metric)
    if not peers:
        return []
    best = {entry.config.name.partition(",")[0]: entry for entry in reversed(peers)}
    shown = [(entry.config.name, entry) for entry in standing.subjects]
    return [
        _Bar(series, standing.lead(entry, peers[0], metric), entry.median(metric))
        for series, entry in (*shown, *sorted(best.items(), key=lambda item: item[0]))
    ]


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{colour}"/>'
