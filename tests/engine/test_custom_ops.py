"""A model with ops of its own, each with a torch function."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from qforge.core.errors import UserError
from qforge.engine.ops import register_op, registry
from qforge.pipeline import stages
from qforge.runtime.session import InferenceSession
from qforge.targets.ascend.operators import load_definitions
from tests.analysis.builds import normal, project, sqnr, weights
from tests.targets.ascend.chip import attributes, run_deploy

MODEL = """<ir_version: 10, opset_import: ["" : 17, "my" : 1]>
g (float[1,3] x) => (float[1,2] y) {
    [first] a = MatMul(x, w1)
    [gate] g, unread = my.GateCustom <gain = 1.5> (a, shift)
    r = Relu(g)
    [mix] m = my.Mix(r)
    [last] y = MatMul(m, w2)
}"""
CONSTANTS = {"w1": weights(3, 8) * [9, *[1] * 7], "shift": weights(4), "w2": weights(4, 2)}
MIXING = np.float32(weights(4, 4, seed=3))
GATE = {
    "op": "GateCustom",
    "input_desc": [{"name": name, "type": ["fp16"]} for name in ("x", "shift")],
    "output_desc": [{"name": name, "type": ["fp16"]} for name in ("y", "z")],
    "attr": [{"name": "gain", "param_type": "required", "type": "float"}],
}
IN_NUMPY = {
    "GateCustom": lambda x, shift, gain: [gain * x[:, :4] * np.tanh(x[:, 4:] + shift), -x],
    "Mix": lambda x: [x @ MIXING],
}


@pytest.fixture
def custom(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_builders", dict(registry._builders))

    @register_op("GateCustom", domain="my")
    def gate(node):
        gain = node.attributes.get_float("gain")
        return lambda x, shift: (gain * x[:, :4] * torch.tanh(x[:, 4:] + shift), -x)

    mixing = torch.tensor(MIXING)
    register_op("Mix", domain="my")(lambda node: lambda x: x @ mixing)
    proto = onnx.parser.parse_model(MODEL)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32(x), n) for n, x in CONSTANTS.items()
    )
    return project(tmp_path, ir.from_proto(proto), normal(32, x=(1, 3)))


def on_every_sample(custom):
    """Uniform types, with ranges that clip none of the samples."""
    np.save(custom.folder / "others.npy", np.float32(np.random.default_rng(2).uniform(-1, 1, (8, 3))))
    return {"quant__protect": False, "eval__dataset": custom.folder / "others.npy"}


def by_hand(samples):
    a = np.concatenate([sample["x"] for sample in samples]) @ CONSTANTS["w1"]
    return np.maximum(IN_NUMPY["GateCustom"](a, CONSTANTS["shift"], 1.5)[0], 0) @ MIXING @ CONSTANTS["w2"]


def test_on_ascend_they_are_calibrated_simulated_and_handed_off_whole(custom):
    definition, out = custom.folder / "gate.json", custom.folder / "out"
    definition.write_text(json.dumps(GATE))
    ascend = {"target_hardware": "ASCEND910B", "ascend__operators": [str(definition)]}
    custom.build(
        **ascend,
        **on_every_sample(custom),
        ascend__layer_cases=True,
        quant__enable_balancing=True,
        quant__enable_equalization=True,
    )
    simulated = custom.run(out / "compiled.qfx")["y"]
    assert sqnr(by_hand(custom.samples), simulated) > 25
    np.testing.assert_allclose(custom.run(out / "quant/model.qdq.onnx")["y"], simulated, atol=0.02)

    deploy = out / "ascend/model.deploy.onnx"
    nodes = {node.name: node for node in onnx.load(deploy).graph.node}
    assert len(nodes) == 9 and (nodes["gate"].domain, attributes(nodes["gate"])) == ("", {"gain": 1.5})
    on_chip = [run_deploy(deploy, sample, IN_NUMPY)["y"] for sample in custom.samples[:8]]
    assert sqnr(simulated[:8], np.concatenate(on_chip)) > 35
    assert load_definitions(out / "ascend/operators/GateCustom.json") == load_definitions(definition)
    assert load_definitions(out / "ascend/operators/Mix.json")[0].op_type == nodes["mix"].op_type
    assert (out / "ascend/cases/1_gate/golden_y1.bin").stat().st_size == 8

    definition.write_text(json.dumps(GATE | {"input_desc": GATE["input_desc"][:1], "attr": []}))
    with pytest.raises(UserError, match=r"'gate'.* has 2 inputs.*; it has the attribute 'gain'"):
        stages.check(custom.config(**ascend, input=out, model_type="QuantAxModel"))


def test_elsewhere_they_become_standard_ops(custom):
    custom.build(**on_every_sample(custom), quant__activation_bits=16)
    assert sqnr(by_hand(custom.samples), custom.run(custom.folder / "out/axera/model.qdq.onnx")["y"]) > 25


def test_a_function_that_cannot_be_traced_is_named(custom):
    register_op("GateCustom", domain="my")(lambda node: lambda x, shift: x.no_such_method())
    with pytest.raises(UserError, match=r"'gate' \(my::GateCustom\) cannot be traced.*no_such_method"):
        stages.check(custom.config())


@pytest.mark.parametrize("target", ["generic", "ASCEND910B"])
def test_they_take_extra_shapes(custom, target):
    processors = [{"tensor_name": "x", "src_extra_shapes": [{"shape": [3, 3]}]}]
    out = custom.build(target_hardware=target, input_processors=processors).output_dir
    rows = np.concatenate([sample["x"] for sample in custom.samples[:3]])
    (found,) = InferenceSession(str(out / "compiled.qfx")).run(None, {"x": rows}, shape_group=1)
    np.testing.assert_array_equal(found, custom.run(out / "compiled.qfx")["y"][:3])
    assert sqnr(by_hand(custom.samples[:3]), found) > 15
