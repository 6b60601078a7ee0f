"""Exact rewrites into the forms that the toolkit compiles correctly, and keeps in 8 bits."""

import math

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_only_for_reader, operand
from qforge.core.graph import attribute, constant_of, has_weights, on_cpu, shape_of
from qforge.core.op_traits import ACTIVATIONS, RANDOM, REARRANGES
from qforge.core.operands import constant_at
from qforge.core.pooling import divisors
from qforge.core.rewriting import Replacement, rule

LARGEST_POOL = 7
_LARGEST_MEAN = 16  # beyond this side, the toolkit splits the sum and adds the parts in FP16


def is_plain_mean(pool: ir.Node) -> bool:
    """Whether it divides every window by the kernel's size, as a convolution would."""
    if len(shape_of(operand(pool))) > 4:
        return False
    return pool.op_type == "GlobalAveragePool" or (
        set(attribute(pool, "dilations", [1])) == {1}
        and not attribute(pool, "ceil_mode")
        and bool((divisors(pool) == math.prod(attribute(pool, "kernel_shape"))).all())
    )


@rule()
def _merge_with_twin(node: ir.Node, edit: Editor) -> Replacement:
    """The toolkit merges equal nodes itself, and then fails on the two Q/DQ pairs behind them."""
    source = next((value for value in node.inputs if value is not None and value.const_value is None), None)
    if source is None or on_cpu(node) or node.op_type in RANDOM:
        return None
    twins = {other for other in source.consumers() if not on_cpu(other) and _are_twins(node, other)}
    first = next(other for other in node.graph or () if other in twins) if len(twins) > 1 else node
    return None if first is node else first.outputs


def _are_twins(node: ir.Node, other: ir.Node) -> bool:
    def form(each: ir.Node) -> object:
        attributes = {name: str(found.value) for name, found in each.attributes.items()}
        return each.op_type, attributes, len(each.inputs), [value.name == "" for value in each.outputs]

    def are_equal(a: ir.Value | None, b: ir.Value | None) -> bool:
        data, other_data = constant_of(a), constant_of(b)
        return a is b or (data is not None and other_data is not None and np.array_equal(data, other_data))

    return form(node) == form(other) and all(map(are_equal, node.inputs, other.inputs))


@rule("FullyConnected")
def _layer_on_rows(node: ir.Node, edit: Editor) -> Replacement:
    """As a MatMul, the layer would run in FP16 if it has a bias."""
    shape = shape_of(operand(node))
    if on_cpu(node) or len(shape) == 2 or not has_weights(node):
        return None
    rows = edit.reshape(operand(node), [math.prod(shape[:-1]), shape[-1]])
    return edit.reshape(edit.like(rows, *node.inputs[1:]), shape_of(node.outputs[0]))


@rule(*ACTIVATIONS - {"PRelu"})
def _activation_on_rows(node: ir.Node, edit: Editor) -> Replacement:
    """Puts an activation back beside the layer that it fuses with."""
    reshape = made_only_for_reader(node.inputs[0], "Reshape")
    if on_cpu(node) or reshape is None or not made_only_for_reader(reshape.inputs[0], "FullyConnected"):
        return None
    return edit.reshape(edit.like(operand(reshape), *node.inputs[1:]), shape_of(node.outputs[0]))


@rule("MaxPool")
def _max_pool_in_two(node: ir.Node, edit: Editor) -> Replacement:
    """The toolkit takes a padded kernel as large as its input for a global pool, which gives wrong values."""
    kernel, sides = np.array(attribute(node, "kernel_shape")), np.array(shape_of(operand(node))[2:])
    pads = np.reshape(attribute(node, "pads", [0] * 2 * len(kernel)), (2, -1))
    first = np.minimum(kernel, np.clip(sides - 1, 2, LARGEST_POOL))
    steps = {*attribute(node, "strides", [1]), *attribute(node, "dilations", [1])}
    if on_cpu(node) or len(node.outputs) > 1 or steps != {1} or not pads.any() or (first == kernel).all():
        return None
    second = kernel - first + 1
    first_pads = np.clip((first - 1) // 2, pads - (second - 1), pads)
    pooled = edit.op("MaxPool", operand(node), kernel_shape=first.tolist(), pads=first_pads.ravel().tolist())
    return edit.like(pooled, kernel_shape=second.tolist(), pads=(pads - first_pads).ravel().tolist())


@rule("ReduceMean")
def _mean_as_global_pool(node: ir.Node, edit: Editor) -> Replacement:
    """The toolkit would round between the two axes."""
    if (
        on_cpu(node)
        or len(shape_of(operand(node))) != 4
        or {a % 4 for a in constant_at(node, 1, [])} != {2, 3}
    ):
        return None
    return edit.reshape(edit.op("GlobalAveragePool", operand(node)), shape_of(node.outputs[0]))


@rule("GlobalAveragePool")
def _global_pool_in_stages(node: ir.Node, edit: Editor) -> Replacement:
    """Zeros fill a side that no kernel divides, and a factor makes up for them."""
    sides = shape_of(operand(node))[2:]
    if on_cpu(node) or len(sides) > 2 or max(sides) <= _LARGEST_MEAN:
        return None
    kernel = [
        min(range(2, LARGEST_POOL + 1), key=lambda k: (-side % k, -k)) if side > 1 else 1 for side in sides
    ]
    fill = [-side % k for side, k in zip(sides, kernel, strict=True)]
    tiles = edit.op(
        "AveragePool",
        operand(node),
        kernel_shape=kernel,
        strides=kernel,
        pads=[0] * len(fill) + fill,
        count_include_pad=1,
    )
    mean = edit.like(tiles)
    return edit.op("Mul", mean, float(np.prod(np.add(sides, fill) / sides))) if any(fill) else mean


@rule("Sigmoid")
def _sigmoid_on_npu(node: ir.Node, edit: Editor) -> Replacement:
    """Takes a detector's first decoding step from the CPU, if it decodes boxes as well as scores.

    Background scores have logits so low that a grid for them is too coarse for a box. One from 0 to 1 is not.
    """
    moves, source = [], operand(node)
    while move := made_only_for_reader(source, *REARRANGES):
        moves.append(move)
        source = operand(move)
    layer = made_only_for_reader(source, "Conv")
    is_split = {reader.op_type for reader in node.successors()} & {"Split", "Slice"}
    if not (on_cpu(node) and is_split and layer) or on_cpu(layer):
        return None
    result = edit.at(layer, after=True).op("Sigmoid", source, name=f"{source.name}_sigmoid")
    edit.at(node)
    for move in reversed(moves):
        [result] = edit.copy(move, [result, *move.inputs[1:]])
    return result


RULES = (
    _merge_with_twin,
    _sigmoid_on_npu,
    _layer_on_rows,
    _activation_on_rows,
    _max_pool_in_two,
    _mean_as_global_pool,
    _global_pool_in_stages,
)
