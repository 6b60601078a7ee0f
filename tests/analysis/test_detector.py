"""YOLO11 in small, through the whole pipeline. Boxes and scores are judged apart."""

from dataclasses import replace

import numpy as np
import pytest

from qforge.frontend.reference import ReferenceSession
from tests.analysis.builds import Project, normal, project, sqnr, weights
from tests.export.models import as_written

BODY = """
    c1 = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, w1)  g1 = Sigmoid(c1)  fine = Mul(c1, g1)
    left, right = Split <axis = 1, num_outputs = 2> (fine)
    c2 = Conv <pads = [1, 1, 1, 1]> (right, w2)  g2 = Sigmoid(c2)  a2 = Mul(c2, g2)  s2 = Add(a2, right)
    block = Concat <axis = 1> (left, s2)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (block)
    qkv = Conv(pooled, w3)  heads = Reshape(qkv, head_shape)
    q, k, v = Split <axis = 2, num_outputs = 3> (heads)
    qt = Transpose <perm = [0, 1, 3, 2]> (q)  logits = MatMul(qt, k)  scaled = Mul(logits, half)
    p = Softmax(scaled)  pt = Transpose <perm = [0, 1, 3, 2]> (p)
    mixed = MatMul(v, pt)  attended = Reshape(mixed, map_shape)  coarse = Add(attended, pooled)
    up = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (coarse, "", twice)
    neck = Concat <axis = 1> (up, block)
    h1 = Conv(neck, w4, b4)  f1 = Reshape(h1, level_shape)
    h2 = Conv(coarse, w5, b4)  f2 = Reshape(h2, level_shape)
    levels = Concat <axis = 2> (f1, f2)  box_logits, class_logits = Split <axis = 1> (levels, head_split)
    bins = Reshape(box_logits, bin_shape)  bt = Transpose <perm = [0, 2, 1, 3]> (bins)
    odds = Softmax <axis = 1> (bt)  dfl = Conv(odds, steps)  sides = Reshape(dfl, side_shape)
    lt, rb = Split <axis = 1, num_outputs = 2> (sides)  near = Sub(anchors, lt)  far = Add(anchors, rb)
    both = Add(near, far)  centre = Mul(both, half)  extent = Sub(far, near)
    cells = Concat <axis = 1> (centre, extent)  boxes = Mul(cells, strides)  scores = Sigmoid(class_logits)
"""
JOINED = f"""g (float[1,3,16,16] image) => (float[1,7,80] found) {{ {BODY}
    [join] found = Concat <axis = 1> (boxes, scores)
}}"""
WITH_NMS = f"""g (float[1,3,16,16] image) => (float[N,4] kept) {{ {BODY}
    rows = Transpose <perm = [0, 2, 1]> (boxes)
    picks = NonMaxSuppression <center_point_box = 1> (rows, scores, most, overlap, least)
    index = Gather <axis = 1> (picks, two)  chosen = Gather <axis = 1> (rows, index)
    kept = Squeeze(chosen, zero)
}}"""
TARGETS = {"ax650": {}, "ax630c": {"target_hardware": "AX620E", "npu_mode": "NPU2"}}
FILES = ("quant/model.qdq.onnx", "compiled.qfx")


def detector(folder, text):
    anchors = np.concatenate([np.indices((n, n)).reshape(2, -1) + 0.5 for n in (8, 4)], 1)
    model = as_written(
        text,
        w1=weights(8, 3, 3, 3), w2=weights(4, 4, 3, 3), w3=weights(24, 8, 1, 1), w4=weights(19, 16, 1, 1),
        w5=weights(19, 8, 1, 1, seed=1), b4=[0.0] * 16 + [-2.0] * 3, head_shape=[1, 2, 12, 16], half=0.5,
        map_shape=[1, 8, 4, 4], twice=[1.0, 1, 2, 2], level_shape=[1, 19, -1], head_split=[16, 3],
        bin_shape=[1, 4, 4, 80], steps=np.arange(4.0).reshape(1, 4, 1, 1), side_shape=[1, 4, 80],
        anchors=anchors[None], strides=np.repeat([[80.0, 160.0]], [64, 16], 1),
        most=[5], overlap=[0.5], least=[0.25], two=2, zero=[0],
    )  # fmt: skip
    return project(folder, model, normal(image=(1, 3, 16, 16)))


def area(outputs):
    return outputs["kept"][:, 2] @ outputs["kept"][:, 3]


def assert_both_survive(made: Project, boxes, scores):
    session = ReferenceSession(made.model, ["boxes", "scores"])
    exact = [session.run(sample) for sample in made.samples]
    assert sqnr(np.concatenate([each["boxes"] for each in exact]), boxes) > 30
    assert sqnr(np.concatenate([each["scores"] for each in exact]), scores) > 25


@pytest.mark.parametrize("target", TARGETS)
def test_cut_before_the_join(tmp_path, target):
    made = detector(tmp_path, JOINED)
    result = made.build(
        output_names=["boxes", "scores"], quant__check=1, quant__protect=False, **TARGETS[target]
    )
    assert result.metrics["diagnoses"] == []
    for file in (*FILES, "axera/model.qdq.onnx"):
        assert_both_survive(made, **made.run(result.output_dir / file))


@pytest.mark.parametrize("target", TARGETS)
def test_uncut_it_keeps_its_scores_and_the_vendor_gets_the_part_before_the_decoding(tmp_path, target):
    made = detector(tmp_path, JOINED)
    slices = made.build(quant__protect=False, **TARGETS[target]).metrics["outputs"]["found"]["slices"]
    assert slices["boxes"]["sqnr_db"] > 30 and slices["scores"]["sqnr_db"] < 1

    result = made.build(**TARGETS[target])
    assert list(made.run(result.output_dir / "axera/model.qdq.onnx")) == ["h1", "h2"]
    for file in FILES:
        assert_both_survive(made, *np.split(made.run(result.output_dir / file)["found"], [4], 1))


@pytest.mark.parametrize("target", TARGETS)
def test_with_nms_on_the_cpu(tmp_path, monkeypatch, target):
    (tmp_path / f"area_{target}.py").write_text(
        "def area(results):\n    return sum(out['kept'][:, 2] @ out['kept'][:, 3] for _, out in results)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    made = detector(tmp_path, WITH_NMS)
    analysis = {"quant__precision_analysis": True, "quant__precision_analysis_mode": "NPUBackend"}
    result = made.build(eval__metric=f"area_{target}:area", **analysis, **TARGETS[target])
    metrics, exact = result.metrics, made.run()["kept"]
    assert metrics["outputs"]["h1"]["sqnr_db"] > 30 and metrics["verdict"] == "good"
    assert metrics["varying_outputs"]["kept"]["identical"] == 0 and len(exact) > 20
    held_out = replace(made, samples=made.samples[3::4])
    assert metrics["metric"]["area"]["float"] == pytest.approx(area(held_out.run()), rel=1e-4)
    for file in FILES:
        kept = made.run(result.output_dir / file)["kept"]
        assert np.mean(np.abs(exact[:, None] - kept).max(2).min(1) < 20) > 0.8
        found = area(held_out.run(result.output_dir / file))
        assert metrics["metric"]["area"]["quantized"] == pytest.approx(found, rel=0.03)

    again = made.build("again", input=result.output_dir, model_type="QuantAxModel", **TARGETS[target])
    assert (again.output_dir / "compiled.qfx").read_bytes() == (
        result.output_dir / "compiled.qfx"
    ).read_bytes()


def test_a_second_reader_of_sigmoid_costs_no_confidence(tmp_path):
    model = as_written(
        """g (float[1,2,8,8] x) => (float[1,2,8,8] scores, float[1,1,8,8] total) {
            logits = Conv(x, w, b)  scores = Sigmoid(logits)  total = ReduceSum(scores, axes)
        }""",
        w=17.5 * np.eye(2).reshape(2, 2, 1, 1), b=[-12.5, -12.5], axes=[1],
    )  # fmt: skip
    samples = [{"x": x} for x in np.random.default_rng(0).uniform(-1, 1, (8, 1, 2, 8, 8)).astype(np.float32)]
    made = project(tmp_path, model, samples)
    folder, exact = made.build().output_dir, made.run()["scores"]
    for file in FILES:
        errors = np.abs(made.run(folder / file)["scores"] - exact)
        assert errors[exact > 0.9].max() < 0.02 and errors.max() < 0.04
