"""docs/reference/extending.md points to the files of examples/, and all that it shows runs."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import qforge
from qforge import targets
from qforge.engine.ops import registry
from qforge.quant.method import METHODS
from qforge.quant.plan_file import load_plan
from tests.graphs import calibrated, parse, quant_config, random_samples, run_onnx_runtime, run_torch, sqnr_db
from tests.methods.test_equalizers import after_an_uneven_layer, equalized
from tests.quant.models import every_layer, residual

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference/extending.md").read_text(encoding="utf-8")
COMMANDS = re.findall(r"examples/my_methods/.* `(quant=.*)` \|$", PAGE, re.MULTILINE)
SNIPPETS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def examples(monkeypatch, tmp_path):
    """A copy to work in, on the path as `python -m` would put it."""
    folder = shutil.copytree(
        ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("outputs")
    )
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return folder


def test_the_page_has_a_command_for_each_example():
    presets = {f"quant={path.stem}" for path in ROOT.glob("examples/conf/quant/*.yaml")}
    assert presets and {command.split()[0] for command in COMMANDS} == presets


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_builds_the_demo_with_its_plug_in(command, examples, monkeypatch):
    module, *arguments = shlex.split(f"qforge --config-dir conf {command}")
    monkeypatch.setattr(
        sys, "argv", [module, *arguments, "quant.finetune_epochs=4", "calibration.size=8", "eval.size=16"]
    )
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(module, run_name="__main__")
    assert stop.value.code == 0
    [context] = examples.glob("outputs/**/build_context.json")
    assert "my_methods." in json.loads(context.read_text(encoding="utf-8"))["config"]["plugins"][0]
    assert load_plan(context.parent / "quant/plan.safetensors").weights


def test_the_observer_gives_the_mean_and_its_deviations(examples):
    __import__("my_methods.sigma")
    samples = random_samples(residual(), 4)
    plan = calibrated(residual(), samples, calibration_method="Sigma", plugin_settings={"sigmas": 1.5})
    spread = run_onnx_runtime(residual(), samples, ["c2"])["c2"].std()
    assert plan.tensor_grid("c2").scale == pytest.approx(3 * spread / 255, rel=1e-4)


@pytest.mark.parametrize("per_channel", [True, False])
def test_the_method_beats_bias_correction_alone(per_channel, examples):
    __import__("my_methods.shrink")
    model, samples = every_layer(), random_samples(every_layer(), 16)
    widths = {"weight_bits": 3, "per_channel": per_channel}
    shrunk = calibrated(
        model, samples, extra_methods=["shrink"], plugin_settings={"ratios": [1, 0.8, 0.6]}, **widths
    )
    plain = calibrated(model, samples, enable_bias_correction=True, **widths)
    assert sqnr_db(model, shrunk, samples) > sqnr_db(model, plain, samples) + 0.5


@pytest.mark.parametrize(
    ("name", "settings", "gain"),
    [
        ("FlexRound", {"weight_bits": 4, "finetune_epochs": 80, "finetune_batch_size": 8}, 1),
        ("Tighten", {"activation_bits": 4}, 0.2),
    ],
)
def test_the_block_wise_examples_beat_nearest_rounding_on_new_samples(name, settings, gain, examples, heard):
    __import__(f"my_methods.{name.lower()}")
    model, samples = residual(), random_samples(residual(), 64)
    settings = settings | {
        "init": "nearest",
        "finetune": {"weight_scale_rate": 0, "bias_rate": 0, "step_rate": 0},
    }
    plain, better = (
        calibrated(model, samples[:48], extra_methods=extra, **settings) for extra in ([], [name])
    )
    assert sqnr_db(model, better, samples[48:]) > sqnr_db(model, plain, samples[48:]) + gain
    assert heard.notes[0].startswith(f"{name} stem: kept")


def test_qforge_has_no_word_of_flexround():
    sources = [*(ROOT / "qforge").rglob("*.py"), *(ROOT / "conf").rglob("*.yaml")]
    assert not [path for path in sources if "flexround" in path.read_text(encoding="utf-8").lower()]


def test_the_loss_is_linear_beyond_its_knee_and_trains_a_block(examples):
    __import__("my_methods.huber")
    loss = METHODS["Huber"](quant_config(plugin_settings={"Huber": {"knee": 0.5}}), 1, None)
    assert loss.compute(torch.tensor([2.5, 6.0]), torch.tensor([2.0, 2.0])) == (0.25**2 + 2 - 0.25) / 2
    model, samples = residual(), random_samples(residual(), 64)
    settings = {"weight_bits": 3, "init": "nearest", "finetune_epochs": 80, "finetune_batch_size": 8}
    nearest, ours, huber = (
        sqnr_db(model, calibrated(model, samples[:48], extra_methods=extra, **settings), samples[48:])
        for extra in ([], ["BRECQ"], ["BRECQ", "Huber"])
    )
    assert nearest + 2 < huber != ours


def test_the_graph_pass_makes_the_mean_magnitudes_equal(examples):
    __import__("my_methods.even")
    model = after_an_uneven_layer("y = Conv(a, v)")
    evened = equalized(model, extra_methods=["Even"], plugin_settings={"Even": {"power": 1}})
    before, after = (
        np.abs(run_onnx_runtime(m, random_samples(model, 8), ["a"])["a"]).mean((0, 1, 3, 4))
        for m in (model, evened)
    )
    assert before.max() > 10 * before.min()
    np.testing.assert_allclose(after, before.mean(), rtol=1e-4)


def test_the_kernel_and_the_target_work(monkeypatch, examples):
    monkeypatch.setattr(registry, "_builders", {})
    monkeypatch.setattr(targets, "_factories", {})
    (examples / "snippets.py").write_text("\n".join(SNIPPETS), encoding="utf-8")
    runpy.run_path("snippets.py")
    runpy.run_path("my_chip.py")
    model = parse("g (float[1,9] x) => (float[1,9] y) { y = LeakyRelu <alpha = 0.3> (x) }")
    samples = random_samples(model, 2)
    np.testing.assert_allclose(run_torch(model, samples)["y"], run_onnx_runtime(model, samples)["y"])
    target = targets.select_target(qforge.load_config(["plugins=[my_chip]", "target_hardware=MyChip"]))
    assert target.scheme.weight_bits == (8,)
    assert target.unsupported(parse("g (float[4097] x) => (float[4097] y) { y = Relu(x) }"))
