"""What makes one trial better than another."""

from collections.abc import Mapping, Sequence
from typing import Any

from qforge.config.schema import COSTS
from qforge.core.errors import UserError
from qforge.core.metric_names import is_error, merit

_NEEDS = {"top1": "eval.dataset has no labels for a classifier", "metric": "eval.metric gave no number"}
_NEEDS |= dict.fromkeys(("map", "map50"), "eval.dataset has no labelled objects for a detector")


def score(metrics: Mapping[str, Any], objectives: Sequence[str]) -> dict[str, float]:
    """The objectives in a build's metrics, on the search split if it has one."""
    return _figures(metrics, metrics.get("search", metrics), objectives)


def reported(metrics: Mapping[str, Any], objectives: Sequence[str]) -> dict[str, float]:
    """The same, on the samples that no search sees."""
    return _figures(metrics, metrics, objectives)


def pareto_front(scores: Mapping[int, Mapping[str, float]]) -> list[int]:
    """The trials that no other beats, sorted by the first objective. Of equal trials, the earliest."""
    losses = {
        number: [value if name in COSTS else -value for name, value in figures.items()]
        for number, figures in scores.items()
    }
    front: list[int] = []
    for number in sorted(losses, key=lambda number: (losses[number], number)):
        if not any(all(map(float.__le__, losses[kept], losses[number])) for kept in front):
            front.append(number)
    return front


def describe(figures: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value:,.0f}" if name == "weight_bytes" else f"{name} {value:.6g}"
        for name, value in figures.items()
    )


def _figures(
    metrics: Mapping[str, Any], split: Mapping[str, Any], objectives: Sequence[str]
) -> dict[str, float]:
    """The objectives' values. `accuracy` is returned under the name of the figure that measures it.

    Every kind of accuracy is maximised, so a metric that is an error comes back negated, as `minus_metric`.
    """
    metrics_by_name: dict[str, Any] = split.get("metric", {})
    metric_name = next(iter(metrics_by_name), "")
    metric = metrics_by_name.get(metric_name, {})
    known = {
        "metric": metric.get("quantized"),
        **{name: split.get(name) for name in ("top1", "map", "map50", "agreement", "headroom_db")},
        "sqnr_db": _of_worst_output(split, "sqnr_db"),
        "cosine": _of_worst_output(split, "cosine"),
        "latency_ms": metrics.get("latency_ms"),
        "weight_bytes": metrics.get("sizes", {}).get("weight_bytes"),
    }
    accuracy = next((name for name in ("metric", "top1", "map") if name in split), "headroom_db")
    figures = {}
    for name in (accuracy if objective == "accuracy" else objective for objective in objectives):
        if (value := known[name]) is None:
            raise UserError(
                f"eval.objectives: there is no {name}: {_NEEDS.get(name, 'the build gave none')}."
            )
        if name == "metric" and is_error(metric_name):
            name, value = "minus_metric", merit(metric_name, value)
        figures[name] = float(value)
    return figures


def _of_worst_output(split: Mapping[str, Any], figure: str) -> float | None:
    values = [output.get(figure) for output in split.get("outputs", {}).values()]
    return None if None in values else min(values, default=None)
