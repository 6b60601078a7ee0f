"""The rows of a table as points, and those among them that no other beats on both axes."""

from dataclasses import dataclass
from typing import NamedTuple

from qforge.core.metric_names import is_error
from qforge.report.charts import Axis
from qforge.report.comparison.table import Row, Spread, Table
from qforge.report.figures import describe


class Point(NamedTuple):
    row: Row
    x: float
    y: Spread


@dataclass(frozen=True)
class Pareto:
    x_figure: str
    y_figure: str
    points: list[Point]
    front: list[Point]
    """From the best x to the worst."""

    @property
    def axes(self) -> tuple[Axis, Axis]:
        ends = (p.y.mean + side * (p.y.deviation or 0) for p in self.points for side in (-1, 1))
        return Axis.around(point.x for point in self.points), Axis.around(ends, upright=True)

    @property
    def labels(self) -> dict[int, str]:
        """Each row's label. Points that are too close together share one, with the front's first."""
        x, y = self.axes
        clusters: list[tuple[float, float, list[int]]] = []
        for point in [*self.front, *(point for point in self.points if point not in self.front)]:
            left, top = x.at(point.x), y.at(point.y.mean)
            near = (rows for across, up, rows in clusters if abs(across - left) < 6 and abs(up - top) < 4.5)
            if rows := next(near, None):
                rows.append(point.row.number)
            else:
                clusters.append((left, top, [point.row.number]))
        return {rows[0]: ", ".join(map(str, rows[:3])) + "…" * (len(rows) > 3) for *_, rows in clusters}

    @property
    def staircase(self) -> list[tuple[float, float]]:
        """The best y that each x can buy."""
        corners = [(self.front[0].x, self.front[0].y.mean)]
        for point in self.front[1:]:
            corners += [(point.x, corners[-1][1]), (point.x, point.y.mean)]
        return corners


def pareto_of(table: Table, x: str | None, y: str | None, *, minimize: bool) -> Pareto | None:
    """By default, accuracy against the first cost that varies. `minimize` says that less of `y` is better."""
    table.chosen([name for name in (x, y) if name])
    costs = [name for name in table.figures if describe(name).is_cost]
    x = x or next(filter(table.varies, costs), next(iter(costs), None))
    y = y or next((name for name in ("top1", "map", "sqnr_db") if name in table.figures), None)
    if x is None or y is None:
        return None
    points = [
        Point(row, across.mean, up)
        for row in table.rows
        if (across := row.spread(x)) and (up := row.spread(y))
    ]
    x_sign = 1 if _less_is_better(x) else -1
    y_sign = 1 if minimize or _less_is_better(y) else -1
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (x_sign * point.x, y_sign * point.y.mean)):
        last = front[-1] if front else None
        if (
            not last
            or y_sign * point.y.mean < y_sign * last.y.mean
            or (point.x, point.y.mean) == (last.x, last.y.mean)
        ):
            front.append(point)
    return Pareto(x, y, points, front) if points else None


def _less_is_better(figure: str) -> bool:
    return describe(figure).is_cost or is_error(figure.partition("metric.")[2])
