"""The verdict, `quant=auto`, sweeps and `qforge compare` agree on which way the user's metric points."""

import sys

import pytest

from qforge.core.metric_names import is_error, merit
from qforge.report.comparison.pareto import pareto_of
from qforge.report.comparison.table import Table
from qforge.report.comparison.trials import Trial
from qforge.sweep.objectives import pareto_front, score
from tests.analysis.builds import small_cnn

# The first call is the float model's.
NOISE = """
import numpy as np
calls = []

def noise_error(results):
    calls.append(np.array([outputs["y"] for _, outputs in results]))
    return np.abs(calls[-1] - calls[0]).mean()
"""


@pytest.mark.parametrize(
    "name", ["word_error_rate", "WER", "topError", "val_loss", "rmse", "edit_distance", "valWER", "top1err"]
)
def test_these_are_errors(name):
    assert is_error(name) and merit(name, 0.1) > merit(name, 0.2)


@pytest.mark.parametrize(
    "name", ["mAP50", "terrain_iou", "distilbert_f1", "glossary_recall", "neg_loss", "one_minus_wer", "1-WER"]
)
def test_these_are_not(name):
    assert not is_error(name) and merit(name, 0.1) < merit(name, 0.2)


def test_a_negative_error_was_negated_by_the_user_but_a_loss_may_be_negative():
    assert merit("wer", -0.1) > merit("wer", -0.2)
    assert merit("si_snr_loss", -20) > merit("si_snr_loss", -10)


@pytest.mark.parametrize(("name", "best"), [("wer", 0), ("f1", 1)])
def test_sweeps_and_comparisons_find_the_best_trial(tmp_path, name, best):
    figures = [0.1, 0.6]
    builds = [{"metric": {name: {"float": 0.3, "quantized": each}}} for each in figures]
    assert pareto_front({n: score(each, ["accuracy"]) for n, each in enumerate(builds)}) == [best]
    trials = [
        Trial(tmp_path, overrides={"n": str(n)}, figures={"latency_ms": 1, f"metric.{name}": each})
        for n, each in enumerate(figures)
    ]
    [point] = pareto_of(Table(trials), None, f"metric.{name}", minimize=False).front
    assert point.y.mean == figures[best]


def test_the_goal_for_an_error_is_an_upper_limit(tmp_path, monkeypatch):
    (tmp_path / "noise_metric.py").write_text(NOISE)
    monkeypatch.syspath_prepend(tmp_path)
    cnn = small_cnn(tmp_path)

    def noise(**settings):
        metrics = cnn.build(eval__metric="noise_metric:noise_error", **settings).metrics
        del sys.modules["noise_metric"]
        return metrics["metric"]["noise_error"]["quantized"], metrics

    settings = {"target_hardware": "GENERIC"}
    narrow, _ = noise(**settings)
    wide, metrics = noise(quant__enable_auto=True, quant__auto__metric=narrow / 3, **settings)
    assert wide <= narrow / 3 and metrics["auto"]["met"]
