"""Each remedy is taken from what the console printed, and applied as a user would."""

import json
import re
import shlex

import numpy as np
import pytest

from qforge.config.loading import load_config
from qforge.pipeline import stages
from tests.analysis.builds import normal, project, small_cnn, sqnr, weights
from tests.export.models import as_written


def build(made, *overrides):
    paths = [
        f"input={made.model}",
        f"output_dir={made.folder / 'out'}",
        f"calibration.dataset={made.folder / 'data'}",
    ]
    return stages.build(load_config([*paths, *overrides])).metrics


def kinds(metrics):
    return [diagnosis["kind"] for diagnosis in metrics["diagnoses"]]


def printed(capsys):
    return [shlex.split(line) for line in re.findall("On the command line: (.*)", capsys.readouterr().out)]


def test_a_healthy_model_draws_none(tmp_path, capsys):
    assert kinds(build(small_cnn(tmp_path), "quant.precision_analysis=true")) == []
    demo = load_config([f"output_dir={tmp_path / 'demo'}", "eval.size=10", "quant.precision_analysis=true"])
    assert kinds(stages.build(demo).metrics) == [] and "Diagnosis" not in capsys.readouterr().out


def test_outlier_channels_and_the_layer_that_they_hurt(tmp_path, capsys):
    made = small_cnn(tmp_path, outlier=200)
    assert build(made)["outputs"]["y"]["sqnr_db"] < 10
    assert "set quant.precision_analysis=true" in capsys.readouterr().out
    outliers, weak = build(made, "quant.precision_analysis=true")["diagnoses"]
    assert outliers["kind"] == "outlier_channels" and "channel 0 of 'r1'" in outliers["message"]
    assert weak["kind"] == "weak_layers" and re.findall(r"the (\w+) of '(\w+)'", weak["message"]) == [
        ("activations", "second")
    ]
    for remedy in printed(capsys):
        fixed = build(made, "quant.precision_analysis=true", *remedy)
        assert fixed["outputs"]["y"]["sqnr_db"] > 28 and kinds(fixed) == []

    (tmp_path / "fix.json").write_text("{" + ",".join(weak["config"]) + "}")
    assert build(made, f"config={tmp_path / 'fix.json'}")["outputs"]["y"]["sqnr_db"] > 28


def test_narrow_weights_are_named_and_the_users_entries_kept(tmp_path, capsys):
    made = small_cnn(tmp_path, first="a 'b', ${c}:[d]\\")
    own = ["quant.weight_bits=4", "quant.layer_configs=[{op_type:Tanh,data_type:U16}]"]
    before = build(made, "quant.precision_analysis=true", *own)
    [remedy] = printed(capsys)
    assert kinds(before) == ["weak_layers"] and "op_type" in remedy[0]
    assert before["outputs"]["y"]["sqnr_db"] < 20 < 28 < build(made, *own, *remedy)["outputs"]["y"]["sqnr_db"]


def test_weights_with_no_wider_type_get_the_solver(tmp_path, capsys):
    """The filters cancel their input's large mean, which their rounded weights no longer do."""
    w = weights(4, 8, 1, 1)
    w -= w.mean(1, keepdims=True)
    model = as_written("g (float[1,8,8,8] x) => (float[1,4,8,8] y) { y = Conv(x, w) }", w=w)
    made = project(tmp_path, model, [{"x": sample["x"] + 100} for sample in normal(x=(1, 8, 8, 8))])
    before = build(made, "quant.activation_bits=16", "quant.precision_analysis=true")
    [remedy] = printed(capsys)
    after = build(made, "quant.activation_bits=16", *remedy)
    assert remedy == ["quant.enable_solver=true"]
    assert before["outputs"]["y"]["sqnr_db"] < 20 < 28 < after["outputs"]["y"]["sqnr_db"]


def test_scores_joined_with_boxes(tmp_path, capsys):
    model = as_written(
        """g (float[1,3,8,8] x) => (float[1,64,6] y) {
            b = Conv(x, w1)  unit = Sigmoid(b)  boxes = Mul(unit, size)  c = Conv(x, w2)  scores = Sigmoid(c)
            [join] both = Concat <axis = 1> (boxes, scores)  flat = Reshape(both, shape)
            y = Transpose <perm = [0, 2, 1]> (flat)
        }""",
        w1=weights(4, 3, 1, 1, gain=2), w2=weights(2, 3, 1, 1), size=640.0, shape=[1, 6, 64],
    )  # fmt: skip
    made = project(tmp_path, model, normal(x=(1, 3, 8, 8)))
    before = build(made)
    assert not made.run(tmp_path / "out/compiled.qfx")["y"][..., 4:].any()
    assert (
        before["outputs"]["y"]["cosine"] > 0.999
        and before["outputs"]["y"]["slices"]["scores"]["sqnr_db"] == 0
    )
    assert kinds(before) == ["mixed_ranges"]

    assert kinds(build(made, *printed(capsys)[0])) == []
    for file in ("compiled.qfx", "quant/model.qdq.onnx"):
        np.testing.assert_allclose(
            made.run(tmp_path / "out" / file)["y"][..., 4:], made.run()["y"][..., 4:], atol=0.02
        )
    cut = json.loads(re.search(r"output_names (\[.*\])", before["diagnoses"][0]["message"])[1])
    after = build(made, f"output_names={json.dumps(cut)}")
    assert kinds(after) == [] and after["outputs"]["scores"]["sqnr_db"] > 35


def attention(folder, masking, sentinel):
    hidden = np.triu(np.ones((8, 8), bool), 1)
    model = as_written(
        f"""g (float[1,8,4] q, float[1,4,8] k) => (float[1,8,8] y) {{
            logits = MatMul(q, k)  {masking}  y = Softmax(masked)
        }}""",
        mask=np.where(hidden, sentinel, 0), hidden=hidden, sentinel=sentinel, bias=(8, 8),
    )  # fmt: skip
    return project(folder, model, normal(q=(1, 8, 4), k=(1, 4, 8))), hidden


@pytest.mark.parametrize("sentinel", [float(np.finfo(np.float32).min), -np.inf])
@pytest.mark.parametrize(
    "masking", ["masked = Add(logits, mask)", "masked = Where(hidden, sentinel, logits)"]
)
def test_a_mask_of_the_lowest_float_leaves_the_logits_their_grid(tmp_path, masking, sentinel):
    made, hidden = attention(tmp_path, masking, sentinel)
    assert kinds(made.build().metrics) == []
    for file in ("compiled.qfx", "quant/model.qdq.onnx"):
        found = made.run(tmp_path / "out" / file)["y"]
        assert not found[:, hidden].any() and np.abs(found - made.run()["y"]).max() < 0.06


def test_a_mask_that_comes_in_early(tmp_path, capsys):
    made, _ = attention(tmp_path, "early = Add(logits, mask)  masked = Add(early, bias)", -1e9)
    before = build(made)
    assert kinds(before) == ["mask_constant"] and before["outputs"]["y"]["sqnr_db"] < 10
    assert kinds(build(made, *printed(capsys)[0])) == []
    assert sqnr(made.run()["y"], made.run(tmp_path / "out/compiled.qfx")["y"]) > 25


def test_a_mask_on_a_grid_that_is_fine_enough_draws_none(tmp_path):
    made, _ = attention(tmp_path, "early = Add(logits, mask)  masked = Add(early, bias)", -1e4)
    assert kinds(build(made)) == ["mask_constant"]
    wide = build(made, "quant.activation_bits=16")
    assert kinds(wide) == [] and wide["outputs"]["y"]["sqnr_db"] > 30
