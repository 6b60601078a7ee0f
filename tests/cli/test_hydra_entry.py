from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from qforge.cli import main
from qforge.core.errors import CheckFailed, UserError


@pytest.fixture(autouse=True)
def trials_in_this_process(monkeypatch):
    """Where the stand-in for the pipeline is. It writes no metrics."""
    monkeypatch.setattr("qforge.sweep.worker.run", lambda task, environment, cwd: task())
    monkeypatch.setattr("qforge.cli.sweep.read_metrics", lambda folder: {})


def test_one_build_writes_nothing_of_hydras(pipeline, tmp_path):
    assert main(["quant=adaround", "target=ax630c"]) == 0
    (config,) = pipeline.built
    assert config.quant.enable_adaround
    assert (config.target_hardware, config.npu_mode, config.model.source) == ("AX620E", "NPU2", "demo")
    assert not list(tmp_path.iterdir())


def test_each_trial_has_its_own_folder(pipeline, tmp_path):
    assert main(["-m", "model=demo,vgg11", "quant.weight_bits=4,8", "hydra.sweep.dir=扫描 1"]) == 0
    trials = [(c.model.name, c.quant.weight_bits) for c in pipeline.built]
    assert trials == [("", 4), ("", 8), ("vgg11", 4), ("vgg11", 8)]
    assert [Path(c.output_dir) for c in pipeline.built] == [tmp_path / "扫描 1" / str(n) for n in range(4)]
    assert [path.name for path in tmp_path.iterdir()] == ["扫描 1"]


def test_a_sweep_over_files(pipeline):
    Path("a.json").write_text('{"input": "a.onnx", "output_dir": "out"}')
    Path("b.yaml").write_text("{input: b.onnx, output_dir: out}")
    assert main(["config=a.json,b.yaml", "-m"]) == 0
    assert [config.input for config in pipeline.built] == ["a.onnx", "b.onnx"]
    assert Path(pipeline.built[1].output_dir) == Path("out/1").absolute()


def test_an_experiment_can_be_a_sweep(pipeline):
    Path("mine/experiment").mkdir(parents=True)
    sweep = "# @package _global_\nhydra:\n mode: MULTIRUN\n sweeper:\n  params:\n   model: demo,vgg11"
    Path("mine/experiment/e.yaml").write_text(sweep)
    assert main(["--config-dir", "mine", "+experiment=e"]) == 0
    assert [config.model.source for config in pipeline.built] == ["demo", "timm"]


@pytest.mark.parametrize(
    ("error", "status"),
    [(UserError("x"), 2), (CheckFailed("x"), 3), (KeyError("x"), 1), (KeyboardInterrupt(), 130)],
)
@pytest.mark.parametrize("arguments", [["build", "--input", "m"], ["-m", "seed=1"]])
def test_exit_statuses(pipeline, capsys, error, status, arguments):
    pipeline.build = Mock(side_effect=error)
    assert main(arguments) == status
    assert ("Traceback" in capsys.readouterr().err) == (status == 1)


def test_a_failed_trial_does_not_stop_the_sweep(pipeline, capsys):
    assert main(["-m", "quant.weight_bits=99,4"]) == 2
    assert [config.quant.weight_bits for config in pipeline.built] == [4]
    assert "1 of 2 trials failed: 0." in capsys.readouterr().err


def test_printing_the_config(pipeline, capsys):
    assert main(["seed=3", "--cfg", "job", "hydra.run.dir=x"]) == 0
    printed = capsys.readouterr()
    assert yaml.safe_load(printed.out)["seed"] == 3
    assert "hydra.run.dir='x' has no effect" in printed.err
    assert not pipeline.built


def test_hydras_sweep_functions(pipeline):
    assert main(["-m", "target=glob(m*)", "seed=range(1,2)"]) == 0
    assert [(config.target_hardware, config.seed) for config in pipeline.built] == [("M57", 1), ("M76H", 1)]


def test_the_help_shows_the_keys_that_a_model_needs(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    shown = capsys.readouterr().out
    for key in ("calibration.mean=", "calibration.std=", "calibration.fit=", "eval.dataset=", "eval.task="):
        assert key in shown
