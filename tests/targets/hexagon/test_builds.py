"""Whole builds for Hexagon, and the types that it gives."""

import json
import subprocess
import sys
from dataclasses import replace

import onnxruntime
import pytest

import qforge
from qforge.config.schema import BuildConfig
from qforge.core.plan import Edge
from qforge.quant.annotate import annotate
from qforge.quant.auto.choices import Choices, Widths
from qforge.quant.auto.costs import Accountant
from qforge.targets.hexagon import target as hexagon
from tests.analysis.builds import normal, project, small_cnn, sqnr, weights
from tests.export.models import as_written
from tests.graphs import layer_config, parse, quant_config

SCHEME = hexagon.HexagonTarget(BuildConfig()).scheme
CHAIN = """g (float[1,4,5,5] x) => (float[1,4,5,5] y) {
    [first] a = Conv(x, w)  [second] b = Conv(a, w)  r = Relu(b)  [third] c = Conv(r, w)
    [last] y = Conv(c, w)
}"""


@pytest.fixture
def qnn():
    return pytest.importorskip("onnxruntime_qnn")


def build(made, **settings):
    return made.build(target_hardware="HEXAGON", **settings)


def widths_read(*entries):
    graph = parse(CHAIN, w=(4, 4, 1, 1)).graph
    plan = annotate(graph, quant_config(layer_configs=list(entries)), SCHEME).plan
    read = [plan.edge_grid(Edge(name, 0)).dtype.bits for name in ("first", "second", "third", "last")]
    assert read == [plan.tensor_grid(name).dtype.bits for name in "arcy"], "each writes what it reads"
    return read


def test_a_wide_layer_widens_the_one_before_it_and_no_more():
    assert widths_read(layer_config(layer_name="third", data_type="U16")) == [8, 16, 16, 8]
    assert widths_read(layer_config(layer_name="last", output_data_type="U16")) == [8, 8, 8, 16]
    assert widths_read(layer_config(layer_name="second", weight_data_type="S16")) == [8, 16, 8, 8]


def test_a_type_that_the_user_set_is_not_widened_for_a_reader():
    entries = (
        layer_config(layer_name="third", data_type="U16"),
        layer_config(layer_name="second", data_type="U8"),
    )
    assert widths_read(*entries) == [8, 8, 16, 8]


def test_float_is_given_as_16_bits_with_a_warning(heard):
    assert widths_read(layer_config(layer_name="first", data_type="FP32", weight_data_type="FP32"))[0] == 16
    assert len(heard.warnings) == 2 and all("has no FP32" in warning for warning in heard.warnings)


@pytest.mark.parametrize(("name", "share"), [("first", 0.25), ("third", 0.5)])
def test_the_search_is_charged_for_the_layer_that_widens_along(name, share):
    model = parse(CHAIN, w=(4, 4, 1, 1))
    choices, node = Choices(model.graph, quant_config(), SCHEME), model.graph.node(name)
    accountant, wide = Accountant(model, choices.floor, None, one_type_an_op=True), Widths(16, 8, 0)
    before, after = (accountant.of_option(node, widths) for widths in (Widths(8, 8, 0), wide))
    floor, mixed = map(accountant.of_mix, (choices.floor, choices.annotate(choices.narrowest | {node: wide})))
    assert after["wide_macs"] == mixed["wide_macs"] == share
    assert (
        after["bit_operations"] - before["bit_operations"]
        == mixed["bit_operations"] - floor["bit_operations"]
    )


def test_the_board_file_has_the_models_own_ends_and_its_tail_stays_on_the_cpu(qnn, tmp_path):
    text = """g (float[1,4,6,6] x, float[1,4,6,6] z) => (float[1,4,6,6] y, float[1,4,6,6] side) {
        side = Conv(x, w)  head = Conv(side, w)  [odd] e = Erf(head)  [join] y = Add(e, z)
    }"""
    made = project(tmp_path, as_written(text, w=weights(4, 4, 1, 1)), normal(x=(1, 4, 6, 6), z=(1, 4, 6, 6)))
    result = build(made, hexagon__check_samples=2)
    assert result.metrics["simulator"]["passed"] and result.metrics["simulator"]["samples"] == 2
    layers = result.metrics["compiled_layers"]
    assert [row["name"] for row in layers if row["unit"] == "CPU"] == ["odd", "join"]
    assert sum(row["op"] == "Conv2d" and row["unit"] == "NPU" for row in layers) == 2

    # As the manual loads it.
    if not any(device.ep_name == qnn.EP_NAME for device in onnxruntime.get_ep_devices()):
        onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), "htp_arch": "73"})
    session = onnxruntime.InferenceSession(result.output_dir / "qualcomm/model_ctx.onnx", options)
    on_npu = [part for part in session.get_provider_graph_assignment_info() if part.ep_name == qnn.EP_NAME]
    assert [node.op_type for part in on_npu for node in part.get_nodes()] == ["EPContext"]
    assert [output.name for output in session.get_outputs()] == ["y", "side"]
    for found, exact in zip(session.run(None, made.samples[0]), made.run().values(), strict=True):
        assert sqnr(exact[:1], found) > 30


def test_without_the_package_the_hand_off_finishes_later(qnn, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hexagon, "PACKAGE", "absent-package")
    result = build(small_cnn(tmp_path), hexagon__arch=68, hexagon__soc_model=35)
    board = result.output_dir / "qualcomm/model_ctx.onnx"
    assert not board.exists() and "simulator" not in result.metrics
    assert "pip install absent-package && python" in " ".join(capsys.readouterr().out.split())
    subprocess.run([sys.executable, "-I", board.with_name("compile.py")], check=True, capture_output=True)
    assert b":68:35:" in board.read_bytes()  # the compiler's own record of what it built for


def test_an_fp16_model_is_compiled_and_can_be_restarted_for_another_architecture(qnn, tmp_path):
    text = """g (float16[1,3,6,6] x) => (float16[1,4,6,6] y) {
        wide = Cast <to = 1> (x)  a = Conv(wide, w)  y = Cast <to = 10> (a)
    }"""
    samples = [{"x": each["x"].astype("float16")} for each in normal(x=(1, 3, 6, 6))]
    made = project(tmp_path, as_written(text, w=weights(4, 3, 1, 1)), samples)
    first = build(made, calibration__mean=[1, 2, 3], calibration__std=[2, 2, 2])
    again = build(made, out="again", input=first.output_dir, model_type="QuantAxModel", hexagon__arch=79)
    assert first.metrics["simulator"]["passed"] and again.metrics["simulator"]["passed"]
    assert b":79:0:" in (again.output_dir / "qualcomm/model_ctx.onnx").read_bytes()


def test_compiling_can_be_left_out(tmp_path):
    folder = build(small_cnn(tmp_path), hexagon__compile=False).output_dir / "qualcomm"
    assert sorted(path.name for path in folder.iterdir()) == sorted(hexagon.HexagonTarget.handoff_files)


def test_a_board_file_that_strays_fails_the_build(qnn, tmp_path, monkeypatch):
    def spoilt(model, plan, **options):
        negated = {name: replace(layer, codes=-layer.codes) for name, layer in plan.weights.items()}
        return form_of(model, replace(plan, weights=negated), **options)

    form_of = hexagon.qnn_form
    monkeypatch.setattr(hexagon, "qnn_form", spoilt)
    with pytest.raises(qforge.CheckFailed, match="strays from our plan"):
        build(small_cnn(tmp_path))
    assert json.loads((tmp_path / "out/metrics.json").read_text())["simulator"]["gap"] > 10


def test_the_time_limit_costs_only_the_board_file(qnn, tmp_path):
    with pytest.raises(qforge.UserError, match=r"Raise hexagon\.time_limit"):
        build(small_cnn(tmp_path), hexagon__time_limit=0.01)
    assert (tmp_path / "out/qualcomm/model.qdq.onnx").is_file()
    assert not (tmp_path / "out/qualcomm/model_ctx.onnx").exists()


def test_a_node_that_the_compiler_refuses_is_named_and_never_falls_back(qnn, tmp_path, monkeypatch):
    monkeypatch.setattr(hexagon, "LIMITS", ())
    text = "g (float[1,4,6,6] x) => (float[1,4,6,6] y) { a = Conv(x, w)  [odd] c = Cosh(a)  y = Conv(c, w) }"
    made = project(tmp_path, as_written(text, w=weights(4, 4, 1, 1)), normal(x=(1, 4, 6, 6)))
    with pytest.raises(qforge.UserError, match=r"The NPU cannot run 'odd' \(Cosh\)"):
        build(made)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"quant__conv_bias_data_type": "FP32"}, "quant.conv_bias_data_type"),
        ({"compiler__static_batch_sizes": [1, 2]}, "compiler.static_batch_sizes"),
        ({"input_processors": [{"tensor_name": "x", "src_dtype": "U8"}]}, r"input_processors\[0\].src_dtype"),
    ],
)
def test_what_the_board_file_would_lack_is_refused(tmp_path, settings, key):
    with pytest.raises(qforge.UserError, match=f"{key}: .*Hexagon"):
        build(small_cnn(tmp_path), **settings)
