"""What needs no toolkit. ONNX Runtime judges the rewrites and the files."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import qforge
from qforge.config.schema import DataFormat, InputProcessor, OutputProcessor
from qforge.core.graph import TensorSpec, npu_outputs
from qforge.export.qdq import to_qdq
from qforge.frontend.reference import ReferenceSession
from qforge.pipeline import stages
from qforge.targets import select_target
from qforge.targets.rockchip import toolkit
from qforge.targets.rockchip.inputs import BoardInput
from qforge.targets.target import CompiledLayer
from tests.analysis.builds import small_cnn
from tests.graphs import parse, random_samples, run_onnx_runtime
from tests.targets.rockchip.models import branches, config_for, detector, encoder, every_form, planned


def assert_same_answers(model, other):
    samples = random_samples(model, 2)
    found = run_onnx_runtime(other, samples)
    for name, expected in run_onnx_runtime(model, samples).items():
        np.testing.assert_allclose(found[name], expected, atol=2e-5, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("make", [every_form, encoder, detector])
def test_the_rewrites_change_no_answer(make):
    assert_same_answers(make(), planned(make())[1].float_model)


@pytest.mark.parametrize("seed", range(12))
def test_pools_of_any_size_are_split_exactly(seed):
    random = np.random.default_rng(seed)
    sides, kernel = random.integers(1, 40, 2).tolist(), random.integers(2, 16, 2)
    before = random.integers(0, kernel)
    pads = [*before.tolist(), *(kernel - 1 - before).tolist()]
    bodies = {
        "y": f"$ = MaxPool <kernel_shape = {kernel.tolist()}, pads = {pads}> (a)",
        "z": "$ = GlobalAveragePool(a)",
    }
    adapted = select_target(config_for()).adapt(model := branches(bodies, (1, 8, *sides)))
    assert_same_answers(model, adapted)
    for node in adapted.graph:
        if node.op_type.endswith("Pool"):
            window = node.attributes.get_ints("kernel_shape")
            assert max(window) <= 7 if window else max(node.inputs[0].shape[2:]) <= 16


def test_a_fused_result_is_not_rounded_in_the_plan_and_has_its_range_in_the_file(tmp_path):
    target, build = planned(every_form())
    target.write_handoff(build, tmp_path)
    written = onnx.load(tmp_path / "rockchip/model.onnx")
    rounded = {node.input[0] for node in written.graph.node if node.op_type == "QuantizeLinear"}
    for name in ("silu_a", "tanh_a", "skip_a", "two_a"):
        assert build.plan.tensor_grid(name) is None and f"{name}_float" in rounded
    assert all(build.plan.tensor_grid(name) for name in ("two_c", "product_a", "pool_a"))


def test_the_toolkits_model_has_the_plans_values_and_no_zero_point_that_it_would_rescale(tmp_path):
    pools = {"y": "$ = GlobalAveragePool(a)", "z": "$ = AveragePool <kernel_shape = [3, 3]> (a)"}
    target, build = planned(branches(pools))
    build.plan.groups["x"] = replace(build.plan.groups["x"], zero_point=128, scale=0.05)
    target.write_handoff(build, tmp_path)
    onnx.checker.check_model(written := onnx.load(path := tmp_path / "rockchip/model.onnx"), full_check=True)
    assert written.opset_import[0].version <= 19 and not any("Pool" in n.op_type for n in written.graph.node)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in written.graph.initializer}
    for node in written.graph.node:
        if node.op_type == "DequantizeLinear" and (zero_point := constants[node.input[2]]).itemsize == 1:
            assert (zero_point != (128 if zero_point.dtype == np.uint8 else 0)).any()
    expected = ReferenceSession(to_qdq(build.float_model, build.plan)).run(build.samples[0])
    for name, found in ReferenceSession(path).run(build.samples[0]).items():
        assert np.isclose(found, expected[name], atol=1e-6).mean() > 0.99


def test_a_detector_ends_in_probabilities_and_its_decoding_is_handed_to_the_cpu(tmp_path):
    target, build = planned(detector())
    [end] = npu_outputs(build.float_model.graph)
    assert end.producer().op_type == "Sigmoid" and list(end.shape) == [1, 7, 4, 4]
    finish, on_cpu = target.write_handoff(build, tmp_path)
    assert "qforge install-rknn" in finish.text and "rockchip/cpu_part.onnx" in on_cpu.text
    on_chip = ReferenceSession(tmp_path / "rockchip/model.onnx").run(sample := build.samples[0])
    found = ReferenceSession(tmp_path / "rockchip/cpu_part.onnx").run(on_chip)["y"]
    np.testing.assert_allclose(found, ReferenceSession(detector()).run(sample)["y"], rtol=0.15, atol=0.02)


def test_coordinates_go_to_the_cpu_where_there_are_no_16_bits_for_them():
    model = branches({"y": "$_e = Exp(a) $ = Mul($_e, anchors)"}, anchors=(1, 8, 12, 12))
    assert [value.name for value in npu_outputs(planned(model)[1].float_model.graph)] == ["y_a"]


@pytest.mark.parametrize(
    ("shape", "to_model"),
    [((1, 3, 6, 5), (0, 3, 1, 2)), ((1, 6, 5, 3), (0, 1, 2, 3)), ((3, 6, 5), (0, 3, 1, 2))],
)
def test_a_board_is_fed_nhwc_pixels_whatever_the_models_layout(shape, to_model):
    config, mean, std = config_for(), [120.0, 110.0, 100.0], [50.0, 60.0, 70.0]
    config.calibration = replace(
        config.calibration, dataset="photos", format=DataFormat.Image, mean=mean, std=std
    )
    fed = BoardInput.of(config, TensorSpec("x", shape, np.dtype("float32")))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 6, 5, 3), np.uint8)
    found = fed.as_fed(((pixels - mean) / std).transpose(to_model).reshape(shape).astype(np.float32))
    assert found.dtype == np.uint8 and np.array_equal(found, pixels) and fed.shape == (1, 3, 6, 5)
    assert str(fed) == "'x' as uint8 RGB pixels of shape [1, 6, 5, 3] (NHWC)"


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"input_processors": [InputProcessor(padding=[0, 1])]}, r"input_processors\[0\].padding"),
        ({"input_processors": [InputProcessor(src_layout="NCHW")]}, "src_layout"),
        ({"output_processors": [OutputProcessor()]}, "output_processors"),
    ],
)
def test_processing_that_the_board_would_not_do_is_refused(settings, key):
    with pytest.raises(qforge.UserError, match=key):
        select_target(config_for(**settings))


def test_settings_of_our_own_program_are_said_to_have_no_effect(tmp_path, heard):
    stages.check(small_cnn(tmp_path).config(target_hardware="RK3588", compiler__check=2))
    assert "compiler.check (this target has no .qfx program)" in heard.warnings[0]


def test_an_op_that_rockchip_lacks_is_refused_by_name_between_layers():
    model = parse(
        "g (float[1,8,4,4] x) => (float[] y) { a = Conv(x, w) [odd] b = Atan(a) y = Conv(b, w) }",
        w=(8, 8, 1, 1),
    )
    target = select_target(config_for("RV1106"))
    assert target.unsupported(target.adapt(model)) == {
        "odd": "on RV1106, the op must be on Rockchip's list [listed-op]"
    }


@pytest.mark.parametrize(
    ("commands", "time_limit", "message"),
    [
        ("touch model.rknn; kill -ILL $$", 60, r"rknn-toolkit2 crashed \(Illegal instruction\)"),
        ("exec sleep 60", 0.05, "Raise rockchip.time_limit"),
    ],
)
def test_a_crash_leaves_the_hand_off_and_no_board_file(tmp_path, commands, time_limit, message):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{commands}\n")
    python.chmod(0o755)
    with pytest.raises(qforge.UserError, match=message):
        small_cnn(tmp_path).build(
            target_hardware="RK3576", rockchip__python=python, rockchip__time_limit=time_limit
        )
    folder = tmp_path / "out/rockchip"
    assert {path.name for path in folder.iterdir()} == {
        "convert.py",
        "model.onnx",
        "rknn.json",
        "toolkit.log",
    }
    assert json.loads((folder / "rknn.json").read_text())["config"]["target_platform"] == "rk3576"


def test_the_compilers_table_is_read_from_its_log():
    lines = [
        "   Network Layer Information Table   ",
        "ID OpType DataType Target InputShape OutputShape Cycles(DDR/NPU/Total) RW(KB) FullName",
        r"0  InputOperator INT8 NPU \  (1,1,28,28) 0/0/0 0 InputOperator:x",
        "1  ConvRelu  INT8 NPU (1,1,28,28),(16,1,5,5) (1,16,14,14) 448/5200/5200 7 Conv:a b:0   ",
        "2  Exp  FLOAT16 CPU (1,10) (1,10) 0/0/0 0 Exp:/e",
        "<<<<<<<< end",
    ]
    table = toolkit.layer_table("".join(f"D RKNN: [00:27:10.330] {line}\n" for line in lines))
    assert toolkit.layers_in(table) == [
        CompiledLayer("a b:0", "ConvRelu", "NPU", "INT8"),
        CompiledLayer("/e", "Exp", "CPU", "FLOAT16"),
    ]


def test_an_installation_that_fails_says_what_it_needs(tmp_path):
    with pytest.raises(qforge.UserError, match=r"Python 3\.12 or older"):
        toolkit.install(str(tmp_path / "python"))
    assert toolkit.find_toolkit(qforge.load_config().rockchip) is None
