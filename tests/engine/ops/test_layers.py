import numpy as np
import pytest
import torch

from qforge.engine.ops import kernel_for
from tests.engine.ops.kernel_rules import check_rules
from tests.engine.ops.running import calls_of, check_node, normal, one_node, parse, run_in_onnx_runtime


def random_convolution(op_type, seed):
    rng = np.random.default_rng(seed)
    rank, group = 1 + seed % 3, int(rng.integers(1, 3))
    attributes = {
        "group": group,
        "strides": rng.integers(1, 4, rank).tolist(),
        "dilations": rng.integers(1, 3, rank).tolist(),
        "pads": rng.integers(0, 3, rank).tolist() * 2 if seed % 2 else rng.integers(0, 3, 2 * rank).tolist(),
    }
    channels = (6, 4 // group)
    if op_type == "ConvTranspose":
        channels = (4, 6 // group)
        attributes["output_padding"] = rng.integers(0, attributes["strides"]).tolist()
    weight = normal(*channels, *rng.integers(1, 4, rank), seed=1)
    return normal(1, 4, *rng.integers(5, 7, rank)), weight, normal(6, seed=2), attributes


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("seed", range(18))
def test_convolution_matches_onnx_runtime(op_type, seed):
    x, weight, bias, attributes = random_convolution(op_type, seed)
    check_node(op_type, x, weight, bias, **attributes)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("seed", range(6))
def test_convolution_takes_any_batch_and_other_weights(op_type, seed):
    x, weight, bias, attributes = random_convolution(op_type, seed)
    kernel = kernel_for(one_node(op_type, x, weight, bias, **attributes).graph[0])

    batch, other = normal(5, *x.shape[1:]), normal(*weight.shape, seed=3)
    (expected,) = run_in_onnx_runtime(one_node(op_type, batch, other, **attributes), {"x": batch})
    learned = torch.tensor(other, requires_grad=True)
    y = kernel(torch.tensor(batch), learned, None)
    np.testing.assert_allclose(y.detach(), expected, atol=1e-4)
    # y is linear in the weight, so its gradient must give y back.
    (gradient,) = torch.autograd.grad(y.sum(), learned)
    assert (gradient.numpy() * other).sum() == pytest.approx(expected.sum(), abs=1e-2)


@pytest.mark.parametrize("output_shape", [[7, 7], [8, 6], [9, 8], [10, 10]])
def test_conv_transpose_with_an_output_shape(output_shape):
    x, weight = normal(1, 2, 4, 4), normal(2, 3, 3, 3)
    check_node("ConvTranspose", x, weight, normal(3), strides=[2, 2], output_shape=output_shape)


def test_fused_ops_match_their_definitions():
    model = parse("""
        fused (float[2,3,4] x, float[5,4] w, float[5] b, float[5] gain)
            => (float[2,3,5] linear, float[2,3,5] silu, float[2,3,5] normed) {
            linear = qforge.FullyConnected(x, w, b)
            silu = qforge.Silu(linear)
            normed = qforge.RMSNormalization<epsilon = 0.25>(silu, gain)
        }""")
    x, w, b, gain = normal(2, 3, 4), normal(5, 4, seed=1), normal(5, seed=2), normal(5, seed=3)
    outputs, calls = calls_of(model, {"x": x, "w": w, "b": b, "gain": gain})

    linear = x @ w.T + b
    silu = linear / (1 + np.exp(-linear))
    normed = silu / np.sqrt((silu**2).mean(-1, keepdims=True) + 0.25) * gain
    np.testing.assert_allclose(outputs, [linear, silu, normed], atol=1e-5)
    for call in calls:
        check_rules(*call)


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes"),
    [
        ("Conv", [normal(4, 4, 3, 3), normal(4)], {"pads": [1, 1, 1, 1]}),
        ("Conv", [normal(4, 1, 3, 3)], {"pads": [0, 0, 1, 1], "group": 4}),
        ("ConvTranspose", [normal(4, 4, 3, 3), normal(4)], {"pads": [0, 0, 1, 1]}),
        ("Clip", [np.float32(0), np.float32(6)], {}),
        ("HardSigmoid", [], {}),
        ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [0, 0, 1, 1]}),
        ("AveragePool", [], {"kernel_shape": [2, 2]}),
        ("Pad", [[0, 0, 1, 1, 0, 0, 1, 1]], {}),
        ("Resize", [None, np.float32([1, 1, 2, 2])], {"mode": "nearest"}),
        ("Resize", [None, np.float32([1, 1, 2, 2])], {"mode": "linear"}),
    ],
)
def test_a_channels_last_batch_stays_so(op_type, constants, attributes):
    x = normal(1, 4, 6, 6)
    _, [(_, kernel, (_, *rest))] = calls_of(one_node(op_type, x, *constants, **attributes), {"x": x})
    batch = torch.tensor(normal(3, 4, 6, 6)).contiguous(memory_format=torch.channels_last)
    y = torch.vmap(lambda sample: kernel(sample, *rest))(batch[:, None])
    assert y[:, 0].is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(y[:, 0], kernel(batch.contiguous(), *rest))


def test_joined_channels_last_batches_stay_so():
    model = parse("join (float[1,2,3,3] a, float[1,2,3,3] b) => (y) { y = Concat<axis = 1>(a, b) }")
    a = torch.tensor(normal(3, 2, 3, 3)).contiguous(memory_format=torch.channels_last)
    y = torch.vmap(kernel_for(model.graph[0]))(a[:, None], -a[:, None])[:, 0]
    assert y.is_contiguous(memory_format=torch.channels_last) and y.equal(torch.cat([a, -a], 1))
