import io
import json
import os
import re
import subprocess
import tarfile
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from qforge.config.loading import load_with_flags
from qforge.config.schema import (
    BuildConfig,
    CalibrationConfig,
    ColorSpace,
    CompilerConfig,
    DataType,
    InputProcessor,
    LayerConfig,
    Layout,
    ModelType,
    NPUMode,
    OutputProcessor,
    QuantConfig,
)
from qforge.core.errors import CheckFailed, UserError
from qforge.export.qdq import to_qdq
from qforge.frontend import canonicalize, storage
from qforge.targets import select_target
from qforge.targets.target import Handoff
from tests.export.models import as_written, classifier, detector, feed_for, op_types, plan_for, run


def handoff_for(source, config):
    target = select_target(config)
    model = target.adapt(canonicalize(source))
    assert target.unsupported(model) == {}
    plan = plan_for(model, target.scheme, **vars(config.quant))
    return Handoff(config, model, plan, to_qdq(model, plan), [feed_for(model, seed) for seed in range(2)])


def written(source, folder, **settings):
    build = handoff_for(source, BuildConfig(**settings))
    select_target(build.config).write_handoff(build, folder)
    return build, json.loads((folder / "axera/pulsar2.json").read_text(encoding="utf-8"))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def user_settings():
    return {
        "output_name": "my model.v2.qfx",
        "npu_mode": NPUMode.NPU3,
        "calibration": CalibrationConfig(dataset="/far/away.tar", std=[58.0, 57.0, 56.0]),
        "quant": QuantConfig(
            enable_adaround=True,
            calibration_method="MSE",
            layer_configs=[LayerConfig(layer_name="n_c3", data_type=DataType.U16)],
        ),
        "input_processors": [
            InputProcessor(src_format=ColorSpace.BGR, src_layout=Layout.NHWC, src_dtype=DataType.U8)
        ],
        "output_processors": [OutputProcessor(dst_perm=[1, 0])],
        "compiler": CompilerConfig(check=1, static_batch_sizes=[1, 4], emit_c=True),
    }


def test_the_config_passes_on_the_users_settings_but_none_that_we_applied(tmp_path):
    _, settings = written(classifier(), tmp_path, **user_settings())
    archive = {
        "calibration_dataset": "calibration/x.tar",
        "calibration_format": "Numpy",
        "calibration_size": -1,
    }
    assert settings == {
        "input": "model.qdq.onnx",
        "output_dir": "build",
        "output_name": "my model.v2.axmodel",
        "model_type": "QuantONNX",
        "target_hardware": "AX650",
        "npu_mode": "NPU3",
        "quant": {
            "input_configs": [{"tensor_name": "x", **archive}],
            "layer_configs": [
                {"op_types": ["ConvTranspose"], "data_type": "U16"},
            ],
            "calibration_method": "MinMax",
            "conv_bias_data_type": "FP32",
        },
        "input_processors": [
            {
                "tensor_name": "x",
                "tensor_format": "BGR",
                "src_format": "BGR",
                "src_layout": "NHWC",
                "src_dtype": "U8",
                "mean": [0, 0, 0],
                "std": [58, 57, 56],
            }
        ],
        "output_processors": [{"tensor_name": "y", "dst_perm": [1, 0]}],
        "compiler": {"check": 1, "static_batch_sizes": [1, 4]},
    }
    fallback = json.loads((tmp_path / "axera/pulsar2.float.json").read_text())
    assert (fallback["model_type"], fallback["quant"]["calibration_method"]) == ("ONNX", "MSE")
    assert fallback["quant"]["layer_configs"] == settings["quant"]["layer_configs"]


def test_every_key_is_in_pulsar2s_own_schema(tmp_path, test_data):
    written(classifier(), tmp_path, **user_settings())
    known = set(re.findall(r"(\w+) = \d+;", (test_data / "spec/pulsar2-build-config.md").read_text()))
    for path in tmp_path.glob("axera/*.json"):
        assert set(re.findall(r'"(\w+)":', path.read_text())) <= known


@pytest.mark.parametrize("name", ["pulsar2.json", "pulsar2.float.json"])
def test_the_folder_can_be_moved_and_our_reader_accepts_its_configs(tmp_path, heard, name):
    written(detector(), tmp_path)
    moved = (tmp_path / "axera").rename(tmp_path / "elsewhere")
    heard.warnings.clear()
    config = load_with_flags(moved / name, {})
    assert heard.warnings == []
    for path in (config.input, config.quant.input_configs[0].calibration_dataset):
        assert path.startswith(str(moved)) and os.path.isfile(path)  # noqa: PTH113
    nodes = ir.load(config.input).graph
    named = {name for entry in config.quant.layer_configs for name in entry.layer_names}
    assert named and named <= {node.name for node in nodes}


def test_models_and_samples_are_the_builds_own_and_the_bytes_repeat(tmp_path):
    build, _ = written(classifier(), tmp_path / "a")
    written(classifier(), tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")

    folder, feed = tmp_path / "a/axera", build.samples[1]
    with tarfile.open(folder / "calibration/x.tar") as archive:
        assert archive.getnames() == ["0000.npy", "0001.npy"]
        np.testing.assert_array_equal(np.load(io.BytesIO(archive.extractfile("0001.npy").read())), feed["x"])
    np.testing.assert_array_equal(run(folder / "model.qdq.onnx", feed), run(build.qdq_model, feed))
    np.testing.assert_allclose(run(folder / "model.float.onnx", feed), run(classifier(), feed), atol=1e-4)


def test_the_script_calls_pulsar2_from_its_own_folder(tmp_path):
    folder = tmp_path / "it's $HOME"
    written(classifier(), folder, target_hardware="ax620e")
    (tmp_path / "pulsar2").write_text('#!/bin/sh\necho "$PWD" "$@"\n')
    (tmp_path / "pulsar2").chmod(0o755)
    path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    assert subprocess.check_output([folder / "axera/build.sh", "--more"], env=path, text=True) == (
        f"{folder}/axera build --config pulsar2.json --input model.qdq.onnx --output_dir build "
        "--target_hardware AX620E --more\n"
    )


@pytest.mark.parametrize("chip", ["AX650", "AX620E"])
@pytest.mark.parametrize(
    "quant",
    [
        QuantConfig(),
        QuantConfig(weight_bits=4, activation_bits=16),
        QuantConfig(layer_configs=[LayerConfig(op_types=["Concat", "Softmax"], data_type=DataType.FP32)]),
    ],
    ids=["default", "W4A16", "islands"],
)
def test_a_detector_keeps_every_rule(tmp_path, heard, chip, quant):
    written(detector(), tmp_path, target_hardware=chip, quant=quant)
    allowed = ("[resize-rounding]", "[signed-attention]") if quant.layer_configs else ("[resize-rounding]",)
    assert [warning for warning in heard.warnings if not any(rule in warning for rule in allowed)] == []


def test_a_broken_hard_rule_stops_the_build_unless_the_model_was_imported(tmp_path, heard):
    build = handoff_for(classifier(), BuildConfig())
    layer = build.plan.weights["n_c1"]
    build.plan.weights["n_c1"] = replace(layer, codes=np.full_like(layer.codes, -128))
    build = replace(build, qdq_model=to_qdq(build.float_model, build.plan))
    with pytest.raises(CheckFailed, match=r"'n_c1'.*\[symmetric-weights\]"):
        select_target(build.config).write_handoff(build, tmp_path)
    assert contents(tmp_path) == {}

    build.config.model_type = ModelType.QuantONNX
    select_target(build.config).write_handoff(build, tmp_path)
    assert any("[symmetric-weights]" in warning for warning in heard.warnings)


def test_only_the_npus_part_is_handed_over(tmp_path):
    text = "g (float[1,2,4] x, float[1,2,4] late) => (y) { a = Conv(x, w) b = Log(a) y = Add(b, late) }"
    _, settings = written(as_written(text, w=(2, 2, 1)), tmp_path)
    assert [entry["tensor_name"] for entry in settings["quant"]["input_configs"]] == ["x"]
    for path in tmp_path.glob("axera/*.onnx"):
        model = ir.load(path)
        assert [value.name for value in (*model.graph.inputs, *model.graph.outputs)] == ["x", "a"]
        assert run(path, feed_for(model))[0].shape == (1, 2, 4)


def test_an_fp16_model_is_handed_over_in_fp32_and_still_fed_fp16(tmp_path, heard):
    model = as_written("g (float16[1,4] x) => (y) { a = Tanh(x) y = Add(a, x) }")
    _, settings = written(model, tmp_path)
    exported = ir.load(tmp_path / "axera/model.qdq.onnx")
    assert "Cast" not in op_types(exported) and heard.warnings == []
    assert run(exported, feed_for(exported))[0].dtype == np.float32 and exported.graph.outputs[0].name == "y"
    assert settings["input_processors"] == [{"tensor_name": "x", "src_dtype": "FP16"}]


def test_an_inferred_layout_is_written_out_and_odd_names_stay_inside(tmp_path):
    model = as_written(
        'g (float[1,8,8,3] "../a:0", float[1,8,8,3] "___a_0") => (y) { y = Add("../a:0", "___a_0") }'
    )
    _, settings = written(model, tmp_path)
    assert settings["input_processors"][0] == {
        "tensor_name": "../a:0",
        "tensor_layout": "NHWC",
        "src_layout": "NHWC",
    }
    assert sorted(path.name for path in tmp_path.glob("axera/calibration/*")) == [
        "___a_0.tar",
        "___a_0_2.tar",
    ]


def test_the_compilers_check_inputs_travel_with_the_folder(tmp_path):
    compiler = CompilerConfig(input_sample_dir=str(tmp_path))
    with pytest.raises(UserError, match=r"compiler.input_sample_dir.*x\.bin"):
        written(classifier(), tmp_path, compiler=compiler)
    (tmp_path / "x.bin").write_bytes(b"data")
    _, settings = written(classifier(), tmp_path, compiler=compiler)
    assert (tmp_path / "axera" / settings["compiler"]["input_sample_dir"] / "x.bin").read_bytes() == b"data"


def test_a_chip_with_no_known_importer_warns(tmp_path, heard):
    written(classifier(), tmp_path, target_hardware="M57")
    assert ["M57" in warning and "build.float.sh" in warning for warning in heard.warnings] == [True]


def test_large_weights_go_beside_the_model_even_at_four_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_SINGLE_FILE", 0)
    source = as_written("g (float[1,2,511] x) => (y) { y = MatMul(x, w) }", w=(511, 301))
    build, _ = written(source, tmp_path, quant=QuantConfig(weight_bits=4))
    folder, feed = tmp_path / "axera", build.samples[0]
    assert (folder / "model.qdq.onnx.data").stat().st_size == (511 * 301 + 1) // 2
    np.testing.assert_array_equal(run(folder / "model.qdq.onnx", feed), run(build.qdq_model, feed))
    np.testing.assert_allclose(run(folder / "model.float.onnx", feed), run(source, feed), atol=1e-3)
