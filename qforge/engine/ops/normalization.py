"""Softmax and the normalizations whose statistics come from the sample itself."""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import FUSED_DOMAIN, attribute, input_at
from qforge.engine.ops.registry import Kernel, register_op
from qforge.engine.ops.static import choice, static_shape


@register_op("Softmax")
@register_op("LogSoftmax")
def softmax(node: ir.Node) -> Kernel:
    function = torch.softmax if node.op_type == "Softmax" else torch.log_softmax
    axis = attribute(node, "axis", -1)
    return lambda x: function(x, axis)


@register_op("LayerNormalization")
def layer_norm(node: ir.Node) -> Kernel:
    epsilon = attribute(node, "epsilon", 1e-5)
    normalized = static_shape(node.inputs[0])[attribute(node, "axis", -1) :]
    parameters = [value for index in (1, 2) if (value := input_at(node, index)) is not None]
    outputs = len(node.outputs)
    if outputs == 1 and all(static_shape(value) == normalized for value in parameters):
        return lambda x, scale, bias=None: F.layer_norm(x, normalized, scale, bias, epsilon)

    axes = tuple(range(-len(normalized), 0))

    def spelled_out(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor | tuple[Tensor, ...]:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        inverse_deviation = (variance + epsilon).rsqrt()
        y = (x - mean) * inverse_deviation * scale
        if bias is not None:
            y = y + bias
        return y if outputs == 1 else (y, mean, inverse_deviation)[:outputs]

    return spelled_out


@register_op("RMSNormalization", FUSED_DOMAIN)
def rms_norm(node: ir.Node) -> Kernel:
    epsilon = attribute(node, "epsilon", 1e-5)
    return lambda x, scale: x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * scale


@register_op("GroupNormalization")
@register_op("InstanceNormalization")
def group_norm(node: ir.Node) -> Kernel:
    """Through layer_norm, because torch's group_norm asks for a memory format, which vmap forbids."""
    shape, epsilon = static_shape(node.inputs[0]), attribute(node, "epsilon", 1e-5)
    groups = attribute(node, "num_groups", shape[1])
    per_channel = (-1, *[1] * (len(shape) - 2))

    def normalize(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        grouped = x.reshape(shape[0], groups, -1)
        y = F.layer_norm(grouped, grouped.shape[-1:], eps=epsilon).reshape(shape)
        return y * scale.reshape(per_channel) + bias.reshape(per_channel)

    return normalize


@register_op("MeanVarianceNormalization")
def mean_variance_norm(node: ir.Node) -> Kernel:
    axes = tuple(attribute(node, "axes", (0, 2, 3)))

    def normalize(x: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(x, axes, correction=0, keepdim=True)
        return (x - mean) / (deviation + 1e-9)

    return normalize


@register_op("LpNormalization")
def lp_norm(node: ir.Node) -> Kernel:
    p, axis = choice(node, "p", 2, (1, 2)), attribute(node, "axis", -1)

    def normalize(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
        return x / norm.masked_fill(norm == 0, 1)

    return normalize
