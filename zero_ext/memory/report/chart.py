"""Draws one figure over the steps as inline SVG, with a line for each rank."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from zero_ext.memory.report.reader import FIGURES, Run
from zero_ext.memory.report.summary import format_figure, printable

COLOURS = 6
_WIDTH, _HEIGHT = 560, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 74, 540, 16, 184
_COLUMNS = 240
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB", "ZiB")


def coloured_ranks(run: Run) -> list[int]:
    """Only a few colours can be told apart. They go to the ranks with findings, then to the largest."""

    def interest(number: int) -> tuple[bool, int]:
        rank = run.ranks[number]
        return bool(rank.events), max((value for _, value in rank.series.get("process_bytes", ())), default=0)

    return sorted(sorted(run.ranks, key=interest, reverse=True)[:COLOURS])


class Chart:
    def __init__(self, run: Run, name: str) -> None:
        self._run, self._name = run, name
        self._series = {number: rank.series[name] for number, rank in run.ranks.items() if name in rank.series}
        points = [point for series in self._series.values() for point in series]
        self._first = min(step for step, _ in points)
        self._last = max(self._first + 1, *(rank.steps for rank in run.ranks.values()))
        low, high = min(value for _, value in points), max(value for _, value in points)
        # The scale follows the data, since a leak is small beside the model. A nearly flat line stays flat.
        margin = max(0.02 * abs(high) - (high - low), 0) / 2
        self._levels = _ticks(low if low >= 0 > low - margin else low - margin, high + margin, name.endswith("_bytes"))

    def svg(self) -> str:
        title = FIGURES[self._name]
        shapes = "".join([*self._axes(), *self._marks(), *self._lines()])
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title} by step">{shapes}</svg>'

    def _x(self, step: float) -> float:
        share = min(max((step - self._first) / (self._last - self._first), 0), 1)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def _y(self, value: float) -> float:
        share = (value - self._levels[0]) / (self._levels[-1] - self._levels[0])
        return round(_BOTTOM - share * (_BOTTOM - _TOP), 1)

    def _axes(self) -> Iterator[str]:
        for level in self._levels:
            y = self._y(level)
            yield f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
            yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{self._level_label(level)}</text>'
        for step in _ticks(self._first, self._last, binary=False, intervals=9):
            if self._first <= step <= self._last:
                yield f'<text x="{self._x(step)}" y="{_BOTTOM + 26}" text-anchor="middle">{step:,}</text>'
        yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">optimizer step</text>'

    def _level_label(self, level: int) -> str:
        """In the unit of the ticks' spacing, so that no two labels round to the same text."""
        if not self._name.endswith("_bytes"):
            return format_figure(self._name, level)
        power = _binary_power(self._levels[1] - self._levels[0])
        if abs(self._levels[-1]) >= 1024 ** (power + 1):
            return f"{round(level / 1024 ** (power + 1), 3):g} {_UNITS[power + 1]}"
        return f"{level / 1024**power:g} {_UNITS[power]}"

    def _marks(self) -> Iterator[str]:
        ranks = self._run.ranks.values()
        clears = {round(self._x(clear.step) / 2): clear for rank in ranks for clear in rank.clears}
        for clear in clears.values():
            tip = _tip(f"Step {clear.step:,}: cleared for {clear.reason}")
            yield f'<path class="clear" d="M{self._x(clear.step)} {_BOTTOM + 3}v7">{tip}</path>'
        for event in (event for rank in ranks for event in rank.events):
            tip = _tip(f"Step {event.step:,}: {event.message.splitlines()[0] if event.message else ''}")
            yield f'<path class="finding" d="M{self._x(event.step)} {_TOP - 8}V{_BOTTOM}">{tip}</path>'

    def _lines(self) -> Iterator[str]:
        coloured = coloured_ranks(self._run)
        for number in sorted(self._series, key=coloured.__contains__):
            points = _thinned(self._series[number])
            # The first point comes twice, so that a lone sample shows as a dot.
            path = " ".join(f"{self._x(step)},{self._y(value)}" for step, value in [points[0], *points])
            style = f"rank{coloured.index(number)}" if number in coloured else "other"
            yield f'<polyline class="{style}" points="{path}">{_tip(f"rank {number}")}</polyline>'


def _binary_power(size: float) -> int:
    return max(int(size).bit_length() - 1, 0) // 10


def _tip(text: str) -> str:
    return f"<title>{escape(printable(text))}</title>"


def _ticks(low: float, high: float, binary: bool, intervals: int = 4) -> list[int]:
    """Round whole numbers, at least two, that span the range in about that many intervals or fewer."""
    least = max((high - low) / intervals, 1)
    if binary:
        spacing = 2 ** math.ceil(math.log2(least))
    else:
        decade = 10 ** math.floor(math.log10(least))
        spacing = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
    first = math.floor(low / spacing)
    return [index * spacing for index in range(first, max(math.ceil(high / spacing), first + 1) + 1)]


def _thinned(points: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The lowest and highest point of each column, so that a long run stays small and keeps its spikes."""
    size = math.ceil(len(points) / _COLUMNS)
    kept = {points[0], points[-1]}
    for start in range(0, len(points), size):
        column = points[start : start + size]
        kept |= {extreme(column, key=lambda point: point[1]) for extreme in (min, max)}
    return sorted(kept)
