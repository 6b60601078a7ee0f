import sys

import numpy as np
import onnx_ir as ir
import pytest

from qforge.core.errors import UserError
from qforge.frontend.reference import ReferenceSession
from qforge.pipeline import stages
from qforge.quant.plan_file import load_plan
from qforge.quant.similarity import Similarity
from tests.analysis.builds import normal, project, small_cnn, sqnr, strict_json, weights
from tests.export.models import as_written

METRICS = """
seen = []

def largest(results):
    seen.append(list(results))
    return max(outputs["y"].max() for _, outputs in seen[-1])

def several(results):
    return {"count": len(list(results)), "undefined": float("nan")}

def broken(results):
    return next(results)[1]["absent"]

def wordy(results):
    return "good"
"""


@pytest.fixture(autouse=True)
def users_module(tmp_path, monkeypatch):
    (tmp_path / "my_metrics.py").write_text(METRICS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_metrics", None)


def seen():
    return sys.modules["my_metrics"].seen


def test_the_users_metric_scores_both_models(tmp_path):
    cnn = small_cnn(tmp_path)
    unseen = project(tmp_path / "unseen", ir.load(cnn.model), normal(seed=2, x=(1, 3, 8, 8)))
    result = cnn.build(eval__metric="my_metrics:largest", eval__dataset=tmp_path / "unseen/data")
    expected = {
        "float": unseen.run()["y"].max(),
        "quantized": unseen.run(tmp_path / "out/compiled.qfx")["y"].max(),
    }
    assert result.metrics["metric"] == {"largest": pytest.approx(expected, rel=1e-5)}
    assert [name for name, _ in seen()[0]] == [f"{number:02}.npz" for number in range(8)]

    cnn.build(eval__metric="my_metrics:several")
    assert strict_json(tmp_path / "out/metrics.json")["metric"] == {
        "count": {"float": 2, "quantized": 2},
        "undefined": {"float": None, "quantized": None},
    }


def test_a_batch_is_taken_apart_for_the_metric(tmp_path):
    model = as_written("g (float[3,4] x) => (float[3,4] y) { y = MatMul(x, w) }", w=2 * np.eye(4))
    made = project(tmp_path, model, normal(count=16, x=(1, 4)))
    made.build(eval__metric="my_metrics:largest")
    np.testing.assert_allclose(
        [outputs["y"] for _, outputs in seen()[0]], [2 * s["x"] for s in made.samples[3::4]]
    )


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("my_metrics", "not module:function"),
        ("my_metrix:largest", "No module named"),
        ("my_metrics:largets", "Did you mean 'largest'"),
    ],
)
def test_a_misspelt_metric_fails_before_the_model_is_read(tmp_path, reference, reason):
    with pytest.raises(UserError, match=reason):
        stages.check(small_cnn(tmp_path).config(eval__metric=reference, input="absent.onnx"))


@pytest.mark.parametrize(
    ("name", "reason"), [("broken", r"KeyError.*my_metrics.py, line \d+"), ("wordy", "a number")]
)
def test_a_faulty_metric_is_the_users_error(tmp_path, name, reason):
    with pytest.raises(UserError, match=reason):
        small_cnn(tmp_path).build(eval__metric=f"my_metrics:{name}")


def test_a_stream_shares_its_scale_and_is_fed_its_own_state(tmp_path):
    model = as_written(
        """g (float[1,4] x, float[1,4] h) => (float[1,4] y, float[1,4] next) {
            kept = MatMul(h, decay)  drive = MatMul(x, w)  next = Add(kept, drive)  y = Tanh(next)
        }""",
        decay=0.97 * np.eye(4),
        w=weights(4, 4, gain=0.3),
    )
    made = project(tmp_path, model, normal(count=8, x=(40, 1, 4)))
    metrics = made.build(
        quant__state_pairs={"next": "h"}, quant__protect=False, eval__metric="my_metrics:largest"
    ).metrics

    def rolled(path, forced=None, sequences=made.samples[6:]):
        session, states = ReferenceSession(path), []
        for sequence in sequences:
            state = np.zeros((1, 4), np.float32)
            for x in sequence["x"]:
                states.append(session.run({"x": x, "h": state})["next"])
                state = states[-1] if forced is None else forced[len(states) - 1]
        return np.array(states)

    plan, qdq = load_plan(tmp_path / "out/quant/plan.safetensors"), tmp_path / "out/quant/model.qdq.onnx"
    exact = rolled(made.model)
    assert plan.tensors["h"] == plan.tensors["next"]
    assert plan.tensor_grid("h").scale == pytest.approx(
        np.ptp(rolled(made.model, sequences=made.samples[:6])) / 255, rel=1e-3
    )
    assert metrics["outputs"]["next"]["sqnr_db"] == pytest.approx(sqnr(exact, rolled(qdq)), abs=0.5)
    assert metrics["outputs"]["next"]["sqnr_db"] < sqnr(exact, rolled(qdq, forced=exact)) - 5
    assert [name for name, _ in seen()[0]] == ["06.npz"] * 40 + ["07.npz"] * 40


def test_outputs_that_are_not_finite_give_valid_json(tmp_path, heard):
    model = as_written(
        "g (float[1,4] x) => (float[1,4] y) { p = MatMul(x, w)  y = Log(p) }", w=np.eye(4) + 0.1
    )
    made = project(tmp_path, model, [{"x": np.abs(sample["x"]) + 1} for sample in normal(x=(1, 4))])
    (tmp_path / "signed").mkdir()
    np.save(tmp_path / "signed/0.npy", np.array([[2, -3, 1e-4, 1]], np.float32))
    made.build(target_hardware="GENERIC", quant__protect=False, eval__dataset=tmp_path / "signed")
    assert strict_json(tmp_path / "out/metrics.json")["outputs"]["y"]["sqnr_db"] < 20
    assert any("NaN or infinity" in warning for warning in heard.warnings)


def test_nan_in_the_quantized_model_alone_is_the_worst_score():
    similarity = Similarity()
    similarity.add(np.array([1.0, 2, np.inf]), np.array([1.0, np.nan, 0]))
    assert (similarity.sqnr_db, similarity.skipped) == (-200, 1) and -1 <= similarity.cosine <= 1
