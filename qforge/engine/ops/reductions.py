"""Ops that reduce, scan or rank along axes."""

import math
from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.core.graph import attribute
from qforge.engine.ops.registry import Kernel, register_op
from qforge.engine.ops.static import constant_input, static_shape

Reducer = Callable[[Tensor, list[int], bool], Tensor]
"""(x, axes, keep the reduced axes)"""


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return (x if x.is_floating_point() else x.double()).mean(axes, keep)


def _l2(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    # Unlike sqrt(sum(x²)), its gradient at 0 is finite.
    return torch.linalg.vector_norm(x if x.is_floating_point() else x.double(), 2, axes, keep)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = x.prod(axis, keep)
    return x


def _extreme(x: Tensor, axes: list[int], keep: bool, largest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, keep) if largest else x.amin(axes, keep)
    # Of no elements at all, ONNX defines it as the far end of the type.
    limits: tuple[float, float] = (-math.inf, math.inf)
    if not x.is_floating_point():
        limits = (0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return torch.full_like(x.sum(axes, keep), limits[not largest])


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": _l2,
    "ReduceLogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": partial(_extreme, largest=True),
    "ReduceMean": _mean,
    "ReduceMin": partial(_extreme, largest=False),
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, axes, keep: x.square().sum(axes, keep),
}


def reduction(node: ir.Node) -> Kernel:
    reducer, keep = _REDUCERS[node.op_type], bool(attribute(node, "keepdims", 1))
    rank = len(static_shape(node.inputs[0]))
    axes = [axis % rank for axis in constant_input(node, 1, "axes") or []]
    if not axes and not attribute(node, "noop_with_empty_axes", 0):
        axes = list(range(rank))
    if not axes:  # nothing is reduced, but ReduceL1 still takes magnitudes, and so on
        return lambda x, *_: reducer(x[None], [0], False).to(x.dtype)
    return lambda x, *_: reducer(x, axes, keep).to(x.dtype)


for op_type in _REDUCERS:
    register_op(op_type)(reduction)


@register_op("ArgMax")
@register_op("ArgMin")
def arg_extreme(node: ir.Node) -> Kernel:
    find = torch.argmax if node.op_type == "ArgMax" else torch.argmin
    axis, keep = attribute(node, "axis", 0), bool(attribute(node, "keepdims", 1))
    if attribute(node, "select_last_index", 0):
        return lambda x: x.shape[axis] - 1 - find(x.flip(axis), axis, keep)
    return lambda x: find(x, axis, keep)


@register_op("TopK")
def top_k(node: ir.Node) -> Kernel:
    (k,) = constant_input(node, 1, "K") or [0]
    axis, largest = attribute(node, "axis", -1), bool(attribute(node, "largest", 1))

    def first_k(x: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        # Ties are common among quantized values. ONNX gives them to the lower index; torch.topk does not.
        values, indices = x.sort(dim=axis, descending=largest, stable=True)
        return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)

    return first_k


@register_op("CumSum")
def cumulative_sum(node: ir.Node) -> Kernel:
    (axis,) = constant_input(node, 1, "axis") or [0]
    exclusive, reverse = attribute(node, "exclusive", 0), attribute(node, "reverse", 0)

    def scan(x: Tensor, _: Tensor) -> Tensor:
        if reverse:
            x = x.flip(axis)
        if exclusive:
            x = torch.cat(
                [torch.zeros_like(x.narrow(axis, 0, 1)), x.narrow(axis, 0, x.shape[axis] - 1)], axis
            )
        sums = x.cumsum(axis, dtype=x.dtype)
        return sums.flip(axis) if reverse else sums

    return scan
