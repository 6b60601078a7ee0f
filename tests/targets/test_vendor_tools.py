"""Whole builds for a target whose tool and simulator are stand-ins."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qforge
from qforge import targets
from qforge.frontend.reference import ReferenceSession
from qforge.targets.simulator_check import TOLERANCE, _tolerance
from qforge.targets.target import CompiledLayer, ToolRun
from qforge.targets.vendor_tool import VendorTool, find_program
from tests.analysis.builds import normal, project, weights
from tests.export.models import as_written


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "_factories", dict(targets._factories))
    text = "g (float[1,6] x) => (float[1,6] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"
    made = project(tmp_path, as_written(text, w=weights(6, 6)), normal(64, x=(1, 6)))

    def with_tool(script="true", distort=lambda y, scale: y, time_limit=60):
        class Chip(qforge.Target):
            def run_tool(self, build, folder):
                tool = VendorTool("maker", Path(shutil.which("sh")), time_limit, "chip")
                tool.run(folder, "-c", script, log=folder / "chip/maker.log")
                session, scale = ReferenceSession(build.qdq_model), build.plan.tensor_grid("y").scale
                simulated = [{"y": distort(session.run(sample)["y"], scale)} for sample in build.samples]
                layers = [CompiledLayer("a", "Conv", "NPU"), CompiledLayer("y", "Reshape", "CPU")]
                return ToolRun("maker 1.0", [qforge.NextStep("Load it.")], layers, simulated)

        qforge.register_target("chip", lambda config: Chip(qforge.Scheme("chip"), hardware=None))
        return made.build("out", target_hardware="chip", plugins=["math"])

    return with_tool


def test_an_equal_simulator_and_the_compilers_table_are_reported(build, capsys):
    result = build()
    assert result.metrics["simulator"]["outputs"] == {"y": {"gap": 0, "equal": 100}}
    for shown in (capsys.readouterr().out, (result.output_dir / "report.html").read_text()):
        assert "1 on the NPU; on the CPU, 1 Reshape" in shown and "maker 1.0 agrees with our plan" in shown


def test_one_code_is_within_the_tolerance(build):
    check = build(distort=lambda y, scale: y + 0.99 * scale).metrics["simulator"]
    assert check["passed"] and check["outputs"]["y"]["equal"] == 0


@pytest.mark.parametrize(
    "distort", [lambda y, scale: y + 8 * scale, lambda y, _: y * np.nan, lambda y, _: y[:, :3]]
)
def test_a_simulator_that_strays_fails_the_build_and_the_files_stay(build, tmp_path, distort):
    with pytest.raises(qforge.CheckFailed, match="strays from our plan: at 'y'"):
        build(distort=distort)
    assert json.loads((tmp_path / "out/metrics.json").read_text())["simulator"]["passed"] is False


@pytest.mark.parametrize(
    ("script", "time_limit", "message"),
    [
        (
            "echo so far; kill -ILL $$",
            60,
            r"maker crashed \(Illegal instruction\):\n  so far\n.*chip/maker.log",
        ),
        ("echo so far; exec sleep 60", 0.5, "Raise chip.time_limit"),
    ],
)
def test_a_tool_that_fails_costs_only_its_own_files(build, tmp_path, script, time_limit, message):
    with pytest.raises(qforge.UserError, match=message):
        build(script, time_limit=time_limit)
    assert (tmp_path / "out/chip/maker.log").read_text() == "so far\n"
    assert (tmp_path / "out/quant/model.qdq.onnx").is_file()
    assert "There is no file for the board" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("values", [2, 10, 40, 1000])
def test_unrelated_rounding_errors_seldom_fail_however_few_the_values(values):
    ours, theirs = np.random.default_rng(0).normal(size=(2, 2000, values))
    gaps = np.linalg.norm(theirs - ours, axis=1) / np.linalg.norm(ours, axis=1)
    assert np.mean(gaps > _tolerance(values)) < 0.01 and _tolerance(1000) == TOLERANCE


def test_a_program_is_found_as_its_setting_says(tmp_path):
    assert find_program("a.b", "auto", tmp_path / "absent", "sh") == Path(shutil.which("sh"))
    assert find_program("a.b", "auto", tmp_path / "absent") is find_program("a.b", "none", "sh") is None
    with pytest.raises(qforge.UserError, match=r"a\.b: .*absent is not a program"):
        find_program("a.b", str(tmp_path / "absent"), "sh")
