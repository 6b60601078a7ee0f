import numpy as np
import pytest
import torch

from qforge.core.errors import CheckFailed, UserError
from qforge.engine import network as network_module
from qforge.engine.network import Network
from qforge.engine.verify import verify
from qforge.frontend.reference import ReferenceSession
from tests.engine.blocks import residual_unit
from tests.graphs import CPU, parse, random_samples

MIXES_ITS_FIRST_AXIS = """
mixing (float[1, 4, 3] x) => (float[4, 1] y) <int64[2] rows = {4, 3}, int64[1] last = {1}> {
    a = Reshape (x, rows)
    b = Softmax <axis = 0> (a)
    c = Mul (a, b)
    y = ReduceMax (c, last)
}"""


def replace_kernels(monkeypatch, change, *op_types):
    original = network_module.kernel_for

    def kernel_for(node):
        kernel = original(node)
        return (lambda *inputs: change(kernel(*inputs))) if node.op_type in op_types else kernel

    monkeypatch.setattr(network_module, "kernel_for", kernel_for)


def assert_batches_match_onnx_runtime(model):
    network, samples, session = Network(model, CPU), random_samples(model), ReferenceSession(model)
    [batch] = network.batches(samples)
    expected = np.stack([session.run(sample)["y"] for sample in samples])
    np.testing.assert_allclose(network.forward(batch)["y"], expected, atol=1e-5)


def test_a_model_with_batch_one_baked_in_runs_in_batches():
    assert_batches_match_onnx_runtime(residual_unit())
    assert_batches_match_onnx_runtime(parse(MIXES_ITS_FIRST_AXIS))


def test_a_kernel_that_cannot_be_mapped_runs_sample_by_sample(monkeypatch):
    replace_kernels(monkeypatch, lambda y: y + 0 * y.sum().item(), "MaxPool")
    assert_batches_match_onnx_runtime(residual_unit())


def test_verify_names_the_first_node_that_differs(monkeypatch):
    model = residual_unit()
    verify(Network(model, CPU), random_samples(model, 2))
    replace_kernels(monkeypatch, lambda y: y * 1.01, "MaxPool", "FullyConnected")
    pool = next(node for node in model.graph if node.op_type == "MaxPool")
    with pytest.raises(CheckFailed, match=rf"'{pool.name}' \(MaxPool\) differs"):
        verify(Network(model, CPU), random_samples(model, 2))


@pytest.mark.parametrize("fault", [lambda y: y * torch.nan, lambda y: y[..., :1]])
def test_verify_sees_nan_and_wrong_shapes(monkeypatch, fault):
    replace_kernels(monkeypatch, fault, "MaxPool")
    model = residual_unit()
    with pytest.raises(CheckFailed, match="MaxPool"):
        verify(Network(model, CPU), random_samples(model, 2))


def test_nan_in_both_runtimes_is_the_models_fault():
    model = parse("root (float[1, 32] x) => (float[1, 32] y) { [root] y = Sqrt (x) }")
    with pytest.raises(UserError, match=r"'root'.*NaN"):
        verify(Network(model, CPU), random_samples(model, 2))


@pytest.mark.parametrize("channels", [3, 4, 7, 8])
def test_a_narrow_strided_pointwise_convolution_can_be_trained(channels):
    """oneDNN corrupts the heap on these, so a fault here is a crash."""
    text = f"""
    shortcut (float[1, {channels}, 16, 15] x) => (float[1, 8, 9, 5] y) {{
        y = Conv <strides = [2, 3], pads = [1, 0, 1, 0]> (x, w)
    }}"""
    model = parse(text, w=(8, channels, 1, 1))
    assert_batches_match_onnx_runtime(model)
    network = Network(model, CPU)
    weight = network.constant(network.nodes[-1].inputs[1]).requires_grad_()
    [batch] = network.batches(random_samples(model))
    network.forward(batch)["y"].sum().backward()
    expected = batch["x"][..., 1::2, ::3].sum((0, 1, 3, 4)).expand(8, -1)
    torch.testing.assert_close(weight.grad[..., 0, 0], expected, rtol=1e-4, atol=1e-3)
