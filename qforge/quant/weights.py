"""Rounding weights to nearest, and making any layer's bias fit its accumulator."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qforge import events
from qforge.config.schema import DataType, QuantConfig
from qforge.graph import channel_axis, constant_of, input_at, name_of, shape_of
from qforge.quant.plan import Edge, IntType, LayerWeights, QuantPlan

_LARGEST_BIAS = 2**30  # half of int32: the other half is for the products
_SMALLEST_RANGE = 1e-15
_NEGLIGIBLE = 1e-3  # of a layer's largest weight: channels that training has all but switched off


def round_to_nearest(node: ir.Node, dtype: IntType, plan: QuantPlan, settings: QuantConfig) -> LayerWeights:
    weight, bias = constant_of(node.inputs[1]), constant_of(input_at(node, 2))
    assert weight is not None
    if bias is None:
        bias = np.zeros(shape_of(node.outputs[0])[channel_axis(node)], np.float32)
    axis = 1 if node.op_type == "ConvTranspose" else 0
    others = tuple(n for n in range(weight.ndim) if n != axis or not settings.per_channel)
    low, high = (extreme(weight, others, initial=0).reshape(-1) for extreme in (np.min, np.max))
    least_range = max(settings.refine_weight_threshold, _SMALLEST_RANGE)
    extent = np.maximum(high, -low) if dtype.signed else high - low
    scale = (np.maximum(extent, least_range) / dtype.qmax).astype(np.float32)
    zero_point = np.zeros_like(scale) if dtype.signed else np.rint(-low / scale)
    layer = LayerWeights(
        dtype, weight, scale, zero_point.astype(dtype.storage), axis, bias, integer_bias=False
    )
    layer = replace(layer, scale=np.maximum(scale, least_scale(node, layer, plan, settings)))
    if raised := np.count_nonzero((layer.scale > scale) & (extent > _NEGLIGIBLE * extent.max())):
        events.note(f"{node.name}: raised {raised} weight scales so that the bias fits in 32 bits.")
    return settle_bias(node, replace(layer, codes=_nearest_codes(weight, layer)), plan, settings)


def least_scale(node: ir.Node, layer: LayerWeights, plan: QuantPlan, settings: QuantConfig) -> np.ndarray:
    """For each of the layer's scales, the smallest at which the bias still fits."""
    grid = plan.edge_grid(Edge(name_of(node), 0))
    if grid is None or settings.disable_auto_refine_scale or not _wants_integer_bias(node, settings):
        return np.zeros_like(layer.scale)
    needed = np.abs(layer.bias) / (grid.scale * _LARGEST_BIAS)
    return needed.reshape(-1, len(layer.scale)).max(0).astype(np.float32)


def settle_bias(node: ir.Node, layer: LayerWeights, plan: QuantPlan, settings: QuantConfig) -> LayerWeights:
    """Puts the bias on the accumulator's grid. Due after any change to it or to either scale."""
    grid = plan.edge_grid(Edge(name_of(node), 0))
    if grid is None or not _wants_integer_bias(node, settings):
        return replace(layer, integer_bias=False)
    least = least_scale(node, layer, plan, settings)
    if (too_fine := layer.scale < least / 1.5).any():  # a bias that grew a little may use the spare half
        weight = layer.dequantize()
        layer = replace(layer, scale=np.where(too_fine, least, layer.scale))
        layer = replace(layer, codes=_nearest_codes(weight, layer))
    codes = layer.bias_codes(grid.scale)
    if np.abs(codes).max() >= 2**31:
        events.warn(
            f"{node.name}: the bias overflows 32 bits and stays FP32 (quant.disable_auto_refine_scale)."
        )
        return replace(layer, integer_bias=False)
    return replace(layer, bias=(codes * layer.bias_scale(grid.scale)).astype(np.float32), integer_bias=True)


def _wants_integer_bias(node: ir.Node, settings: QuantConfig) -> bool:
    return node.op_type == "FullyConnected" or settings.conv_bias_data_type != DataType.FP32


def _nearest_codes(weight: np.ndarray, layer: LayerWeights) -> np.ndarray:
    along_axis = [-1 if axis == layer.axis else 1 for axis in range(weight.ndim)]
    codes = np.rint(weight / layer.scale.reshape(along_axis)) + layer.zero_point.reshape(along_axis)
    return codes.clip(layer.dtype.qmin, layer.dtype.qmax).astype(layer.dtype.storage)
