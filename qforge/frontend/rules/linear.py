"""Every product with a constant matrix as a FullyConnected, and every other as a MatMul."""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.op_traits import CONVOLUTIONS
from qforge.core.rewriting import Replacement, rule

_AS_ROWS = "qforge.as_rows"


@rule("Gemm")
def expand_gemm(node: ir.Node, edit: Editor) -> Replacement:
    a, b, c = node.inputs[0], node.inputs[1], input_at(node, 2)
    assert a is not None and b is not None
    alpha, beta = attribute(node, "alpha", 1.0), attribute(node, "beta", 1.0)
    if beta == 0:
        c = None
    if attribute(node, "transA", 0):
        a = edit.transpose(a, [1, 0])
    if _is_weight(b):
        weight = b if attribute(node, "transB", 0) else _as_rows(b, edit)
        bias = _as_bias(c, beta, shape_of(weight)[0], edit)
        y = edit.op("FullyConnected", a, _scaled(weight, alpha, edit, like=b), bias, like=node)
        if bias is not None:
            return y
    else:
        y = edit.op("MatMul", a, edit.transpose(b, [1, 0]) if attribute(node, "transB", 0) else b, like=node)
        y = _scaled(y, alpha, edit)
    return y if c is None else edit.op("Add", y, _scaled(c, beta, edit))


@rule("MatMul")
def map_constant_matmul(node: ir.Node, edit: Editor) -> Replacement:
    a, b = node.inputs
    assert a is not None and b is not None
    if _is_weight(b):
        y = edit.op("FullyConnected", a, _as_rows(b, edit), like=node)
    elif _is_weight(a) and len(shape_of(a)) == 2 and (rank := len(shape_of(b))) >= 2:
        swap = [*range(rank - 2), rank - 1, rank - 2]
        y = edit.transpose(edit.op("FullyConnected", edit.transpose(b, swap), a, like=node), swap)
    else:
        return None
    return edit.reshape(y, shape_of(node.outputs[0]))


@rule(*CONVOLUTIONS)
def separate_computed_bias(node: ir.Node, edit: Editor) -> Replacement:
    x, weight, bias = node.inputs[0], node.inputs[1], input_at(node, 2)
    if bias is None or constant_of(bias) is not None or constant_of(weight) is None:
        return None
    (y,) = edit.copy(node, [x, weight])
    return edit.op("Add", y, edit.reshape(bias, [-1] + [1] * (len(shape_of(x)) - 2)))


def _is_weight(value: ir.Value) -> bool:
    """A float vector or matrix, perhaps behind axes of length 1."""
    data = constant_of(value)
    return data is not None and data.dtype == np.float32 and data.size > 0 and set(data.shape[:-2]) <= {1}


def _as_rows(weight: ir.Value, edit: Editor) -> ir.Value:
    """[in, out] as [out, in]; made once, however many layers share it."""
    rows = weight.meta.get(_AS_ROWS)
    if rows is None or not rows.is_initializer():
        data = constant_of(weight)
        assert data is not None
        matrix = data.reshape(data.shape[-2:]) if data.ndim > 1 else data[:, None]
        rows = weight.meta[_AS_ROWS] = edit.constant(matrix.T, like=weight)
    return rows


def _as_bias(c: ir.Value | None, beta: float, width: int, edit: Editor) -> ir.Value | None:
    """None unless C is a constant that is the same for every row."""
    data = constant_of(c)
    if data is None or (data.ndim == 2 and data.shape[0] != 1):
        return None
    if data.shape == (width,) and beta == 1:
        return c
    return edit.constant(np.broadcast_to(data.ravel(), width) * np.float32(beta), like=c)


def _scaled(x: ir.Value, factor: float, edit: Editor, like: ir.Value | None = None) -> ir.Value:
    if factor == 1:
        return x
    data = constant_of(x)
    assert x.dtype is not None
    factors = np.array([factor], x.dtype.numpy())
    return edit.op("Mul", x, factors) if data is None else edit.constant(data * factors, like=like or x)


RULES = [expand_gemm, map_constant_matmul, separate_computed_bias]
