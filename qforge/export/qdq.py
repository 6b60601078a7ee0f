"""The plan as standard QuantizeLinear/DequantizeLinear ONNX, in the form that Pulsar2 imports.

Nodes keep their names. A tensor's name goes to its value *after* rounding, with its codes in
`<name>_quantized` and what its node computed in `<name>_float`. Model inputs keep theirs.
FP16 is a pair of Casts, behind a Clip that makes it saturate.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from qforge.core.editing import Editor
from qforge.core.graph import DQ, Q, constant_of, name_of, shape_of
from qforge.core.op_traits import ARITHMETIC
from qforge.core.plan import LARGEST_HALF, Edge, Grid, IntType, LayerWeights, QuantPlan, round_to_half
from qforge.export.plain import make_plain


def to_qdq(model: ir.Model, plan: QuantPlan) -> ir.Model:
    """A new model that computes what `plan` means. With an empty plan, the float model in plain ONNX."""
    exported = with_rounding(model, plan)
    make_plain(exported)
    DeduplicateHashedInitializersPass()(exported)
    return exported


def with_rounding(model: ir.Model, plan: QuantPlan) -> ir.Model:
    """The first half of `to_qdq`. The fused ops are still whole, for a target to give them its own form."""
    rounded = model.clone()  # shares the weights' memory
    _Inserter(rounded, plan).run()
    return rounded


def _container(dtype: IntType) -> ir.DataType:
    """The narrowest ONNX type that holds the codes."""
    bits = next(bits for bits in (4, 8, 16) if bits >= dtype.bits)
    return ir.DataType[f"{'' if dtype.signed else 'U'}INT{bits}"]


def _parameters(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    return np.array(grid.scale, np.float32), np.array(grid.zero_point).astype(_container(grid.dtype).numpy())


class _Inserter:
    def __init__(self, model: ir.Model, plan: QuantPlan) -> None:
        self.graph, self.plan, self.edit = model.graph, plan, Editor(model)
        self.grids: dict[ir.Value, Grid] = {}
        self.rounded: dict[tuple[ir.Value, Grid], ir.Value] = {}

    def run(self) -> None:
        nodes = list(self.graph)
        for value in self.graph.inputs:
            self.edit.at(self.graph[0])
            self._round_tensor(value)
        for node in self.graph[: len(self.graph) - len(nodes)]:
            node.metadata_props.clear()  # the first node may be the CPU's, but the inputs' rounding is not
        for node in nodes:
            self.edit.at(node)
            self._round_edges(node)
            if name_of(node) in self.plan.weights:
                self._set_weights(node, self.plan.weights[name_of(node)])
            self.edit.at(node, after=True)
            for value in node.outputs:
                self._round_tensor(value)

    def _round_tensor(self, value: ir.Value) -> None:
        name = value.name or ""
        grid = self.plan.tensor_grid(name)
        if grid is not None or name in self.plan.half_tensors:
            result = self._round(value, grid, name) if grid else self._through_half(value, name)
            self.edit.interpose(value, result, f"{name}_float")

    def _round_edges(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            edge = Edge(name_of(node), index)
            grid = self.plan.edge_grid(edge)
            if edge in self.plan.half_edges and (data := constant_of(value)) is not None:
                node.replace_input_with(
                    index, self.edit.constant(round_to_half(data), name=f"{name_of(value)}_half")
                )
            if value is None or grid is None or grid == self.grids.get(value):
                continue
            if (data := constant_of(value)) is not None:
                if data.ndim == 0 and node.op_type in ARITHMETIC and shape_of(node.outputs[0]):
                    data = data.reshape(1)  # a rank-0 operand breaks older versions of Pulsar2
                name = name_of(value)
                result = self._stored(name, grid.quantize(data), *_parameters(grid))
                self.grids[result] = grid
            elif (value, grid) in self.rounded:
                result = self.rounded[value, grid]
            else:
                result = self.rounded[value, grid] = self._round(value, grid, name_of(value))
            node.replace_input_with(index, result)

    def _round(self, value: ir.Value, grid: Grid, name: str) -> ir.Value:
        op = self.edit.op
        if grid.dtype != IntType(_container(grid.dtype).bitwidth, grid.dtype.signed):
            # Q saturates only at the limits of its container.
            low, high = grid.dequantize(np.array([grid.dtype.qmin, grid.dtype.qmax]))
            value = op("Clip", value, low, high, name=f"{name}_clipped")
        elif value in self.grids:
            # Pulsar2 takes a requantization only with a node between the DQ and the Q.
            value = op("Identity", value, name=f"{name}_requantize")
        parameters = self._constants(name, *_parameters(grid))
        codes = op(Q, value, *parameters, name=f"{name}_quantized")
        result = op(DQ, codes, *parameters, name=f"{name}_dequantized")
        self.grids[result] = grid
        return result

    def _through_half(self, value: ir.Value, name: str) -> ir.Value:
        inside = self.edit.op("Clip", value, -LARGEST_HALF, LARGEST_HALF, name=f"{name}_clipped")
        narrow = self.edit.op("Cast", inside, name=f"{name}_half", to=ir.DataType.FLOAT16)
        return self.edit.op("Cast", narrow, name=f"{name}_widened", to=ir.DataType.FLOAT)

    def _constants(self, name: str, scale: np.ndarray, zero_point: np.ndarray) -> tuple[ir.Value, ir.Value]:
        constant = self.edit.constant
        return constant(scale, name=f"{name}_scale"), constant(zero_point, name=f"{name}_zero_point")

    def _stored(
        self, name: str, codes: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, axis: int | None = None
    ) -> ir.Value:
        """Integer codes behind a DQ of their own, with a scale for each slice along `axis`, or only one."""
        shape = () if axis is None else (scale.size,)
        parameters = self._constants(name, np.resize(scale, shape), np.resize(zero_point, shape))
        stored = self.edit.constant(
            np.asarray(codes).astype(zero_point.dtype, copy=False), name=f"{name}_quantized"
        )
        return self.edit.op(DQ, stored, *parameters, name=f"{name}_dequantized", axis=axis)

    def _set_weights(self, node: ir.Node, layer: LayerWeights) -> None:
        name, scale = name_of(node), np.asarray(layer.scale, np.float32)
        per_channel = scale.size == layer.codes.shape[layer.axis]
        zero_point = np.asarray(layer.zero_point).astype(_container(layer.dtype).numpy())
        weight = self._stored(
            f"{name}_weight", layer.codes, scale, zero_point, layer.axis if per_channel else None
        )
        node.replace_input_with(1, weight)
        node.resize_inputs(2)
        if not layer.bias.any():
            return
        if layer.integer_bias and node.op_type != "FullyConnected":
            source = node.inputs[0]
            assert source in self.grids, f"{name} has an integer bias but a float input"
            input_scale = self.grids[source].scale
            bias = self._stored(
                f"{name}_bias",
                layer.bias_codes(input_scale),
                layer.bias_scale(input_scale).astype(np.float32),
                np.zeros(1, np.int32),
                0 if per_channel else None,
            )
        else:
            bias = self.edit.constant(layer.bias.astype(np.float32), name=f"{name}_bias")
        node.resize_inputs(3)
        node.replace_input_with(2, bias)
