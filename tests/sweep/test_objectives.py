import random

import pytest

from qforge.core.errors import UserError
from qforge.sweep.objectives import pareto_front, reported, score

OUTPUTS = {"outputs": {"a": {"sqnr_db": 30, "cosine": 0.9}, "b": {"sqnr_db": 20, "cosine": 0.99}}}


def test_accuracy_is_the_users_metric_else_top1_else_the_verdicts_headroom():
    metric = {"metric": {"map": {"float": 0.5, "quantized": 0.4}}}
    assert score(OUTPUTS | {"headroom_db": 2}, ["accuracy"]) == {"headroom_db": 2}
    assert score(OUTPUTS, ["sqnr_db"]) == {"sqnr_db": 20}
    assert score(OUTPUTS | {"top1": 70}, ["accuracy"]) == {"top1": 70}
    assert score(OUTPUTS | {"top1": 70} | metric, ["accuracy"]) == {"metric": 0.4}
    assert score(OUTPUTS, ["cosine"]) == {"cosine": 0.9}


def test_the_score_never_falls_back_on_a_reported_figure():
    metrics = {"top1": 70, "search": OUTPUTS}
    assert reported(metrics, ["top1"]) == {"top1": 70}
    with pytest.raises(UserError, match="no labels"):
        score(metrics, ["top1"])


@pytest.mark.parametrize("seed", range(20))
def test_the_front_is_that_of_the_definition(seed):
    draw = random.Random(seed).randrange
    points = [(float(draw(6)), float(draw(6))) for _ in range(15)]
    unbeaten = {p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)}
    front = pareto_front({n: {"top1": top1, "latency_ms": ms} for n, (top1, ms) in enumerate(points)})
    assert front == [points.index(point) for point in sorted(unbeaten, reverse=True)]
