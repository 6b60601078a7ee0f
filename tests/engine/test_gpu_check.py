import runpy
from pathlib import Path

import onnx

SCRIPT = str(Path(__file__).parents[2] / "scripts/gpu_check.py")


def test_the_script_runs_all_its_checks_on_the_cpu(capsys):
    assert runpy.run_path(SCRIPT)["main"](["--device", "cpu", "--quick"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("steps/s") == 4
    assert shown.count("  ok  ") == 6
    assert all(goal in shown for goal in ("(goal 3 s)", "(goal 20 s)", "operators (goal 10,000)"))
    assert "peak host memory" in shown


def test_its_model_has_the_size_of_resnet_18(tmp_path):
    script = runpy.run_path(SCRIPT)
    model = onnx.load(script["write_resnet"](tmp_path / "model.onnx", script["Workload"]()))
    onnx.checker.check_model(model, full_check=True)
    parameters = sum(onnx.numpy_helper.to_array(constant).size for constant in model.graph.initializer)
    assert parameters == 11_689_512 - 4_800  # torchvision's count, less batch norm's scales
