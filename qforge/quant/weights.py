"""Rounds weights to nearest, and makes any layer's scales and bias fit the hardware."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qforge.config.schema import DataType, QuantConfig
from qforge.core import events
from qforge.core.graph import channel_axis, constant_of, input_at, name_of, shape_of
from qforge.core.plan import FP32_MANTISSA, Edge, IntType, LayerWeights, QuantPlan, round_to_half

_LARGEST_BIAS = 2**30  # half of int32: the other half is for the products
_SMALLEST_RANGE = 1e-15
_NEGLIGIBLE = 1e-3  # of a layer's largest weight; channels below it are as good as switched off
_SNAP_SLACK = 1 - 2**-20  # a scale that was snapped already may be a few FP32 ulps too high


def round_to_nearest(node: ir.Node, dtype: IntType, plan: QuantPlan, settings: QuantConfig) -> LayerWeights:
    weight, bias = constant_of(node.inputs[1]), constant_of(input_at(node, 2))
    assert weight is not None
    if bias is None:
        bias = np.zeros(shape_of(node.outputs[0])[channel_axis(node)], np.float32)
    axis = 1 if node.op_type == "ConvTranspose" else 0
    per_channel = settings.per_channel and node.op_type not in plan.datapath.per_tensor_ops
    others = tuple(n for n in range(weight.ndim) if n != axis or not per_channel)
    low, high = (extreme(weight, others, initial=0).reshape(-1) for extreme in (np.min, np.max))
    extent = np.maximum(high, -low) if dtype.signed else high - low
    scale = np.maximum(extent / dtype.qmax, _scale_floor(dtype, settings)).astype(np.float32)
    zero_point = np.zeros_like(scale) if dtype.signed else np.rint(-low / scale)
    layer = LayerWeights(
        dtype, weight, scale, zero_point.astype(dtype.storage), axis, bias, integer_bias=False
    )
    layer = replace(layer, scale=np.maximum(scale, least_scale(node, layer, plan, settings)))
    if raised := np.count_nonzero((layer.scale > scale) & (extent > _NEGLIGIBLE * extent.max())):
        events.detail(f"{node.name}: raised {raised} weight scales so that the bias fits in 32 bits.")
    layer = replace(layer, scale=snap_scale(node, layer.scale, plan))
    return settle_bias(node, replace(layer, codes=_nearest_codes(weight, layer)), plan, settings)


def snap_scale(node: ir.Node, scale: np.ndarray, plan: QuantPlan) -> np.ndarray:
    """The nearest weight scales, at or above these, that the hardware applies without error."""
    bits = plan.datapath.accumulator_mantissa
    if bits == FP32_MANTISSA:
        return scale
    grid = plan.edge_grid(Edge(name_of(node), 0))
    input_scale = grid.scale if grid else 1.0
    product = _up_to_mantissa(scale.astype(np.float64) * input_scale, bits)
    snapped = (product / input_scale).astype(np.float32)
    # The hardware truncates, so a product one FP32 ulp too small would drop to its next lower scale.
    return np.where(
        snapped * np.float32(input_scale) < product, np.nextafter(snapped, np.float32(np.inf)), snapped
    )


def snap_grids(plan: QuantPlan) -> None:
    """Widens each activation's grid to a scale that the hardware has."""
    if (bits := plan.datapath.grid_mantissa) < FP32_MANTISSA:
        for name, grid in plan.groups.items():
            plan.groups[name] = replace(grid, scale=float(_up_to_mantissa(np.array(grid.scale), bits)))


def least_scale(node: ir.Node, layer: LayerWeights, plan: QuantPlan, settings: QuantConfig) -> np.ndarray:
    """For each of the layer's scales, the smallest that is allowed and at which the bias still fits."""
    floor = np.full_like(layer.scale, _scale_floor(layer.dtype, settings))
    grid = plan.edge_grid(Edge(name_of(node), 0))
    if grid is None or settings.disable_auto_refine_scale or not _wants_integer_bias(node, plan, settings):
        return floor
    needed = np.abs(layer.bias) / (grid.scale * _LARGEST_BIAS)
    return np.maximum(needed.reshape(-1, len(layer.scale)).max(0), floor).astype(np.float32)


def settle_bias(node: ir.Node, layer: LayerWeights, plan: QuantPlan, settings: QuantConfig) -> LayerWeights:
    """Rounds the scales and the bias to what the hardware can hold. Call it whenever either changes."""
    grid = plan.edge_grid(Edge(name_of(node), 0))
    if grid is None or not _wants_integer_bias(node, plan, settings):
        layer = _rescaled(layer, snap_scale(node, layer.scale, plan))
        in_half = Edge(name_of(node), 2) in plan.half_edges
        return replace(layer, bias=round_to_half(layer.bias) if in_half else layer.bias, integer_bias=False)
    least = least_scale(node, layer, plan, settings)
    too_fine = layer.scale < least / 1.5  # a bias that grew a little may use int32's spare half
    layer = _rescaled(layer, snap_scale(node, np.where(too_fine, least, layer.scale), plan))
    codes = layer.bias_codes(grid.scale)
    if np.abs(codes).max() >= 2**31:
        events.warn(
            f"{node.name}: the bias overflows 32 bits and stays FP32 (quant.disable_auto_refine_scale)."
        )
        return replace(layer, integer_bias=False)
    return replace(layer, bias=(codes * layer.bias_scale(grid.scale)).astype(np.float32), integer_bias=True)


def _scale_floor(dtype: IntType, settings: QuantConfig) -> float:
    return max(settings.refine_weight_threshold, _SMALLEST_RANGE) / dtype.qmax


def _wants_integer_bias(node: ir.Node, plan: QuantPlan, settings: QuantConfig) -> bool:
    asked = node.op_type == "FullyConnected" or settings.conv_bias_data_type != DataType.FP32
    return asked and plan.datapath.integer_bias


def _up_to_mantissa(scale: np.ndarray, bits: int) -> np.ndarray:
    fraction, exponent = np.frexp(scale * _SNAP_SLACK)
    return np.ldexp(np.ceil(fraction * 2 ** (bits + 1)), exponent - bits - 1)


def _rescaled(layer: LayerWeights, scale: np.ndarray) -> LayerWeights:
    if np.array_equal(scale, layer.scale):
        return layer
    rescaled = replace(layer, scale=scale)
    return replace(rescaled, codes=_nearest_codes(layer.dequantize(), rescaled))


def _nearest_codes(weight: np.ndarray, layer: LayerWeights) -> np.ndarray:
    along_axis = [-1 if axis == layer.axis else 1 for axis in range(weight.ndim)]
    codes = np.rint(weight / layer.scale.reshape(along_axis)) + layer.zero_point.reshape(along_axis)
    return codes.clip(layer.dtype.qmin, layer.dtype.qmax).astype(layer.dtype.storage)
