import numpy as np
import pytest

from qforge.analysis.scores import Scores
from qforge.analysis.verdict import Verdict
from qforge.config.loading import load_config
from qforge.core.errors import CheckFailed
from qforge.core.plan import Edge
from qforge.pipeline import stages
from qforge.quant.plan_file import load_plan
from qforge.tasks.parts import Part
from qforge.tasks.task import Tally
from tests.analysis.builds import normal, project, small_cnn, sqnr, strict_json, weights
from tests.export.models import as_written
from tests.tasks.evidence import task_for

SIGNAL = np.random.default_rng(0).normal(size=1000).astype(np.float32)


def verdict(part_db=30, offset=0, changed=None, **more):
    """With `changed`, of a classifier of 1,000 classes that changes that share of its decisions, in %."""
    task = None if changed is None else task_for({"logits": SIGNAL[None]})
    scores = Scores(task, [Part("logits", "logits", False)], held_out=True, samples=100, **more)
    scores.tally = Tally(100, 100 - changed, changed) if task else Tally()
    scores.similarities["logits"].add(SIGNAL + offset, SIGNAL + offset + SIGNAL[::-1] * 10 ** (-part_db / 20))
    return Verdict(scores)


@pytest.mark.parametrize(
    ("given", "grade"),
    [
        ({"part_db": 20.5}, "good"),
        ({"part_db": 19.5}, "degraded"),
        ({"part_db": 5}, "broken"),
        ({"part_db": 5, "offset": 100}, "broken"),  # 45 dB with its offset
        ({"part_db": 12, "changed": 3}, "good"),
        ({"part_db": 3, "changed": 0}, "degraded"),
        ({"changed": 12}, "degraded"),
        ({"changed": 40}, "broken"),
        (
            {"changed": 3, "hits": [(True, True)] * 900 + [(True, False)] * 30 + [(False, False)] * 70},
            "degraded",
        ),
        ({"changed": 3, "hits": [(True, True)] * 90 + [(True, False)] * 2 + [(False, False)] * 8}, "good"),
        ({"changed": 40, "metric": {"map": (34.0, 33.5)}}, "good"),
        ({"changed": 0, "metric": {"map": (34.0, 30.0)}}, "degraded"),
        ({"changed": 0, "metric": {"map": (34.0, 0.0)}}, "broken"),
        ({"changed": 0, "metric": {"map": (34.0, float("nan"))}}, "broken"),
        ({"part_db": 3, "metric": {"map": (34.0, 34.0)}}, "degraded"),
        ({"changed": 40, "metric": {"map": (0.0, 0.0)}}, "broken"),
        ({"metric": {"word_error_rate": (0.05, 0.052)}}, "good"),
        ({"metric": {"WER": (0.05, 0.04)}}, "good"),
        ({"metric": {"WER": (0.05, 0.6)}}, "broken"),
        ({"changed": 40, "metric": {"mistakes": (5.0, 60.0)}}, "broken"),
    ],
)
def test_the_grade(given, grade):
    assert verdict(**given).grade == grade


def test_labels_that_the_float_model_misses_give_no_good_verdict():
    found = verdict(changed=0, hits=[(True, True)] + [(False, False)] * 99)
    assert found.grade == "degraded" and "the labels or the preprocessing are wrong" in found.reason


def test_eval_task_overrides_the_inferred_one(tmp_path, capsys):
    def demo(*overrides):
        return stages.build(
            load_config([f"output_dir={tmp_path}", "eval.size=40", "quant=minmax", *overrides])
        ).metrics

    inferred = demo()
    said, advice, _, command = capsys.readouterr().out.splitlines()[-4:]
    assert said.startswith("Verdict: good (classification).") and advice.startswith("Next: ")
    assert "pulsar2 build" in command
    told = demo("eval.task=embedding")  # its labels no longer fit, which is not fatal
    assert (inferred["task"], told["task"]) == ("classification", "embedding")
    assert "top1" in inferred and "top1" not in told and 99 < told["agreement"] < 100


@pytest.mark.parametrize(
    ("settings", "scored"),
    [
        ({"calibration__size": 16, "calibration__spread": False}, range(16, 24)),
        ({}, range(3, 24, 4)),
        ({"quant__auto__holdout": 0.5}, range(1, 24, 2)),
        ({"calibration__size": 4, "calibration__spread": False, "eval__dataset": "data"}, range(4, 24)),
        ({"eval__dataset": "data"}, range(3, 24, 4)),
    ],
    ids=[
        "further files",
        "held out",
        "half held out",
        "the rest of eval.dataset",
        "eval.dataset is the calibration data",
    ],
)
def test_only_samples_that_nothing_was_fitted_to_are_scored(tmp_path, monkeypatch, settings, scored):
    monkeypatch.chdir(tmp_path)
    model = as_written("g (float[1,48] x) => (float[1,8] y) { y = MatMul(x, w) }", w=(48, 8))
    made = project(tmp_path, model, normal(24, x=(1, 48)))
    build = made.build(quant__enable_solver=True, quant__weight_bits=4, **settings)
    exact, found = made.run()["y"][scored], made.run(build.output_dir / "quant/model.qdq.onnx")["y"][scored]
    assert (build.metrics["samples"], build.metrics["measured_on"]) == (len(scored), "held-out")
    assert build.metrics["outputs"]["y"]["sqnr_db"] == pytest.approx(sqnr(exact, found), abs=0.05)
    assert ("too few" in build.metrics["reason"]) == (len(scored) < 8)


@pytest.mark.parametrize("target", ["GENERIC", "ASCEND310B"])
def test_a_layer_that_is_measured_to_ruin_the_model_is_widened(tmp_path, target):
    cnn = small_cnn(tmp_path, outlier=200)
    uniform = cnn.build("uniform", target_hardware=target, quant__protect=False).metrics
    build = cnn.build(target_hardware=target)
    plan = load_plan(build.output_dir / "quant/plan.safetensors")
    assert uniform["verdict"] != "good" == build.metrics["verdict"]
    assert sqnr(cnn.run()["y"], cnn.run(build.output_dir / "compiled.qfx")["y"]) > 22
    wide = {
        name
        for name in ("first", "second", "third")
        if not (g := plan.edge_grid(Edge(name, 0))) or g.dtype.bits > 8
    }
    assert "second" in wide and "first" not in wide and 0 < build.metrics["wide_macs"] < 1


def test_a_model_that_nothing_mends_fails_after_its_files_are_written(tmp_path, capsys):
    """It ignores a channel that is a million times the others, which not even 16 bits can then hold."""
    scales = np.where(np.arange(8) == 0, 1e6, 1).astype(np.float32)
    model = as_written(
        "g (float[4,8] x) => (float[4,4] y) { y = MatMul(x, w) }", w=weights(8, 4) * (scales == 1)[:, None]
    )
    made = project(tmp_path, model, [{"x": sample["x"] * scales} for sample in normal(x=(4, 8))])
    with pytest.raises(CheckFailed, match="verdict is broken"):
        made.build()
    metrics = strict_json(tmp_path / "out/metrics.json")
    assert metrics["verdict"] == "broken" and metrics["diagnoses"][0]["kind"] == "activations"
    ending = capsys.readouterr().out.split("\n\n")[-1]
    assert ending.startswith("Verdict: broken") and "\nNext: " in ending and "pulsar2" not in ending
    assert made.build(quant__protect=False).metrics["verdict"] == "broken"


def test_a_bug_in_the_report_does_not_cost_the_model(tmp_path, monkeypatch, heard):
    monkeypatch.setattr(stages, "write_report", lambda *_: 1 / 0)
    folder = small_cnn(tmp_path).build().output_dir
    assert (folder / "compiled.qfx").is_file() and not (folder / "report.html").exists()
    assert "report.html could not be made" in heard.warnings[-1]
