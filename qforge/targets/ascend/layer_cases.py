"""A debug case for every layer, with the simulator's tensors for one sample as its data."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.files import file_stems
from qforge.core.graph import (
    Sample,
    attribute,
    channel_axis,
    constant_of,
    input_at,
    name_of,
    npu_nodes,
    shape_of,
)
from qforge.core.operands import is_float
from qforge.core.plan import QuantPlan, round_to_half
from qforge.export.plain import omitted_attributes
from qforge.lowering import lower
from qforge.runtime import simulator
from qforge.targets.ascend import layouts, operators
from qforge.targets.ascend.deploy import IntegerLayer
from qforge.targets.ascend.operators.rendering import write_files

_BINARY_ONLY = ("Max", "Min")


class Golden:
    """What each tensor holds on the chip."""

    def __init__(self, model: ir.Model, plan: QuantPlan, sample: Sample) -> None:
        program = lower(model, plan)
        written = (*model.graph.inputs, *(out for node in npu_nodes(model.graph) for out in node.outputs))
        self._products = {op.node: op.output for op in program.ops if op.kind in ("conv", "matmul")}
        wanted = [
            *(name_of(value) for value in written if value.name in program.tensors),
            *self._products.values(),
        ]
        self._arrays = simulator.compute(program, wanted, simulator.stored_inputs(program, sample))

    def __contains__(self, value: ir.Value) -> bool:
        return value.const_value is not None or value.name in self._arrays

    def __getitem__(self, value: ir.Value | None) -> np.ndarray:
        data = constant_of(value)
        array = np.atleast_1d(self._arrays[name_of(value)] if data is None else data)
        return round_to_half(array).astype(np.float16) if is_float(value) else array

    def sums(self, layer: ir.Node, bias: np.ndarray) -> np.ndarray:
        products = self._arrays[self._products[name_of(layer)]]  # channels are on axis 1
        total = products + bias.reshape(-1, *[1] * (products.ndim - 2))
        return total.astype(np.int32).reshape(shape_of(layer.outputs[0]))


def write_layer_cases(
    graph: ir.Graph, plan: QuantPlan, golden: Golden, custom: Collection[ir.Node], folder: Path
) -> None:
    nodes = [node for node in npu_nodes(graph) if any(value in golden for value in node.outputs)]
    stems = file_stems(map(name_of, nodes))
    for number, node in enumerate(nodes):
        own = folder / f"{number:0{len(str(len(nodes)))}}_{stems[name_of(node)]}"
        if layer := IntegerLayer.of(node, plan):
            _write_integer_layer(node, layer, golden, own)
        elif (parameters := _elementwise_parameters(node)) is not None:
            inputs = [golden[value] for value in node.inputs[: 1 if node.op_type == "Clip" else None]]
            operators.write_elementwise(own, node.op_type, inputs, golden[node.outputs[0]], **parameters)
        else:
            inputs_and_outputs = (_named(node.inputs, "x", golden), _named(node.outputs, "y", golden))
            operators.write_case(
                own, node.op_type if node in custom else f"{node.op_type}Layer", *inputs_and_outputs
            )
            _write_attributes(node, own)


def _write_integer_layer(node: ir.Node, layer: IntegerLayer, golden: Golden, folder: Path) -> None:
    x, sums, weight = golden[node.inputs[0]], golden.sums(node, layer.bias), layer.weight
    # The simulator divides by the scale. The chip multiplies, and may settle a tie the other way.
    multiplied = np.rint(x.astype(np.float32) * np.float32(layer.multiplier))
    codes, as_simulated = (
        np.clip(centred + layer.offset, -128, 127).astype(np.int8)
        for centred in (multiplied, np.rint(x.astype(np.float32) / np.float32(layer.input_scale)))
    )
    operators.write_quantize(folder / "quantize", x, layer.multiplier, layer.offset, codes)
    if node.op_type == "FullyConnected":
        bias = layer.bias - layer.offset * weight.sum(0, np.int32)
        operators.write_matmul(folder / "matmul", as_simulated, weight, bias, sums)
        write_files(folder / "matmul", {"weight.FRACTAL_NZ.bin": layouts.to_fractal_nz(weight.T).tobytes()})
    else:
        inputs = {"x": as_simulated, "weight": weight, "bias": layer.bias}
        operators.write_case(folder / "conv", f"{node.op_type}Layer", inputs, {"y": sums})
        _write_attributes(node, folder / "conv", offset_x=layer.offset)
        if node.op_type == "Conv" and weight.ndim == 4 and attribute(node, "group", 1) == 1:
            packed = {
                "x.NC1HWC0": layouts.to_nc1hwc0(as_simulated),
                "weight.FRACTAL_Z": layouts.to_fractal_z(weight),
            }
            write_files(folder / "conv", {f"{name}.bin": array.tobytes() for name, array in packed.items()})
    y = golden[node.outputs[0]]
    operators.write_dequantize(folder / "dequantize", sums, layer.output_scale, y, axis=channel_axis(node))


def _elementwise_parameters(node: ir.Node) -> dict[str, float] | None:
    """None if we have no kernel for the node."""
    if node.op_type not in operators.ELEMENTWISE_OPS or not is_float(node.outputs[0]):
        return None
    if 0 in shape_of(node.outputs[0]) or (node.op_type in _BINARY_ONLY and len(node.inputs) != 2):
        return None
    if node.op_type != "Clip":
        return {name: found.value for name, found in node.attributes.items()}
    bounds = {
        name: constant_of(value) for name, at in (("min", 1), ("max", 2)) if (value := input_at(node, at))
    }
    known = {name: bound.item() for name, bound in bounds.items() if bound is not None}
    return known if len(known) == len(bounds) else None


def _named(values: Collection[ir.Value | None], letter: str, golden: Golden) -> Mapping[str, np.ndarray]:
    return {
        f"{letter}{number}": golden[value]
        for number, value in enumerate(values, 1)
        if value is not None and value in golden and golden[value].size
    }


def _write_attributes(node: ir.Node, folder: Path, **more: Any) -> None:
    """Writes the attributes for the kernel's author, since a case file has no place for them."""
    attributes = {
        each.name: each.value for each in (*node.attributes.values(), *omitted_attributes(node))
    } | more
    if attributes:
        text = json.dumps(attributes, default=lambda tensor: tensor.numpy().tolist())
        write_files(folder, {"attributes.json": f"{text}\n"})
