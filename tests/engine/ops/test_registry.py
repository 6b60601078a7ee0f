import subprocess
import sys

import numpy as np
import pytest
import torch

from qforge.core.errors import UserError
from qforge.core.graph import attribute
from qforge.engine.ops import kernel_for, register_op, registry, supported_ops, why_unsupported
from tests.engine.ops.running import apply, normal, one_node, parse, run


def node_of(text):
    inputs = "float[1,2,4,4] x, int64[8] pads, float[1,4] box, int64[1] image, float[1,2,2,2,2] volume"
    return parse(f"graph ({inputs}, uint64[1] huge) => (y) {{ [culprit] {text} }}").graph[0]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("y = Det(x)", "operator Det"),
        ("y = qforge.Relu(x)", "operator qforge::Relu"),
        ("y = Pad(x, pads)", "`pads`"),
        ("y = Reshape(x, pads)", "shape of 'y'"),
        ("y = Abs(huge)", "UINT64"),
        ("y = LRN<size = 2>(x)", "size=2"),
        ("y = RoiAlign(x, box, image)", "sampling_ratio=0"),
        ('y = Resize<mode = "area">(x, "", "", pads)', "mode=area"),
        ('y = Resize<coordinate_transformation_mode = "new">(x)', "coordinate_transformation_mode=new"),
        ('y = GridSample<mode = "cubic">(volume, volume)', "mode=cubic"),
        ("z, y = MaxPool<kernel_shape = [2, 2]>(x)", "`Indices`"),
    ],
)
def test_a_refusal_names_its_cause(text, named):
    node = node_of(text)
    assert named in why_unsupported(node)
    with pytest.raises(UserError, match=f"culprit.*{named}"):
        kernel_for(node)


def test_users_can_add_and_replace_ops(monkeypatch):
    monkeypatch.setattr(registry, "_builders", dict(registry._builders))
    model = parse("custom (float[2] x) => (float[2] y) { y = qforge.Times<n = 3>(x) }")
    assert why_unsupported(model.graph[0])

    @register_op("Times", domain="qforge")
    @register_op("Relu")
    def times(node):
        factor = attribute(node, "n", 10)
        return lambda x: x * factor

    x = np.float32([-1, 2])
    assert why_unsupported(model.graph[0]) is None and "qforge::Times" in supported_ops()
    assert run(model, {"x": x})[0].tolist() == [-3, 6]
    assert apply("Relu", x).tolist() == [-10, 20]


def test_a_kernel_first_run_in_inference_mode_can_still_be_trained_through():
    kernel = kernel_for(one_node("Resize", normal(3), None, None, [6], mode="linear").graph[0])
    with torch.inference_mode():
        kernel(torch.ones(3))
    x = torch.ones(3, requires_grad=True)
    kernel(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_onnx2torch_is_imported_only_to_run_one_of_its_ops():
    script = """
import sys, onnx_ir as ir, torch
from qforge.engine.ops import kernel_for, why_unsupported
assert why_unsupported(ir.node("Atan", [ir.Value(name="x")])) is None
kernel_for(ir.node("Relu", [ir.Value(name="x")]))(torch.ones(1))
sys.exit("onnx2torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
