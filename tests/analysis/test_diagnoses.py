"""Each remedy is taken from what the console printed, and applied as a user would."""

import re
import shlex

from qforge.config.loading import load_config
from qforge.pipeline import stages
from tests.analysis.builds import normal, project, small_cnn, weights
from tests.export.models import as_written


def build(made, *overrides):
    paths = [
        f"input={made.model}",
        f"output_dir={made.folder / 'out'}",
        f"calibration.dataset={made.folder / 'data'}",
    ]
    return stages.build(load_config([*paths, "quant=minmax", "quant.protect=false", *overrides])).metrics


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
    assert printed(capsys) == [["quant.protect=true"]]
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
    before = build(made, "quant.activation_bits=16", "quant.protect=true")
    [remedy] = printed(capsys)
    after = build(made, "quant.activation_bits=16", *remedy)
    assert remedy == ["quant.enable_solver=true"]
    assert before["outputs"]["y"]["sqnr_db"] < 20 < 28 < after["outputs"]["y"]["sqnr_db"]
