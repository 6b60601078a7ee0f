"""The Q/DQ model in the form that Rockchip's toolkit compiles without changing its numbers."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by, operand
from qforge.core.graph import DQ, Q, attribute, constant_of, input_at, name_of, npu_outputs, shape_of
from qforge.core.op_traits import COPIES
from qforge.core.rewriting import Replacement, apply_rules, rule
from qforge.export.npu_part import npu_part
from qforge.export.qdq import to_qdq
from qforge.targets.older_opset import downgrade, expand_newer_ops
from qforge.targets.rockchip.inputs import BoardInput
from qforge.targets.rockchip.rewrites import is_plain_mean
from qforge.targets.target import Handoff

TOOLKIT_SETTINGS: dict[str, object] = {
    "disable_rules": [
        # These add two layers' weights up, and round them again.
        *("fuse_branch_add_into_conv", "fuse_conv_conv_add"),
        # Attention as one op crashes the compiler in 8 bits.
        *("fuse_matmul_softmax_matmul_to_sdpa", "fuse_exmatmul_add_mul_exsoftmax13_exmatmul_to_sdpa"),
        # These leave a dense layer in FP16 among 8-bit ones, which crashes it too.
        *("seperate_exmatmul_channel_split", "fuse_exmatmul_add"),
        # This one cuts a Conv that reads a Concat of a few channels into parts in FP16.
        "fuse_concat_conv",
        # This one never ends on a layer that reads a reshaped input.
        "swap_reshape_transpose_v2",
    ]
}


def for_toolkit(build: Handoff, inputs: Sequence[BoardInput]) -> ir.Model:
    plan, graph = build.plan, build.float_model.graph
    # The toolkit wants a range even for a result that it does not round, or it runs the layer in FP16.
    unrounded = {name: name for node in graph if plan.has_only_a_range(name := name_of(node.outputs[0]))}
    qdq = to_qdq(build.float_model, replace(plan, tensors=unrounded | plan.tensors))
    model = npu_part(qdq, [name_of(value) for value in npu_outputs(graph)])
    edit = Editor(model)
    for node in list(model.graph):
        if name_of(node) in build.plan.weights:
            _offset_one_channel(node, edit.at(node))
    _avoid_middle_zero_points(model.graph, edit)
    for each in inputs:
        _take_bytes_as_codes(each, model.graph, edit)
        _take_as_nchw(each, model.graph, edit)
    apply_rules(model, [_pool_as_convolution])
    expand_newer_ops(model)
    downgrade(model)
    return model


def _offset_one_channel(layer: ir.Node, edit: Editor) -> None:
    """Version 2.5.0 rounds weights again if all their zero points are 0. The real values stay the same."""
    turned = made_by(layer.inputs[1], "Transpose")
    stored = made_by(turned.inputs[0] if turned else layer.inputs[1], DQ)
    assert stored is not None
    codes, zero_point = (np.array(constant_of(stored.inputs[index]), np.int8) for index in (0, 2))
    if zero_point.any():
        return
    if zero_point.ndim:
        np.moveaxis(codes, attribute(stored, "axis"), 0)[0] -= 1
    else:
        codes -= 1
    zero_point.flat[0] = -1
    for index, data in ((0, codes), (2, zero_point)):
        stored.replace_input_with(index, edit.constant(data))


def _avoid_middle_zero_points(graph: ir.Graph, edit: Editor) -> None:
    """The toolkit enlarges the scale of an activation whose zero point is the middle code.

    So this moves the range up by one code, which changes no value inside it.
    """
    for node in graph:
        zero_point = constant_of(input_at(node, 2)) if node.op_type in (Q, DQ) else None
        if zero_point is None or zero_point.ndim or zero_point.itemsize > 1:
            continue
        if zero_point == (128 if zero_point.dtype == np.uint8 else 0):
            node.replace_input_with(2, edit.at(node).constant(zero_point - 1))
            if (codes := constant_of(node.inputs[0])) is not None:
                lowest = np.iinfo(codes.dtype).min
                node.replace_input_with(0, edit.constant(np.maximum(codes, lowest + 1) - 1))


def _take_bytes_as_codes(fed: BoardInput, graph: ir.Graph, edit: Editor) -> None:
    """The toolkit refuses a uint8 input. A float one on the grid of a byte takes the same data on a board."""
    source = next(value for value in graph.inputs if value.name == fed.spec.name)
    if source.dtype != ir.DataType.UINT8:
        return
    source.type, grid = ir.TensorType(ir.DataType.FLOAT), (np.array(1, np.float32), np.array(0, np.uint8))
    pending = [source]
    while pending:
        value = pending.pop()
        readers = value.consumers()
        edit.at(value.producer() or graph[0], after=not value.is_graph_input())
        edit.interpose(value, edit.op(DQ, edit.op(Q, value, *grid), *grid), f"{value.name}_float")
        for node in readers:
            if node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT:
                edit.at(node).replace(operand(node))
            elif node.op_type in COPIES:
                for result in node.outputs:
                    result.type = source.type
                    pending.append(result)


def _take_as_nchw(fed: BoardInput, graph: ir.Graph, edit: Editor) -> None:
    source = next(value for value in graph.inputs if value.name == fed.spec.name)
    if fed.shape == fed.spec.shape and not fed.channels_last:
        return
    source.shape = ir.Shape(fed.shape)
    turned = edit.at(graph[0]).transpose(source, [0, 2, 3, 1] if fed.channels_last else [])
    edit.interpose(source, edit.reshape(turned, fed.spec.shape), "")


@rule("GlobalAveragePool", "AveragePool")
def _pool_as_convolution(node: ir.Node, edit: Editor) -> Replacement:
    """The toolkit's own pool keeps the scale of its input, which is several times too coarse for a mean."""
    _, channels, *sides = shape_of(operand(node))
    if not is_plain_mean(node) or not made_by(operand(node), DQ):
        return None
    window = attribute(node, "kernel_shape", sides)
    scale, zero_point = np.array(1 / math.prod(window), np.float32), np.array(-1, np.int8)
    ones = edit.op(DQ, np.zeros((channels, 1, *window), np.int8), scale, zero_point)
    return edit.op(
        "Conv",
        operand(node),
        ones,
        group=channels,
        kernel_shape=window,
        strides=attribute(node, "strides"),
        pads=attribute(node, "pads"),
    )
