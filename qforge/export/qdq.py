"""The plan as standard QuantizeLinear/DequantizeLinear ONNX, in the form that Pulsar2 imports.

Nodes keep their names. A tensor's name goes to its value *after* rounding, with its codes in
`<name>_quantized` and what its node computed in `<name>_float`. Model inputs keep theirs.
FP16 is a pair of Casts, behind a Clip that makes it saturate.
"""

from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from qforge.core.graph import constant_of, name_of, shape_of
from qforge.core.op_traits import ARITHMETIC
from qforge.core.plan import LARGEST_HALF, Edge, Grid, IntType, LayerWeights, QuantPlan, round_to_half
from qforge.export.builder import GraphBuilder
from qforge.export.plain import make_plain

_FLOAT = ir.DataType.FLOAT


def to_qdq(model: ir.Model, plan: QuantPlan) -> ir.Model:
    """A new model that computes what `plan` means. With an empty plan, the float model in plain ONNX."""
    exported = model.clone()  # shares the weights' memory
    _Inserter(exported.graph, plan).run()
    make_plain(exported)
    return exported


def _container(dtype: IntType) -> ir.DataType:
    """The narrowest ONNX type that holds the codes."""
    bits = next(bits for bits in (4, 8, 16) if bits >= dtype.bits)
    return ir.DataType[f"{'' if dtype.signed else 'U'}INT{bits}"]


class _Inserter:
    def __init__(self, graph: ir.Graph, plan: QuantPlan) -> None:
        self.graph, self.plan = graph, plan
        self.build = GraphBuilder(graph)
        self.grids: dict[ir.Value, Grid] = {}
        self.rounded: dict[tuple[ir.Value, Grid], ir.Value] = {}

    def run(self) -> None:
        nodes = list(self.graph)
        for value in self.graph.inputs:
            self._round_tensor(value)
        for node, following in zip_longest(nodes, nodes[1:]):
            self.build.move_before(node)
            self._round_edges(node)
            if name_of(node) in self.plan.weights:
                self._set_weights(node, self.plan.weights[name_of(node)])
            self.build.move_after(node, following)
            for value in node.outputs:
                self._round_tensor(value)

    def _round_tensor(self, value: ir.Value) -> None:
        name = value.name or ""
        grid = self.plan.tensor_grid(name)
        if grid is None and name not in self.plan.half_tensors:
            return
        readers = list(value.uses())
        if not value.is_graph_input():
            value.name = self.build.unique(f"{name}_float")
        result = self._round(value, grid, name) if grid else self._through_half(value, name)
        for reader, index in readers:
            reader.replace_input_with(index, result)
        if not value.is_graph_input():
            result.name = name
            for index, output in enumerate(self.graph.outputs):
                if output is value:
                    self.graph.outputs[index] = result

    def _round_edges(self, node: ir.Node) -> None:
        for index, value in enumerate(node.inputs):
            edge = Edge(name_of(node), index)
            grid = self.plan.edge_grid(edge)
            if edge in self.plan.half_edges and (data := constant_of(value)) is not None:
                node.replace_input_with(
                    index, self.build.constant(f"{name_of(value)}_half", round_to_half(data))
                )
            if value is None or grid is None or grid == self.grids.get(value):
                continue
            if (data := constant_of(value)) is not None:
                if data.ndim == 0 and node.op_type in ARITHMETIC and shape_of(node.outputs[0]):
                    data = data.reshape(1)  # a rank-0 operand breaks older versions of Pulsar2
                name = name_of(value)
                result = self._stored(name, grid.quantize(data), *self._parameters(name, grid))
                self.grids[result] = grid
            elif (value, grid) in self.rounded:
                result = self.rounded[value, grid]
            else:
                result = self.rounded[value, grid] = self._round(value, grid, name_of(value))
            node.replace_input_with(index, result)

    def _round(self, value: ir.Value, grid: Grid, name: str) -> ir.Value:
        add, shape, stored = self.build.add, value.shape, _container(grid.dtype)
        if grid.dtype != IntType(stored.bitwidth, grid.dtype.signed):
            # Q saturates only at the limits of its container.
            low, high = grid.dequantize(np.array([grid.dtype.qmin, grid.dtype.qmax]))
            limits = [
                self.build.constant(f"{name}_min", np.array(low)),
                self.build.constant(f"{name}_max", np.array(high)),
            ]
            value = add("Clip", [value, *limits], f"{name}_clipped", _FLOAT, shape)
        elif value in self.grids:
            # Pulsar2 takes a requantization only with a node between the DQ and the Q.
            value = add("Identity", [value], f"{name}_requantize", _FLOAT, shape)
        parameters = self._parameters(name, grid)
        codes = add("QuantizeLinear", [value, *parameters], f"{name}_quantized", stored, shape)
        result = add("DequantizeLinear", [codes, *parameters], f"{name}_dequantized", _FLOAT, shape)
        self.grids[result] = grid
        return result

    def _through_half(self, value: ir.Value, name: str) -> ir.Value:
        add, shape, half = self.build.add, value.shape, ir.DataType.FLOAT16
        limits = [
            self.build.constant("half_limit", np.array(side * LARGEST_HALF, np.float32)) for side in (-1, 1)
        ]
        inside = add("Clip", [value, *limits], f"{name}_clipped", _FLOAT, shape)
        narrow = add("Cast", [inside], f"{name}_half", half, shape, to=half)
        return add("Cast", [narrow], f"{name}_widened", _FLOAT, shape, to=_FLOAT)

    def _parameters(self, name: str, grid: Grid) -> tuple[ir.Value, ir.Value]:
        zero_point = np.array(grid.zero_point).astype(_container(grid.dtype).numpy())
        return self._constants(name, np.array(grid.scale, np.float32), zero_point)

    def _constants(self, name: str, scale: np.ndarray, zero_point: np.ndarray) -> tuple[ir.Value, ir.Value]:
        constant = self.build.constant
        return constant(f"{name}_scale", scale), constant(f"{name}_zero_point", zero_point)

    def _stored(
        self, name: str, codes: np.ndarray, scale: ir.Value, zero_point: ir.Value, **attributes: int
    ) -> ir.Value:
        """Integer codes behind a DQ of their own."""
        assert zero_point.dtype is not None
        codes = np.asarray(codes).astype(zero_point.dtype.numpy(), copy=False)
        inputs = [self.build.constant(f"{name}_quantized", codes), scale, zero_point]
        return self.build.add(
            "DequantizeLinear", inputs, f"{name}_dequantized", _FLOAT, codes.shape, **attributes
        )

    def _per_channel(
        self, name: str, codes: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, axis: int | None
    ) -> ir.Value:
        """As `_stored`, with a scale for each slice along `axis`, or only the first if that is None."""
        if axis is None:
            scale, zero_point = np.array(scale.flat[0]), np.array(zero_point.flat[0])
            return self._stored(name, codes, *self._constants(name, scale, zero_point))
        parameters = self._constants(name, scale.reshape(-1), np.resize(zero_point, scale.size))
        return self._stored(name, codes, *parameters, axis=axis)

    def _set_weights(self, node: ir.Node, layer: LayerWeights) -> None:
        name, scale = name_of(node), np.asarray(layer.scale, np.float32)
        per_channel = scale.size == layer.codes.shape[layer.axis]
        zero_point = np.asarray(layer.zero_point).astype(_container(layer.dtype).numpy())
        weight = self._per_channel(
            f"{name}_weight", layer.codes, scale, zero_point, layer.axis if per_channel else None
        )
        node.replace_input_with(1, weight)
        node.resize_inputs(2)
        if not layer.bias.any():
            return
        if layer.integer_bias and node.op_type != "FullyConnected":
            source = node.inputs[0]
            assert source in self.grids, f"{name} has an integer bias but a float input"
            step = self.grids[source].scale
            bias = self._per_channel(
                f"{name}_bias",
                layer.bias_codes(step),
                layer.bias_scale(step).astype(np.float32),
                np.zeros(1, np.int32),
                0 if per_channel else None,
            )
        else:
            bias = self.build.constant(f"{name}_bias", layer.bias.astype(np.float32))
        node.resize_inputs(3)
        node.replace_input_with(2, bias)
