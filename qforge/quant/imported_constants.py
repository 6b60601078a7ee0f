"""The quantized constants of a Q/DQ model: weights become a plan's layers, the rest float constants."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by, remove_dead_code
from qforge.core.errors import UserError
from qforge.core.graph import (
    DQ,
    FUSED_DOMAIN,
    Q,
    attribute,
    constant_of,
    input_at,
    name_of,
    npu_nodes,
    shape_of,
)
from qforge.core.op_traits import CONVOLUTIONS, RESHAPES
from qforge.core.operands import data_inputs, sole_reader
from qforge.core.origins import describe, record_origins
from qforge.core.plan import Edge, Grid, IntType, LayerWeights


def parameters_of(node: ir.Node) -> tuple[IntType, np.ndarray, np.ndarray]:
    """The type, scale and zero point of a Q or DQ."""
    codes = node.outputs[0] if node.op_type == Q else node.inputs[0]
    assert codes is not None and codes.dtype is not None
    if not codes.dtype.is_integer():
        raise UserError(f"{describe(node)} uses {codes.dtype.name}; only integer types can be imported.")
    scale, given = constant_of(node.inputs[1]), input_at(node, 2)
    zero_point = np.zeros(shape_of(node.inputs[1])) if given is None else constant_of(given)
    if scale is None or zero_point is None:
        raise UserError(f"{describe(node)} computes its scale or zero point. Quantize the model statically.")
    if attribute(node, "block_size"):
        raise UserError(f"{describe(node)} has a scale for each block. Use one per tensor or per channel.")
    if not np.all((scale > 0) & np.isfinite(scale)):
        raise UserError(f"{describe(node)} has a scale that is not a positive number.")
    dtype = IntType(codes.dtype.bitwidth, codes.dtype.is_signed())
    return dtype, scale.astype(np.float32), zero_point.astype(np.int32)


@dataclass(frozen=True)
class _Stored:
    """A quantized constant. `scale` and `zero_point` are views of the shape of `codes`."""

    dtype: IntType
    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    per_tensor: bool

    @property
    def values(self) -> np.ndarray:
        return np.asarray((self.codes.astype(np.int32) - self.zero_point).astype(np.float32) * self.scale)

    def moved(self, method: str, argument: object) -> "_Stored":
        arrays = {name: getattr(self, name) for name in ("codes", "scale", "zero_point")}
        return replace(self, **{name: getattr(array, method)(argument) for name, array in arrays.items()})


def _stored(value: ir.Value | None) -> _Stored | None:
    if node := made_by(value, "Transpose", *RESHAPES):
        found = _stored(node.inputs[0])
        if found is not None and node.op_type == "Transpose":
            return found.moved("transpose", attribute(node, "perm"))
        return found and found.moved("reshape", shape_of(value))
    if (node := made_by(value, DQ)) is None:
        return None
    quantizer = made_by(node.inputs[0], Q)  # training tools keep float weights, behind a Q and a DQ
    if (data := constant_of((quantizer or node).inputs[0])) is None:
        return None
    if quantizer:
        dtype, scale, zero_point = _spread(quantizer, data.shape)
        data = np.clip(np.rint(data / scale) + zero_point, dtype.qmin, dtype.qmax)
    dtype, scale, zero_point = _spread(node, data.shape)
    codes = np.asarray(data).astype(dtype.storage if dtype.bits <= 16 else np.int32, copy=False)
    return _Stored(dtype, codes, scale, zero_point, per_tensor=math.prod(shape_of(node.inputs[1])) == 1)


def _spread(node: ir.Node, shape: tuple[int, ...]) -> tuple[IntType, np.ndarray, np.ndarray]:
    dtype, scale, zero_point = parameters_of(node)
    axis = attribute(node, "axis", 1)
    along_axis = [-1 if axis in (n, n - len(shape)) else 1 for n in range(len(shape))]
    try:
        scale, zero_point = (np.broadcast_to(a.reshape(along_axis), shape) for a in (scale, zero_point))
    except ValueError:
        raise UserError(
            f"{describe(node)} has {scale.size} scales, which do not fit axis {axis} of {list(shape)}."
        ) from None
    return dtype, scale, zero_point


class ConstantImporter:
    """After `run`, the graph has no DQ of a constant, and `weights` and `edges` say what each one meant."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.weights: dict[str, LayerWeights] = {}
        self.edges: dict[Edge, Grid] = {}
        self._edit = Editor(model)

    def run(self) -> None:
        for node in npu_nodes(self.graph):
            if node.op_type in CONVOLUTIONS:
                self._convolution(node)
            elif node.op_type == "MatMul":
                self._linear(node)
        for node in reversed(npu_nodes(self.graph)):  # readers first, so that what only they read is dropped
            if any(value.uses() or value.is_graph_output() for value in node.outputs):
                self._operands(node)
            else:
                self.graph.remove(node, safe=True)
        remove_dead_code(self.graph)

    def _convolution(self, node: ir.Node) -> None:
        weight, given = _stored(node.inputs[1]), input_at(node, 2)
        bias = np.zeros(shape_of(node.outputs[0])[1], np.float32) if given is None else _values(given)
        if weight is not None and bias is not None:
            self._set_layer(node, weight, bias, integer_bias=given is None or constant_of(given) is None)

    def _linear(self, node: ir.Node) -> None:
        if (weight := _stored(node.inputs[1])) is None or weight.codes.ndim != 2:
            return
        output, width = node.outputs[0], weight.codes.shape[1]
        bias = np.zeros(width, np.float32)
        if (add := sole_reader(output)) is not None and add.op_type == "Add":
            addend = _values(add.inputs[add.inputs[0] is output])
            fits = addend is not None and addend.shape[-1:] == (width,) and addend.size == width
            if addend is not None and fits and shape_of(add.outputs[0]) == shape_of(output):
                bias = addend.reshape(width)
                record_origins([node], [node, add])
                add.outputs[0].replace_all_uses_with(output, replace_graph_outputs=True)
                self.graph.remove(add, safe=True)
                output.name = add.outputs[0].name
        record_origins([node], [node])
        node.domain, node.op_type, node.version = FUSED_DOMAIN, "FullyConnected", None
        self._set_layer(node, weight.moved("transpose", None), bias, integer_bias=True)

    def _set_layer(self, node: ir.Node, weight: _Stored, bias: np.ndarray, *, integer_bias: bool) -> None:
        if weight.dtype.bits > 16:
            raise UserError(f"The weights of {describe(node)} are {weight.dtype}; 16 bits is the most.")
        if weight.dtype == IntType(8, signed=False) and (weight.zero_point == 128).all():
            # These are symmetric weights, stored unsigned to suit ONNX Runtime.
            codes, zero_point = (weight.codes ^ 128).view(np.int8), np.broadcast_to(0, weight.codes.shape)
            weight = replace(weight, dtype=IntType(8, signed=True), codes=codes, zero_point=zero_point)
        axis, count = int(node.op_type == "ConvTranspose"), 1 if weight.per_tensor else None
        firsts = tuple(slice(count if n == axis else 1) for n in range(weight.codes.ndim))
        if any((array != array[firsts]).any() for array in (weight.scale, weight.zero_point)):
            raise UserError(
                f"The weight scales of {describe(node)} do not follow its output channels, so integer "
                "arithmetic cannot apply them. Quantize that layer per tensor, or along its outputs."
            )
        dtype = replace(
            weight.dtype, narrow=weight.dtype.signed and int(weight.codes.min()) > weight.dtype.qmin
        )
        scale, zero_point = weight.scale[firsts].flatten(), weight.zero_point[firsts].flatten()
        codes = np.ascontiguousarray(weight.codes)
        layer = LayerWeights(dtype, codes, scale, zero_point.astype(dtype.storage), axis, bias, integer_bias)
        self.weights[name_of(node)] = layer
        node.resize_inputs(3)
        node.replace_input_with(
            1, self._edit.at(node).constant(layer.dequantize(), name=f"{node.name}/weight")
        )
        node.replace_input_with(2, self._edit.constant(bias, name=f"{node.name}/bias"))

    def _operands(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            if (found := _stored(value)) is None:
                continue
            node.replace_input_with(
                index, self._edit.at(node).constant(found.values, name=f"{name_of(value)}/float")
            )
            if found.per_tensor and found.dtype.bits <= 16 and index in data_inputs(node):
                grid = Grid(found.dtype, float(found.scale.flat[0]), int(found.zero_point.flat[0]))
                self.edges[Edge(name_of(node), index)] = grid


def _values(value: ir.Value | None) -> np.ndarray | None:
    """The real values of a constant, whether it is quantized or not."""
    return found.values if (found := _stored(value)) else constant_of(value)
