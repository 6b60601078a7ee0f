import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from qforge.config.schema import BuildConfig
from qforge.config.validation import validate
from qforge.core.errors import UserError
from qforge.pipeline import stages
from qforge.runtime import simulator
from qforge.targets import select_target
from qforge.targets.ascend.operators import debug_case, describe_file, load_definitions
from qforge.targets.ascend.target import LIMITS
from tests.analysis.builds import normal, project, sqnr, weights
from tests.export.models import as_written
from tests.graphs import parse
from tests.programs import load_program
from tests.targets.ascend.chip import attributes, run_deploy

ODD_NAME = 'it\'s "层"'
ASCEND = {"target_hardware": "ASCEND310P"}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = as_written(
        """g (float[1,3,6,6] x) => (float[1,5] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  [relu] r = Relu(c)
            [up] u = ConvTranspose <group = 2, strides = [2, 2]> (r, w2)  [squash] t = Softsign(u)
            [rows] m = MatMul(t, w3)  a = Add(m, b3)  [leak] l = LeakyRelu <alpha = 0.2> (a)
            [kept] k = Conv(l, w4)  [flat] f = Flatten(k)
            [dense] y = Gemm <transB = 1> (f, w5, b5)
        }""",
        w1=weights(4, 3, 3, 3), b1=weights(4), w2=weights(4, 3, 2, 2), w3=weights(12, 7), b3=weights(7),
        w4=weights(2, 6, 1, 1), w5=weights(5, 168), b5=weights(5),
    )  # fmt: skip
    model.graph[0].name = ODD_NAME
    made = project(tmp_path_factory.mktemp("ascend"), model, normal(16, x=(1, 3, 6, 6)))
    made.build(
        **ASCEND, quant__enable_solver=True, ascend__layer_cases=True, ascend__soc_version="Ascend310P1",
        quant__layer_configs=[{"layer_name": "kept", "data_type": "FP32"}], compiler__check=2,
    )  # fmt: skip
    return made


def deploy_nodes(folder):
    return {node.name: node for node in onnx.load(folder / "ascend/model.deploy.onnx").graph.node}


def test_the_deploy_file_computes_what_the_simulator_does(built):
    program, path = (
        load_program(built.folder / "out/compiled.qfx"),
        built.folder / "out/ascend/model.deploy.onnx",
    )
    for sample in built.samples[:3]:
        simulated = simulator.run(program, sample, "crutalkfy")
        alone = run_deploy(path, sample, known=simulated)
        for name, expected in simulated.items():
            np.testing.assert_allclose(alone[name], expected, rtol=2**-10, atol=1e-6)  # one FP16 step
            assert np.mean(alone[name] != expected) < 0.02
        np.testing.assert_allclose(run_deploy(path, sample)["y"], simulated["y"], atol=2e-3)
    assert 25 < sqnr(built.run()["y"], built.run(built.folder / "out/compiled.qfx")["y"]) < 50


def test_the_deploy_file_has_the_form_that_atc_imports(built):
    graph = onnx.load(built.folder / "out/ascend/model.deploy.onnx").graph
    assert [node.op_type for node in graph.node] == [
        *("AscendQuant", "Conv", "AscendDequant", "Relu", "AscendQuant", "ConvTranspose", "AscendDequant"),
        *("Softsign", "AscendQuant", "MatMul", "Add", "AscendDequant", "LeakyRelu", "Conv", "Flatten"),
        *("AscendQuant", "Gemm", "AscendDequant"),
    ]
    nodes = deploy_nodes(built.folder / "out")
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    assert {node.domain for node in graph.node} == {""} and attributes(nodes["dense"])["transB"] == 0
    assert attributes(nodes["up.quant"]) | {"scale": 0} == {"scale": 0, "offset": -128.0, "dst_type": b"INT8"}
    parameters = [constants[f"{name}.dequant.param"] for name in (ODD_NAME, "up", "rows", "dense")]
    assert list(map(len, parameters)) == [4, 6, 1, 1]


def test_the_record_gives_the_same_scales_for_the_float_model(built):
    folder, nodes = built.folder / "out/ascend", deploy_nodes(built.folder / "out")
    stored = {
        x.name: onnx.numpy_helper.to_array(x)
        for x in onnx.load(folder / "model.deploy.onnx").graph.initializer
    }
    keys = []
    for key, body in re.findall(r'key: "(.*)"\n  value \{([^}]*)', (folder / "record.txt").read_text()):
        keys.append(key.encode().decode("unicode_escape").encode("latin-1").decode())
        [step], [offset], scales = (
            np.float32(re.findall(f"{field}: (.*)", body)) for field in ("scale_d", "offset_d", "scale_w")
        )
        quant = attributes(nodes[f"{keys[-1]}.quant"])
        assert (quant["scale"], quant["offset"]) == (pytest.approx(1 / step, rel=2e-7), offset)
        assert np.array_equal(
            (step * scales).view(np.uint32) & 0xFFFFE000, stored[f"{keys[-1]}.dequant.param"]
        )
    assert keys == [ODD_NAME, "up", "rows", "dense"]
    assert set(keys) <= {node.name for node in onnx.load(folder / "model.float.onnx").graph.node}
    np.testing.assert_allclose(built.run(folder / "model.float.onnx")["y"], built.run()["y"], atol=1e-5)


def test_the_script_calls_atc_for_the_configured_chip(built, tmp_path):
    (tmp_path / "atc").write_text('#!/bin/sh\ntest -f model.deploy.onnx && printf "%s\\n" "$@"\n')
    (tmp_path / "atc").chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output([built.folder / "out/ascend/atc.sh", "--log=info"], env=path, text=True)
    assert printed.split() == [
        *("--model=model.deploy.onnx", "--framework=5", "--output=model", "--soc_version=Ascend310P1"),
        *("--input_shape=x:1,3,6,6", "--input_format=NCHW", "--log=info"),
    ]


def test_layer_cases_cover_every_layer(built):
    cases = built.folder / "out/ascend/cases"
    assert [folder.name.partition("_")[2] for folder in sorted(cases.iterdir())][1:] == [
        *("relu", "up", "squash", "rows", "leak", "kept", "flat", "dense")
    ]
    assert all(map(describe_file, cases.rglob("case.json")))
    [conv] = cases.glob("0_*/conv")
    given = json.loads((conv / "attributes.json").read_text())
    x = np.fromfile(conv / "x.NC1HWC0.bin", np.int8).reshape(6, 6, 32).astype(int) - given["offset_x"]
    weight = np.fromfile(conv / "weight.FRACTAL_Z.bin", np.int8).reshape(3, 3, 16, 32)
    centre = np.einsum("hwc,hwoc->o", x[1:4, 2:5], weight)[:4] + np.fromfile(
        conv / "input_bias.bin", np.int32
    )
    assert np.array_equal(centre, np.fromfile(conv / "golden_y.bin", np.int32).reshape(4, 6, 6)[:, 2, 3])


@pytest.mark.parametrize("case", ["0_*/quantize", "2_up/dequantize", "4_rows/matmul", "5_leak"])
def test_the_kernels_of_a_build_pass_op_debug(built, case):
    [path] = (built.folder / "out/ascend/cases").glob(f"{case}/case.json")
    assert [result.mismatches for result in debug_case(path)] == [0]


def test_a_restart_gives_the_same_hand_off_and_only_for_the_same_arithmetic(built, tmp_path):
    restart = {"input": built.folder / "out", "model_type": "QuantAxModel", "calibration__dataset": None}
    built.build(tmp_path, **restart, target_hardware="ASCEND910B")
    assert (
        deploy_nodes(tmp_path) == deploy_nodes(built.folder / "out")
        and not (tmp_path / "ascend/cases").exists()
    )
    with pytest.raises(UserError, match="another arithmetic than that of AX650"):
        built.build(tmp_path, **restart)


def test_an_op_that_atc_lacks_is_handed_off_with_its_definition(built):
    built.build("lacking", **ASCEND, ascend__missing_ops=["LeakyRelu"])
    [definition] = load_definitions(built.folder / "lacking/ascend/operators/LeakyReluCustom.json")
    assert deploy_nodes(built.folder / "lacking")["leak"].op_type == definition.op_type
    assert [(each.name, each.default) for each in definition.attributes] == [("alpha", pytest.approx(0.2))]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant__weight_bits": 4}, "no 4-bit type"),
        ({"quant__symmetric_weights": False}, "no zero point"),
        ({"quant__conv_bias_data_type": "FP32"}, "S32 only"),
        ({"ascend__soc_version": "Ascend910B3"}, "not a chip of ASCEND310P"),
        ({"ascend__missing_ops": ["SoftSign"]}, "Softsign"),
        ({"ascend__operators": ["nowhere.json"]}, "nowhere.json"),
    ],
)
def test_what_the_chip_cannot_do_is_refused_early(built, settings, message):
    with pytest.raises(UserError, match=message):
        stages.check(built.config(**ASCEND, **settings))


@pytest.mark.parametrize(
    ("limit", "most", "conv"),
    [
        ("conv-stride", 63, lambda n: (f"<strides=[{n}]>", (1, 1, 1))),
        ("conv-kernel", 255, lambda n: ("", (1, 1, n))),
        ("conv-dilation", 255, lambda n: (f"<dilations=[{n}]>", (1, 1, 2))),
        ("conv-padding", 255, lambda n: (f"<pads=[0,{n}]>", (1, 1, 2))),
        ("accumulator", 33155, lambda n: ("", (1, n, 1))),
    ],
)
def test_each_limit_warns_by_name_from_one_past_it(limit, most, conv, heard):
    target = select_target(BuildConfig(**ASCEND))
    for size in (most, most + 1):
        given, shape = conv(size)
        target.adapt(parse(f"g (float[1,{shape[1]},260] x) => (y) {{ y = Conv {given} (x, w) }}", w=shape))
        assert [f"[{limit}]" in warning for warning in heard.warnings] == [True] * (size > most)


def test_a_half_model_with_a_mask_and_a_cpu_tail(tmp_path):
    model = as_written(
        """g (float16[1,2,4] x) => (float[1,2,4] y, int64[3,N] z) {
            wide = Cast <to = 1> (x)  [one] a = MatMul(wide, w)  s = Sigmoid(a)  m = Mul(a, s)
            [two] b = MatMul(m, w)  masked = Add(b, mask)  y = Softmax(masked)  z = NonZero(b)
        }""",
        w=weights(4, 4), mask=np.array([0, 0, 0, -1e9]),
    )  # fmt: skip
    made = project(tmp_path, model, [{"x": np.float16(sample["x"])} for sample in normal(x=(1, 2, 4))])
    made.build(**ASCEND, ascend__layer_cases=True)
    found = run_deploy(tmp_path / "out/ascend/model.deploy.onnx", {"x": np.float32(made.samples[0]["x"])})
    simulated = simulator.run(load_program(tmp_path / "out/compiled.qfx"), made.samples[0])
    assert "z" not in found and np.isfinite(found["masked"]).all()
    np.testing.assert_allclose(found["y"], simulated["y"], atol=0.01)
    assert [deploy_nodes(tmp_path / "out")[f"{n}.dequant"].input[1] for n in ("one", "two")] == [
        "one.dequant.param",
        "two.dequant.param",
    ]
    assert all(map(describe_file, (tmp_path / "out/ascend/cases").rglob("case.json")))


def test_the_ascend_keys_warn_on_another_target(built, heard):
    validate(built.config(**ASCEND, ascend__layer_cases=True))
    validate(built.config(ascend__layer_cases=True))
    assert heard.warnings == ["ascend.* has no effect, as the target is AX650."]


def test_the_manual_lists_every_limit():
    page = (Path(__file__).parents[3] / "docs/reference/ascend.md").read_text(encoding="utf-8")
    assert [limit.name for limit in LIMITS if f"| `{limit.name}` | {limit.text} |" not in page] == []
