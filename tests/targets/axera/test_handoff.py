import io
import json
import os
import re
import shutil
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
from qforge.core.graph import move_to_cpu, npu_nodes
from qforge.export.qdq import to_qdq
from qforge.frontend import canonicalize, storage
from qforge.targets import select_target
from qforge.targets.axera.chips import FLOAT_OPS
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
    shutil.copytree(moved / "calibration", moved / "data")  # the user's, for the fallback
    heard.warnings.clear()
    config = load_with_flags(moved / name, {})
    assert heard.warnings == []
    for path in (config.input, config.quant.input_configs[0].calibration_dataset):
        assert path.startswith(str(moved)) and os.path.isfile(path)  # noqa: PTH113
    nodes = ir.load(config.input).graph
    named = {name for entry in config.quant.layer_configs for name in entry.layer_names}
    assert named and named <= {node.name for node in nodes}


def test_models_are_the_builds_own_and_the_bytes_repeat(tmp_path):
    build, _ = written(classifier(), tmp_path / "a")
    written(classifier(), tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")

    folder, feed = tmp_path / "a/axera", build.samples[1]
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
    assert heard.warnings == []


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
    for path in tmp_path.glob("axera/model.*.onnx"):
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


def test_what_is_only_unproven_is_said_beside_the_fallback(tmp_path, heard):
    model = as_written("g (float[2,1,4,4] x) => (y) { y = Tanh(x) }")
    build = handoff_for(model, BuildConfig(target_hardware="M57"))
    *_, fallback = select_target(build.config).write_handoff(build, tmp_path)
    assert all(word in fallback.text for word in ("build.float.sh", "M57", "[batch-one]"))
    assert heard.warnings == []


def test_a_form_that_is_known_to_be_miscompiled_warns(tmp_path, heard):
    written(
        as_written("g (float[1,4] x) => (y) { y = Elu(x) }"), tmp_path, quant=QuantConfig(activation_bits=16)
    )
    assert ["[narrow-elu]" in warning for warning in heard.warnings] == [True]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_wide_layers_and_a_cpu_tail_draws_no_warning(tmp_path, heard, seed):
    rng, target = np.random.default_rng(seed), select_target(BuildConfig())
    model = target.adapt(canonicalize((detector if seed % 3 else classifier)()))
    if seed % 2:
        move_to_cpu(model.graph, [node for node in model.graph if node.name in ("n_bins", "n_classes")])
    entries = [
        LayerConfig(layer_name=node.name, data_type=DataType("FP32" if node.op_type in FLOAT_OPS else "U16"))
        for node in npu_nodes(model.graph)
        if rng.random() < 0.3
    ]
    plan = plan_for(model, layer_configs=entries)
    heard.warnings.clear()
    target.write_handoff(Handoff(BuildConfig(), model, plan, to_qdq(model, plan), []), tmp_path)
    assert heard.warnings == []


def test_a_head_with_a_wide_output_is_named_and_reaches_the_cpu_unpermuted(tmp_path, heard):
    text = "g (float[1,2,4] x) => (y) { a = Conv(x, w) b = Relu(a) [head] c = Conv(b, w) y = Log(c) }"
    wide = QuantConfig(layer_configs=[LayerConfig(layer_name="head", output_data_type=DataType.U16)])
    permuted = [OutputProcessor(dst_perm=[0, 2, 1])]
    _, settings = written(as_written(text, w=(2, 2, 1)), tmp_path, quant=wide, output_processors=permuted)
    assert settings["quant"]["layer_configs"] == [{"layer_names": ["head"], "output_data_type": "U16"}]
    assert "output_processors" not in settings and heard.warnings == []


@pytest.mark.parametrize(
    ("kind", "fed"), [("int64", "S32"), ("int32", "S32"), ("uint8", "U8"), ("int16", "S16"), ("bool", "U8")]
)
def test_an_integer_input_is_not_fed_as_fp32(tmp_path, heard, kind, fed):
    written(as_written(f"g ({kind}[1,4] x) => (y) {{ a = Cast <to = 1> (x) y = Tanh(a) }}"), tmp_path)
    for path in tmp_path.glob("axera/*.json"):
        assert json.loads(path.read_text())["input_processors"] == [{"tensor_name": "x", "src_dtype": fed}]
    assert heard.warnings == []


def test_the_bundled_sample_fits_the_input_and_spans_its_grid(tmp_path):
    written(classifier(), tmp_path)
    with tarfile.open(tmp_path / "axera/calibration/x.tar") as archive:
        (sample,) = (np.load(io.BytesIO(archive.extractfile(member).read())) for member in archive)
    assert (sample.dtype, sample.shape) == (np.float32, (1, 3, 6, 6))
    assert -8 <= sample.min() < -7 and 7 < sample.max() <= 8


def test_the_fallback_asks_for_the_users_images_and_normalises_them_as_we_did(tmp_path):
    written(classifier(), tmp_path, **user_settings())
    settings = json.loads((tmp_path / "axera/pulsar2.float.json").read_text())
    assert settings["quant"]["input_configs"] == [
        {
            "tensor_name": "x",
            "calibration_dataset": "data/x.tar",
            "calibration_format": "Image",
            "calibration_size": 32,
            "calibration_mean": [0, 0, 0],
            "calibration_std": [58, 57, 56],
        }
    ]
    (tmp_path / "pulsar2").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "pulsar2").chmod(0o755)

    def fallback():
        path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        return subprocess.run([tmp_path / "axera/build.float.sh"], env=path, text=True, capture_output=True)

    assert (fallback().returncode, fallback().stdout) == (2, "")
    assert "data/x.tar: a tar of JPEG or PNG images" in fallback().stderr
    (tmp_path / "axera/data").mkdir()
    (tmp_path / "axera/data/x.tar").touch()
    assert fallback().stdout == "ran\n"


def test_large_weights_go_beside_the_model_even_at_four_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_SINGLE_FILE", 0)
    source = as_written("g (float[1,2,511] x) => (y) { y = MatMul(x, w) }", w=(511, 301))
    build, _ = written(source, tmp_path, quant=QuantConfig(weight_bits=4))
    folder, feed = tmp_path / "axera", build.samples[0]
    assert (folder / "model.qdq.onnx.data").stat().st_size == (511 * 301 + 1) // 2
    np.testing.assert_array_equal(run(folder / "model.qdq.onnx", feed), run(build.qdq_model, feed))
    np.testing.assert_allclose(run(folder / "model.float.onnx", feed), run(source, feed), atol=1e-3)
