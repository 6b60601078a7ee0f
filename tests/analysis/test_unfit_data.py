import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from qforge.analysis.judge import Judge, Purpose
from qforge.analysis.unfit_data import refuse_unfit_data
from qforge.config import load_config
from qforge.core.errors import UserError
from qforge.core.graph import input_specs
from qforge.core.plan import QuantPlan
from qforge.data import open_calibration, open_evaluation
from qforge.engine.custom_ops import load_model
from qforge.engine.device import open_device
from qforge.engine.network import Network
from qforge.frontend import ModelSettings
from qforge.models import DEMO, DEMO_CALIBRATION, DEMO_HELD_OUT
from qforge.pipeline import stages
from tests.analysis.builds import weights
from tests.data.datasets import encoded, flat, noise, npy, pack
from tests.export.models import as_written

DIGITS = [f"input={DEMO.path}", f"calibration.dataset={DEMO_CALIBRATION}", "calibration.size=16"]


def check(*overrides):
    config = load_config(list(overrides))
    network = Network(load_model(Path(config.input), ModelSettings.of(config)), open_device("cpu"))
    refuse_unfit_data(config, network, open_calibration(config, input_specs(network.model)), None)


@pytest.mark.parametrize("given", [[], ["calibration.mean=[0.13]", "calibration.std=[0.31]"]])
def test_the_wrong_scale_is_refused_with_the_line_that_cures_it(tmp_path, given):
    settings = [*DIGITS, f"eval.dataset={DEMO_HELD_OUT}", "eval.size=50", f"output_dir={tmp_path}/out"]
    with pytest.raises(UserError, match="not on the scale") as refusal:
        stages.build(load_config([*settings, *given]))
    line = re.search(r"calibration\.mean=\S+ calibration\.std=\S+", str(refusal.value))[0]
    assert stages.build(load_config([*settings, *line.split(), "quant=minmax"])).metrics["top1"] > 90


@pytest.mark.parametrize("std", [1, 255 * 255])
def test_stated_values_win_with_a_warning(heard, std):
    check(*DIGITS, "calibration.mean=[0]", f"calibration.std=[{std}]")
    assert "not on the scale" in heard.warnings[0]


def test_the_check_of_the_scale_can_be_turned_off(heard):
    check(*DIGITS, "calibration.std=[0.31]", "calibration.check_scale=false")
    assert not heard.warnings
    with pytest.raises(UserError, match=r"calibration\.std=\[79\.05\]"):
        check(*DIGITS, "calibration.std=[0.31]")


def test_arrays_of_raw_pixels_are_refused(tmp_path):
    path = pack(tmp_path / "d", {"0.npy": npy(noise(28, 28)[None, :, :, 0])})
    with pytest.raises(UserError, match="save them normalised"):
        check(DIGITS[0], f"calibration.dataset={path}", "calibration.mean=[33]", "calibration.std=[78]")


def test_a_build_refuses_black_images(tmp_path):
    path = pack(tmp_path / "d", {f"{number}.png": flat(0) for number in range(2)})
    settings = [
        DIGITS[0],
        f"calibration.dataset={path}",
        "calibration.std=[78]",
        f"output_dir={tmp_path}/out",
    ]
    with pytest.raises(UserError, match="is constant"):
        stages.build(load_config(settings))


@pytest.mark.parametrize(
    ("body", "gain", "refused"),
    [
        ("y = Conv(x, w)", 1, True),
        ("y = Conv(x, w)", 1 / 70, False),
        ("small = Div(x, k)  centred = Tanh(small)  y = Conv(centred, w)", 1, False),
        ("a, b = Split<axis=2, num_outputs=2>(x)  mixed = Concat<axis=2>(b, a)  y = Conv(mixed, w)", 1, True),
    ],
    ids=["normalised", "raw", "normalises-itself", "rearranges-first"],
)
def test_the_first_layer_tells_whether_raw_pixels_are_right(tmp_path, heard, body, gain, refused):
    constants = {"w": weights(4, 3, 3, 3) * gain} | ({"k": np.float32(255)} if "Div" in body else {})
    model = as_written(f"g (float[1,3,8,8] x) => (float[1,4,6,6] y) {{ {body} }}", **constants)
    ir.save(model, tmp_path / "m.onnx")
    path = pack(tmp_path / "d", {"0.png": encoded(noise(8, 8))})
    if refused:
        with pytest.raises(UserError, match=r"training:\n +calibration\.mean=\[123\.675,116\.28,103\.53\] "):
            check(f"input={tmp_path}/m.onnx", f"calibration.dataset={path}")
    else:
        check(f"input={tmp_path}/m.onnx", f"calibration.dataset={path}")
        assert not heard.warnings


@pytest.mark.parametrize(("folders", "is_measured"), [("abcdefghij", True), ("bcd", False), ("123", True)])
def test_folders_for_only_some_classes_give_no_accuracy(tmp_path, heard, folders, is_measured):
    data = pack(tmp_path / "d", {f"{name}/0.png": encoded(noise(28, 28)) for name in folders})
    config = load_config([*DIGITS, f"eval.dataset={data}", "calibration.std=[255]"])
    network = Network(load_model(Path(config.input), ModelSettings.of(config)), open_device("cpu"))
    samples = open_evaluation(config, input_specs(network.model))
    judge = Judge(Purpose.of(network, list(samples), {}, "classification"), samples)
    assert ("top1" in judge.verdict(network, QuantPlan()).as_metrics()) == is_measured
    assert any("folders for 3 of the model's 10" in warning for warning in heard.warnings) != is_measured
