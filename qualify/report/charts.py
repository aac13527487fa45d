"""Positions for the page's charts. The template draws them as SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qualify.portable.arrays import describe_shape
from qualify.portable.judge.result import MEASURED
from qualify.report.inputs import BINS_IN_A_DECADE
from qualify.report.stored import Signoff, StoredRun

WIDTH, HEIGHT = 760, 270
LEFT, RIGHT, TOP, BOTTOM = 64, 740, 16, 224
_BANDS = (0.01, 0.1, 0.5)  # Shares of the limit at which a mark darkens.
_NO_ERROR = 1e-9


class Mark(NamedTuple):
    """A dot for one case. Its `band` says how dark it is."""

    x: float
    y: float
    failed: bool
    band: int
    title: str


class Patch(NamedTuple):
    """A shaded area of shapes that take one path through the model."""

    x: float
    y: float
    width: float
    height: float
    regime: int


class Bar(NamedTuple):
    x: float
    y: float
    width: float
    failed: bool
    title: str


class Chart(NamedTuple):
    """All that the template draws. `limit` has the points of the limit's line."""

    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    limit: str = ""
    patches: Sequence[Patch] = ()
    bars: Sequence[Bar] = ()


@dataclass(frozen=True)
class Scale:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    log: bool = True

    def __call__(self, value: float) -> float:
        low, high, at = (math.log(v) if self.log else v for v in (self.low, self.high, value))
        share = (at - low) / (high - low) if high > low else 0.5
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Both ends, and round values that have room between them."""
        inner = [2**power for power in range(30)] if self.log else range(int(self.high))
        if self.high > 20_000:
            inner = [step * 10**power for power in range(9) for step in (1, 2, 5)]
        room = 48 if self.end > self.start else 16
        values = list(dict.fromkeys([self.low, self.high]))
        for value in inner:
            if not self.low < value < self.high:
                continue
            if all(abs(self(value) - self(other)) > room for other in values):
                values.append(value)
        return [(self(value), f"{value:,}") for value in values]


def _worst_by(runs: list[StoredRun], *axes: str) -> list[StoredRun]:
    """The worst run at each place, with failures last so that they are drawn on top."""
    ordered = sorted(runs, key=lambda run: (bool(run["fault"]), run["ratio"], run["error"]))
    worst = {tuple(run["shape"][axis] for axis in axes): run for run in ordered}
    return sorted(worst.values(), key=lambda run: bool(run["fault"]))


def _band(ratio: float) -> int:
    return sum(ratio >= edge for edge in _BANDS)


def _mark(run: StoredRun, x: float, y: float) -> Mark:
    result = run["fault"] if run["fault"] not in MEASURED else f"error {run['error']:.2g}"
    title = f"{describe_shape(run['shape'])}: {result}"
    return Mark(x, y, bool(run["fault"]), _band(run["ratio"]), title)


def _axis_scale(signoff: Signoff, axis: str, start: float, end: float) -> Scale:
    sizes = [*signoff["axes"][axis], *(run["shape"][axis] for run in signoff["runs"])]
    return Scale(min(sizes), max(sizes), start, end, log=max(sizes) > 16)


def ranged_row_axes(signoff: Signoff) -> list[str]:
    """The axes along which a row's size varies."""
    return [name for name, (low, high) in signoff["axes"].items() if low < high and name != "batch"]


def planes(signoff: Signoff) -> list[tuple[str, str]]:
    """The pairs of axes to draw, each as (across, up)."""
    along = ranged_row_axes(signoff)
    sides = [(along[1], along[0])] if along[1:] else []
    return [*sides, *((name, "batch") for name in along or ["batch"])]


def shape_map(signoff: Signoff, across: str, up: str) -> Chart:
    """The shapes that were run, along two axes, over the regimes that they lie in."""
    x = _axis_scale(signoff, across, LEFT + 12, RIGHT - 12)
    y = _axis_scale(signoff, up, BOTTOM - 12, TOP + 12)
    runs = _worst_by(signoff["runs"], up, across)
    drawn = (signoff.get("regimes") or {}).get("planes", ())
    cells: list[list[int]] = next(
        (plane["cells"] for plane in drawn if (plane["x"], plane["y"]) == (across, up)), []
    )
    return Chart(
        x_label=across,
        y_label=up,
        x_ticks=x.ticks(),
        y_ticks=y.ticks(),
        marks=[_mark(run, x(run["shape"][across]), y(run["shape"][up])) for run in runs],
        patches=list(_patches(cells, x, y)),
    )


def _patches(cells: list[list[int]], x: Scale, y: Scale) -> Iterator[Patch]:
    """A patch for each cell, which is [left, right, low, high, regime] in sizes.

    It reaches halfway to its neighbours, and a narrow one is widened until it shows.
    """

    def ends(scale: Scale, at: int, first: int, last: int, frame: tuple[int, int]) -> list[float]:
        below = max((cell[at + 1] for cell in cells if cell[at + 1] < first), default=0)
        above = min((cell[at] for cell in cells if cell[at] > last), default=0)
        start = scale((below + first) / 2) if below else frame[0]
        return sorted([start, scale((above + last) / 2) if above else frame[1]])

    for left, right, low, high, regime in sorted(cells, key=lambda cell: cell[0] - cell[1]):
        x0, x1 = ends(x, 0, left, right, (LEFT, RIGHT))
        y0, y1 = ends(y, 2, low, high, (BOTTOM, TOP))
        yield Patch(x0, y0, round(max(x1 - x0, 2), 1), round(max(y1 - y0, 2), 1), regime)


def error_by_size(signoff: Signoff, axis: str) -> Chart:
    """At each size, the element that came nearest to its limit, and that limit."""
    runs = _worst_by(signoff["runs"], axis)
    errors = [max(run["ratio"] * run["limit"] or run["error"], _NO_ERROR) for run in runs]
    limits = sorted((run["shape"][axis], run["limit"]) for run in runs if run["limit"])
    values = [e for e in errors if e > _NO_ERROR] + [limit for _, limit in limits] or [_NO_ERROR]
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    x = _axis_scale(signoff, axis, LEFT + 12, RIGHT - 12)
    y = Scale(10.0**low, 10.0**high, BOTTOM - 8, TOP + 8)
    powers = range(low, high + 1, 1 + (high - low) // 9)
    unmeasured = [run["fault"] not in MEASURED for run in runs]  # Drawn along the top.
    return Chart(
        x_label=axis,
        y_label="error",
        x_ticks=x.ticks(),
        y_ticks=[(y(10.0**power), f"1e{power}") for power in powers],
        marks=[
            _mark(run, x(run["shape"][axis]), y(y.high if top else max(error, y.low)))
            for run, error, top in zip(runs, errors, unmeasured)
        ],
        limit=" ".join(f"{x(size)},{y(limit)}" for size, limit in limits),
    )


def error_by_step(signoff: Signoff) -> Chart:
    """The worst error in each stretch of a loop, as a share of its limit."""
    points = [(call, max(ratio, 1e-5)) for call, ratio in signoff["by_step"]]
    ratios, last = [ratio for _, ratio in points], points[-1][0]
    low = math.floor(math.log10(min(*ratios, 0.1)))
    high = math.floor(math.log10(max(*ratios, 1))) + 1
    x = Scale(1, int(last), LEFT + 12, RIGHT - 12, log=last > 16)
    y = Scale(10.0**low, 10.0**high, BOTTOM - 8, TOP + 8)
    return Chart(
        x_label="call",
        y_label="error / limit",
        x_ticks=x.ticks(),
        y_ticks=[(y(10.0**n), f"{10.0**n:g}") for n in range(low, high + 1, 1 + (high - low) // 9)],
        marks=[
            Mark(x(call), y(ratio), ratio > 1, _band(ratio), f"from call {call}: {ratio:.2g}")
            for call, ratio in points
        ],
        limit=f"{LEFT},{y(1)} {RIGHT},{y(1)}",
    )


def error_histogram(signoff: Signoff) -> Chart:
    """How many inputs had each error, as a share of its limit."""
    bins, widening = signoff["error_spread"], 10 ** (1 / BINS_IN_A_DECADE)
    low = math.floor(math.log10(min(bins[0][0], 0.01)) + 1e-9)
    high = math.ceil(math.log10(max(bins[-1][0] * widening, 10)) - 1e-9)
    x = Scale(10.0**low, 10.0**high, LEFT + 12, RIGHT - 12)
    y = Scale(0, int(max(count for _, count in bins)), BOTTOM, TOP + 8, log=False)
    bars = []
    for start, count in bins:
        title = f"{count:g} inputs, up to {start * widening:.2g} of the limit"
        width = round(x(start * widening) - x(start) - 2, 1)
        bars.append(Bar(x(start) + 1, y(count), width, start >= 1, title))
    return Chart(
        x_label="an input's worst error / limit",
        y_label="inputs",
        x_ticks=[(x(10.0**power), f"{10.0**power:g}") for power in range(low, high + 1)],
        y_ticks=[(y(count), f"{count:,}") for count in sorted({0, y.high // 2, y.high})],
        marks=[],
        limit=f"{x(1)},{TOP} {x(1)},{BOTTOM}",
        bars=bars,
    )
