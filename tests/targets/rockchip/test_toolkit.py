"""Models compiled by Rockchip's own toolkit, and run in its simulator."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

import qforge
from qforge.config.schema import DataFormat, InputProcessor
from qforge.pipeline.handing_off import hand_off
from tests.graphs import parse
from tests.targets.rockchip.models import (
    branches,
    config_for,
    detector,
    encoder,
    every_form,
    planned,
    recurrent,
)


def compiled(model, folder, config, samples=None):
    result = hand_off(*planned(model, config, samples), folder)
    assert not result.tool_failure
    return result.metrics


@pytest.mark.parametrize("chip", ["rk3588", "rk3576", "rk3566", "rv1106"])
def test_the_demos_logits_are_ours(toolkit_python, tmp_path, chip):
    settings = [
        f"target={chip}",
        f"rockchip.python={toolkit_python}",
        f"output_dir={tmp_path}",
        "eval.size=64",
    ]
    metrics = qforge.build(qforge.load_config(overrides=settings)).metrics
    assert metrics["verdict"] == "good" and metrics["simulator"]["outputs"]["logits"]["equal"] >= 90
    assert (tmp_path / "rockchip/model.rknn").read_bytes().startswith(b"RKNN")
    assert {layer["op"] for layer in metrics["compiled_layers"] if layer["unit"] == "CPU"} <= {"Reshape"}
    assert "ConvRelu" in (tmp_path / "rockchip/layers.txt").read_text()


def test_every_fusion_and_rewrite_gives_our_codes_in_8_bits(toolkit_python, tmp_path):
    metrics = compiled(every_form(), tmp_path, config_for(python=toolkit_python))
    unequal = [name for name, each in metrics["simulator"]["outputs"].items() if each["equal"] < 95]
    assert metrics["simulator"]["passed"] and unequal == ["hardsigmoid"]  # the toolkit adjusts its range
    assert {layer["dtype"] for layer in metrics["compiled_layers"]} == {"INT8"}


@pytest.mark.parametrize("make", [encoder, recurrent, detector])
def test_other_architectures_follow_our_plan(toolkit_python, tmp_path, make):
    metrics = compiled(make(), tmp_path, config_for(python=toolkit_python))
    assert metrics["simulator"]["passed"]
    assert {each["dtype"] for each in metrics["compiled_layers"] if each["op"].startswith("Conv")} == {"INT8"}


def test_pixels_reach_a_channels_last_model_with_its_mean_and_std(toolkit_python, tmp_path):
    text = "g (float[1,6,5,3] x) => (float[] y) { t = Transpose <perm = [0, 3, 1, 2]> (x) y = Conv(t, w) }"
    config, mean, std = config_for(python=toolkit_python), [120.0, 110.0, 100.0], [50.0, 60.0, 70.0]
    config.calibration = replace(
        config.calibration, dataset="photos", format=DataFormat.Image, mean=mean, std=std
    )
    photos = np.random.default_rng(0).integers(0, 256, (4, 1, 6, 5, 3))
    samples = [{"x": np.float32((pixels - mean) / std)} for pixels in photos]
    metrics = compiled(parse(text, w=(8, 3, 3, 3)), tmp_path, config, samples)
    assert metrics["simulator"]["outputs"]["y"]["equal"] >= 98


def test_an_image_goes_in_beside_tokens_and_bytes(toolkit_python, tmp_path):
    text = """g (float[1,3,4,4] x, int64[1,4] tokens, uint8[1,3,4,4] mask) => (float[] y, float[] z) {
        m = Cast <to = 1> (mask)  s = Add(x, m)  y = Conv(s, w)  e = Gather(table, tokens)  z = MatMul(e, v)
    }"""
    config = config_for(python=toolkit_python, input_processors=[InputProcessor("x", mean=[9.0], std=[4.0])])
    random = np.random.default_rng(0)
    sample = {
        "x": np.float32(random.normal(size=(1, 3, 4, 4))),
        "tokens": random.integers(0, 20, (1, 4)),
        "mask": random.integers(0, 4, (1, 3, 4, 4), np.uint8),
    }
    model = parse(text, w=(8, 3, 1, 1), table=(20, 16), v=(16, 16))
    assert compiled(model, tmp_path, config, [sample])["simulator"]["passed"]


def test_the_check_catches_what_the_toolkit_would_get_wrong(toolkit_python, tmp_path, monkeypatch):
    """Without our rewrite, it takes this pool for a global one."""
    monkeypatch.setattr("qforge.targets.rockchip.target.RULES", ())
    model = branches({"y": "$ = MaxPool <kernel_shape = [13, 13], pads = [6, 6, 6, 6]> (a)"})
    assert not compiled(model, tmp_path, config_for(python=toolkit_python))["simulator"]["passed"]


def test_a_hand_off_is_finished_by_its_own_script(toolkit_python, tmp_path):
    target, build = planned(detector())
    step, _ = target.write_handoff(build, tmp_path)
    subprocess.run([toolkit_python, "-I", *step.command.split()[1:]], cwd=tmp_path, check=True)
    assert sorted(path.name for path in (tmp_path / "rockchip").iterdir()) == [
        *("convert.py", "cpu_part.onnx", "model.onnx", "model.rknn", "rknn.json")
    ]


def test_a_layer_that_reads_a_concat_of_a_few_channels_stays_in_8_bits(toolkit_python, tmp_path):
    text = """g (float[1,12,104,104] x) => (float[] y) {
        a = Conv(x, u)  r = Relu(a)  b = Conv(x, v)  s = Relu(b)  c = Concat <axis = 1> (r, s)  y = Conv(c, w)
    }"""
    model = parse(text, u=(5, 12, 1, 1), v=(11, 12, 1, 1), w=(32, 16, 1, 1))
    metrics = compiled(model, tmp_path, config_for(python=toolkit_python))
    assert {layer["dtype"] for layer in metrics["compiled_layers"]} == {"INT8"}
    assert metrics["simulator"]["outputs"]["y"]["equal"] >= 95
