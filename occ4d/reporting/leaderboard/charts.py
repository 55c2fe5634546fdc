"""The layout of a table's charts: tick and mark positions. The page's template draws them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from occ4d.reporting.leaderboard.rows import Machine, Row, Score
from occ4d.reporting.leaderboard.tables import Table, parse_horizon_seconds

WIDTH, HEIGHT = 360, 240
LEFT, RIGHT, TOP, BOTTOM = 36, 346, 10, 200  # of the plotted area
_INSET = 12  # keeps marks off the sides
_CHARTED_METRICS = ("mIoU", "IoU", "AP")

Points = Mapping[Row, Sequence[tuple[float, Score]]]


@dataclass(frozen=True)
class Mark:
    """A data point, in pixels. `whisker` contains the two ends of its interval, if it has one."""

    x: float
    y: float
    whisker: list[float]
    label: str
    value: float


@dataclass(frozen=True)
class Chart:
    """A chart's layout. Each tick is a position and a label."""

    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: dict[Row, list[Mark]]


def iter_charts(table: Table, machines: Sequence[Machine]) -> Iterator[Chart]:
    """Yield the charts against horizon, and against latency on each of `machines`."""
    for metric in _CHARTED_METRICS:
        lines = {
            row: line for row in table.ranks if len(line := _get_horizon_points(row, metric)) > 1
        }
        if lines:
            yield _build_chart(
                f"{metric} against horizon", lines, "horizon", "s", is_logarithmic=False
            )
    for machine in machines:
        latency_points = {
            row: [(row.ms[machine], row.score)]
            for row in table.ranks
            if row.score and machine in row.ms
        }
        if machine.named and (
            len(latency_points) > 1 or not all(row.quoted for row in latency_points)
        ):
            title = f"{' '.join(table.headline)} against latency on {machine}"
            yield _build_chart(title, latency_points, "latency", "ms", is_logarithmic=True)


def _get_horizon_points(row: Row, metric: str) -> list[tuple[float, Score]]:
    points = [
        (parse_horizon_seconds(span), score)
        for (row_metric, span), score in row.metrics.items()
        if row_metric == metric
    ]
    return sorted(((x, score) for x, score in points if x is not None), key=lambda p: p[0])


def _build_chart(
    title: str, points: Points, quantity: str, unit: str, is_logarithmic: bool
) -> Chart:
    flat = [point for row_points in points.values() for point in row_points]
    xs = sorted({x for x, _ in flat})
    x_ticks = _compute_log_ticks(xs[0], xs[-1]) if is_logarithmic else xs
    y_ticks = _compute_score_ticks(
        max(max(score.mean, *score.interval or [0]) for _, score in flat)
    )
    to_x = _build_scale(
        x_ticks, LEFT + _INSET, RIGHT - _INSET, math.log if is_logarithmic else float
    )
    to_y = _build_scale(y_ticks, BOTTOM, TOP, float)

    def build_mark(x: float, score: Score) -> Mark:
        whisker = [to_y(end) for end in score.interval or ()]
        return Mark(to_x(x), to_y(score.mean), whisker, f"{score} at {x:g} {unit}", score.mean)

    return Chart(
        title,
        f"{quantity} ({unit}{', log scale' if is_logarithmic else ''})",
        [(to_x(x), f"{x:g}") for x in x_ticks],
        [(to_y(y), f"{y:g}") for y in y_ticks],
        {row: [build_mark(*point) for point in row_points] for row, row_points in points.items()},
    )


def _build_scale(
    ticks: Sequence[float], start: float, end: float, transform: Callable[[float], float]
) -> Callable[[float], float]:
    low, span = transform(ticks[0]), transform(ticks[-1]) - transform(ticks[0])
    return lambda value: round(start + (end - start) * (transform(value) - low) / (span or 1), 1)


def _compute_score_ticks(max_score: float) -> list[float]:
    """Return round tick values that start at 0, so that small differences look small."""
    step = next(step for step in (0.2, 0.5, 1, 2, 5, 10, 20) if max_score <= 6 * step)
    return [step * index for index in range(max(1, math.ceil(max_score / step)) + 1)]


def _compute_log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    candidates = [m * 10.0**p for p, m in product(powers, (1, 2, 5) if high < 100 * low else (1,))]
    first, last = max(r for r in candidates if r < low), min(r for r in candidates if r > high)
    return [tick for tick in candidates if first <= tick <= last]
