import io
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from qforge.cli import main
from qforge.config.loading import load_with_flags
from qforge.lowering.qdq import compile_qdq


def test_flags_beat_the_file(pipeline):
    Path("c.json").write_text(
        '{"input": "a", "npu_mode": "NPU3", "onnx_opt": {"model_check": true},'
        ' "quant": {"calibration_method": "KL", "finetune_epochs": 7}}'
    )
    flags = (
        "build --config c.json --input b --target_hardware ax620e --npu_mode NPU2"
        " --quant.calibration_method=MSE"
        " --quant.precision_analysis --onnx_opt.model_check false --debug.dump_frontend_graph 1"
        " --compiler.static_batch_sizes 1 2 4 --calibration.size -1"
    )
    assert main(flags.split()) == 0
    (config,) = pipeline.built
    assert (config.input, config.target_hardware, config.npu_mode) == ("b", "AX620E", "NPU2")
    assert (config.quant.calibration_method, config.quant.finetune_epochs) == ("MSE", 7)
    assert config.quant.precision_analysis and config.debug.dump_frontend_graph
    assert not config.onnx_opt.model_check
    assert (config.compiler.static_batch_sizes, config.calibration.size) == ([1, 2, 4], -1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("build --quant.calibration_metod MSE", "mean '--quant.calibration_method'"),
        ("build --input m --quant.weight_bits 33", "--quant.weight_bits: must be at most 16"),
        ("build --input m quant=mse", "takes no subcommand"),
        ("build", "No model"),
        ("biuld --config c.json", "mean 'build'"),
        ("--config c.json", "qforge build --config"),
        ("check", "Nothing to check"),
        ("check --config absent.json", "absent.json"),
        ("check --input m --target_hardware AX651", "mean 'AX650'"),
        ("run --model m --output_dir o", "--input_dir or --random_input"),
        ("run --model m --output_dir o --random_input --batch_size -2", "--batch_size"),
        ("init absent.onnx", "absent.onnx"),
        ("--config-dir absent", "not a folder"),
    ],
)
def test_mistakes_get_one_line_and_status_2(pipeline, capsys, line, message):
    assert main(line.split()) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert message in printed


def test_check_names_standard_input(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'{"seed": 1}')))
    assert main(["check", "--config", "-"]) == 0
    assert "The config on standard input is valid" in capsys.readouterr().out


def test_check_looks_at_a_model_only_when_one_is_typed(pipeline, capsys):
    Path("c.json").write_text('{"input": "absent.onnx", "custom_ops": [1], "quant": {"device": "cuda:7"}}')
    assert main(["check", "--config", "c.json"]) == 0
    assert "custom_ops has no effect" in capsys.readouterr().err
    assert not pipeline.checked
    assert main(["check", "--config", "c.json", "--input", "m.onnx"]) == 0
    assert pipeline.checked[0].input == "m.onnx"


@pytest.mark.parametrize("line", ["--help", "build --help", "run --help", "version", "check --config c.json"])
def test_light_commands_import_nothing_heavy(tmp_path, line):
    (tmp_path / "c.json").write_text('{"input": "m.onnx"}')
    command = [sys.executable, "-X", "importtime", "-m", "qforge", *line.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout
    assert not re.search(r"\| +(torch|onnx|hydra)$", done.stderr, re.MULTILINE)


def test_published_configs_pass(test_data, tmp_path):
    manual = (test_data / "spec/pulsar2-build-config.md").read_text(encoding="utf-8")
    example = tmp_path / "example.json"
    example.write_text(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1], encoding="utf-8")
    paths = [example, *(test_data / "corpus/pulsar2").glob("*.json")]
    assert len(paths) > 90
    assert [path.name for path in paths if main(["check", "--config", str(path)])] == []


def test_run_passes_on_every_flag(pipeline, monkeypatch):
    got = {}
    monkeypatch.setitem(sys.modules, "qforge.runtime.bin_files", SimpleNamespace(run_files=got.update))
    Path("c.json").write_text('{"seed": 9}')
    flags = (
        "run --model m --input_dir i --output_dir o --list l --random_input --batch_size 2"
        " --seed 3 --config c.json"
        " --enable_perlayer_output true --mode NPUBackend --group_index 1 --target_hardware m57"
    )
    assert main(flags.split()) == 0
    assert got.pop("config").seed == 9
    assert got.pop("compile_qdq") is compile_qdq
    assert got == {
        "model": Path("m"),
        "input_dir": Path("i"),
        "output_dir": Path("o"),
        "list_file": Path("l"),
        "random_input": True,
        "batch_size": 2,
        "per_layer": True,
        "mode": "NPUBackend",
        "group_index": 1,
        "target_hardware": "M57",
        "seed": 3,
    }


def test_the_demo_is_never_copied_over_a_folder(pipeline, capsys):
    assert main(["copy-demo", "digits"]) == 0
    Path("digits/model.onnx").write_text("edited")
    assert main(["copy-demo", "digits"]) == 2
    assert "digits: File exists" in capsys.readouterr().err
    assert Path("digits/model.onnx").read_text() == "edited"


def test_init_describes_the_models_inputs(pipeline, capsys):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 3, 16, 16] rgb, float[1, 16, 16, 1] grey, int64[1, T] ids, float[1] w) => (float[1] y)
        <float[1] w = {1}> { y = Identity(w) }"""
    )
    model.graph.input[2].name = odd_name = 'ids"{0}/:0'
    onnx.save(model, "模型.onnx")
    assert main(["init", "模型.onnx"]) == 0
    assert "Correct input_shapes" in capsys.readouterr().err
    config = load_with_flags("模型.json", {})
    assert config.input_shapes == f"rgb:1x3x16x16;{odd_name}:1x1"
    entries = [
        (e.tensor_name, e.calibration_format, len(e.calibration_std)) for e in config.quant.input_configs
    ]
    assert entries == [("rgb", "Image", 3), ("grey", "Image", 1), (odd_name, "Numpy", 0)]
    assert [(p.tensor_format, p.tensor_layout) for p in config.input_processors] == [
        ("RGB", "NCHW"),
        ("GRAY", "NHWC"),
    ]

    Path("模型.json").write_text("edited")
    assert main(["init", "模型.onnx"]) == 2
    assert Path("模型.json").read_text() == "edited"
    assert main(["init", "模型.json", "-o", "other.json"]) == 2
