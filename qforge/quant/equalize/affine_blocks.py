"""Finds where a model multiplies a tensor by one number, and could as well use one for each channel.

PP-OCR's backbone has such a Mul and an Add after its activations, through which no factor would pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from qforge.core.graph import constant_of, has_weights, npu_nodes, on_cpu, shape_of
from qforge.core.op_traits import AVERAGES, CONVOLUTIONS
from qforge.quant.equalize.regions import Region


class AffineBlock(NamedTuple):
    region: Region
    """It has no writers, and its channels are those of an image."""
    constants: list[tuple[ir.Node, int]]
    """The Mul's factor and the addends after it, each as a node and its input. All scale with a channel."""


def find_affine_blocks(graph: ir.Graph) -> Iterator[AffineBlock]:
    for node in npu_nodes(graph):
        shape = shape_of(node.outputs[0]) if node.op_type == "Mul" else ()
        if len(shape) > 2 and (index := _scalar_input(node)) is not None:
            block = AffineBlock(Region(shape[1], {node.outputs[0]: 1}), [(node, index)])
            if _closes(block, node.outputs[0]):
                yield block


def _closes(block: AffineBlock, start: ir.Value) -> bool:
    """Follows the channels down the graph. False unless every way ends in a convolution."""
    region, pending = block.region, [start]
    for value in pending:
        if value.is_graph_output() or not value.uses():
            return False
        for node, _ in value.uses():
            result = node.outputs[0]
            if on_cpu(node) or result in region.tensors:  # a product of two of them would be scaled twice
                return False
            if node.op_type in CONVOLUTIONS and has_weights(node):
                region.readers.append(node)
                continue
            if node.op_type == "Add" and (index := _scalar_input(node)) is not None:
                block.constants.append((node, index))
            elif not (node.op_type in AVERAGES - {"ReduceMean"} or _is_gate(node, value)):
                return False
            region.tensors[result] = 1
            pending.append(result)
    return True


def _is_gate(node: ir.Node, value: ir.Value) -> bool:
    """Whether it multiplies the tensor by computed factors, as a squeeze-and-excitation does."""
    is_computed = all(each is not None and each.const_value is None for each in node.inputs)
    return node.op_type == "Mul" and is_computed and shape_of(node.outputs[0]) == shape_of(value)


def _scalar_input(node: ir.Node) -> int | None:
    found = [
        index
        for index, value in enumerate(node.inputs)
        if (data := constant_of(value)) is not None and data.size == 1
    ]
    keeps_shape = len(found) == 1 and shape_of(node.inputs[1 - found[0]]) == shape_of(node.outputs[0])
    return found[0] if keeps_shape else None
