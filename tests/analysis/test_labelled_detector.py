"""Whole builds of a detector whose photos have labels, and the code that the manual gives for one."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import qforge
from qforge import tasks
from qforge.cli import main
from qforge.sweep.objectives import score
from tests.analysis.squares import NAMES, builder

ROOT = Path(__file__).parents[2]
UNIFORM = ("quant.protect=false", "quant=minmax")


@pytest.fixture
def build(tmp_path, monkeypatch):
    for registry in ("_TASKS", "_DECODERS"):
        monkeypatch.setattr(tasks, registry, {})
    return builder(tmp_path)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_stock_export_needs_no_settings_to_get_its_map(tmp_path, capsys, batch):
    (tmp_path / "data.yaml").write_text(f"path: held_out\nval: images\nnames: {NAMES}\n")
    result = builder(tmp_path, batch)(f"eval.dataset={tmp_path / 'data.yaml'}")
    metrics = result.metrics
    assert metrics["verdict"] == "good" and score(metrics, ["accuracy"]) == {"map": metrics["map"]}
    assert [metrics[key] for key in ("float_map", "map", "map50")] == pytest.approx([100] * 3)
    assert [each["name"] for each in metrics["classes"]] == NAMES
    assert sum(each["objects"] for each in metrics["classes"]) == 30
    assert main(["compare", str(result.output_dir)]) == 0
    printed = "".join(capsys.readouterr())
    assert re.search(r"mAP50-95 +float 100.0, quantized 100.0", printed) and "| mAP50-95" in printed


def test_the_pages_lines_run_the_cpus_part_after_the_chips(build, monkeypatch):
    monkeypatch.chdir(build().output_dir)
    page = (ROOT / "docs/detector-accuracy.md").read_text(encoding="utf-8")
    [code] = [each for each in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "cpu_part" in each]
    chip = SimpleNamespace(InferenceSession=lambda _: onnxruntime.InferenceSession("axera/model.qdq.onnx"))
    monkeypatch.setitem(sys.modules, "axengine", chip)
    names = {"image": np.random.default_rng(0).random((1, 3, 64, 64), np.float32)}
    exec(code, names)
    whole = onnxruntime.InferenceSession("quant/model.qdq.onnx").run(None, {"x": names["image"]})
    np.testing.assert_allclose(names["outputs"], whole, atol=1e-4)


def test_a_tighter_map_goal_widens_more(build):
    narrow = ("quant=auto", "target=generic", "quant.activation_bits=6")
    loose, tight = (build(*narrow, f"quant.auto.max_map_loss={most}").metrics for most in (100, 1))
    assert loose["float_map"] - loose["map"] > 1 >= tight["float_map"] - tight["map"]
    assert tight["auto"]["met"] and tight["auto"]["widened_layers"] > loose["auto"]["widened_layers"]
    with pytest.raises(qforge.UserError, match="max_map_loss needs a detector"):
        build(*narrow, "quant.auto.max_map_loss=1", "eval.task=tensors")


def test_a_metric_can_ask_where_the_photo_lies(build, monkeypatch):
    def corner(results, geometries):
        name, _ = next(results)
        return geometries[name].to_photo(np.array([64, 48])).sum()

    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(corner=corner))
    assert build(*UNIFORM, "eval.metric=mine:corner").metrics["metric"]["corner"]["float"] == 128 + 64


def documented(name):
    """Runs the code on docs/reference/extending.md that registers this name."""
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/extending.md").read_text("utf-8"), re.DOTALL
    )
    exec(next(code for code in blocks if f'("{name}")' in code), {})
    return f"eval.task={name}", "plugins=[json]"


def test_a_decoder_gives_a_detector_its_map(build):
    metrics = build(*documented("my_head")).metrics
    assert metrics["map"] == pytest.approx(100) and "(my_head)" in metrics["reason"]


def test_a_task_of_ones_own_gives_the_verdict(build):
    exec((ROOT / "examples/within_a_unit.py").read_text("utf-8"), {})
    metrics = build("eval.task=within_a_unit", "plugins=[json]").metrics
    assert (metrics["task"], metrics["verdict"], metrics["agreement"]) == ("within_a_unit", "good", 100)


@pytest.mark.parametrize(
    ("decoder", "complaint"),
    [
        (lambda outputs, size: outputs["z"], "raised KeyError: 'z'"),
        (lambda outputs, size: (np.ones((5, 4)), np.ones(5)), r"not \[5, 4\] and \[5\]"),
        (lambda outputs, size: (np.ones((5, 4)), np.full((5, 1), -3)), "Is a sigmoid missing"),
    ],
)
def test_a_faulty_decoder_is_named(build, decoder, complaint):
    qforge.register_decoder("mine")(decoder)
    with pytest.raises(qforge.UserError, match=complaint):
        build("eval.task=mine", "plugins=[json]")
    with pytest.raises(qforge.UserError, match="Did you mean 'mine'"):
        build("eval.task=mien", "plugins=[json]")
