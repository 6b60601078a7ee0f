"""docs/extending.md shows the files of examples/, and all that it shows runs."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import qforge
from qforge import targets
from qforge.engine.ops import registry
from qforge.quant.plan_file import load_plan
from tests.graphs import calibrated, parse, random_samples, run_onnx_runtime, run_torch, sqnr_db
from tests.quant.models import every_layer, residual

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"^`(\S+)`\n\n```\w+\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
COMMANDS = re.findall(r"```sh\n(.*)\n```", PAGE)
SNIPPETS = [
    code for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if code not in FILES.values()
]


@pytest.fixture
def examples(monkeypatch, tmp_path):
    """A copy to work in, on the path as `python -m` would put it."""
    folder = shutil.copytree(
        ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("outputs")
    )
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    return folder


def test_the_page_shows_the_files_as_they_are():
    assert len(FILES) == 4
    assert {name: (ROOT / "examples" / name).read_text(encoding="utf-8") for name in FILES} == FILES


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_builds_the_demo_with_its_plug_in(command, examples, monkeypatch):
    python, flag, module, *arguments = shlex.split(command)
    assert (python, flag) == ("python", "-m")
    monkeypatch.setattr(sys, "argv", [module, *arguments])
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


def test_the_kernel_and_the_target_work(monkeypatch, examples):
    monkeypatch.setattr(registry, "_builders", {})
    monkeypatch.setattr(targets, "_factories", {})
    (examples / "snippets.py").write_text("\n".join(SNIPPETS), encoding="utf-8")
    runpy.run_path("snippets.py")
    model = parse("g (float[1,9] x) => (float[1,9] y) { y = LeakyRelu <alpha = 0.3> (x) }")
    samples = random_samples(model, 2)
    np.testing.assert_allclose(run_torch(model, samples)["y"], run_onnx_runtime(model, samples)["y"])
    target = targets.select_target(qforge.load_config(["plugins=[snippets]", "target_hardware=MyChip"]))
    assert target.scheme.weight_bits == (8,)
    assert target.unsupported(parse("g (float[4097] x) => (float[4097] y) { y = Relu(x) }"))
