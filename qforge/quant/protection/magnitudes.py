"""Rewrites Sqrt(a² + b²) as one op, since quantized squares would need twice the bits of a and b."""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_only_for_reader
from qforge.core.graph import constant_of, on_cpu, shape_of
from qforge.core.rewriting import Replacement, rule

_HIGHEST_RANK = 3  # stacking a and b adds an axis, and not every NPU takes more than four


def squared_pair(root: ir.Node) -> list[ir.Value] | None:
    """a and b, if the node is the Sqrt of a² + b² and nothing else reads the squares."""
    total = made_only_for_reader(root.inputs[0], "Add") if root.op_type == "Sqrt" else None
    if total is None or on_cpu(root) or len(shape := shape_of(root.outputs[0])) > _HIGHEST_RANK:
        return None
    pair = [base for square in total.inputs if (base := _base_of(square)) and shape_of(base) == shape]
    return pair if len(pair) == 2 else None


@rule("Sqrt")
def magnitude_as_one_op(node: ir.Node, edit: Editor) -> Replacement:
    if (pair := squared_pair(node)) is None:
        return None
    both = edit.op("Concat", *(edit.reshape(part, (*shape_of(part), 1)) for part in pair), axis=-1)
    return edit.op("ReduceL2", both, [-1], keepdims=0)


def _base_of(square: ir.Value | None) -> ir.Value | None:
    if (node := made_only_for_reader(square, "Pow", "Mul")) is None:
        return None
    base, other = node.inputs
    is_square = other is base if node.op_type == "Mul" else np.all(constant_of(other) == 2)
    return base if is_square else None
