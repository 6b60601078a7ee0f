"""Products of two activations."""

import math
from collections import Counter

import numpy as np

from qforge.core.operands import einsum_labels
from qforge.lowering.fixed_point import Accumulator, Result, Term, on_grid, peak_of, real, reshaped
from qforge.lowering.ops.reductions import total_of
from qforge.lowering.primitives import (
    Value,
    constant,
    emit,
    integer_type,
    strided,
    strides_of,
    transpose,
    view,
)
from qforge.lowering.rules import Method, Site, rule


@rule("MatMul", Method.INTEGER)
def matmul(site: Site) -> Result:
    a, b = site.inputs()
    a = view(a, (1, a.size)) if a.rank == 1 else a
    b = view(b, (1, b.size)) if b.rank == 1 else transpose(b, (*range(b.rank - 2), b.rank - 1, b.rank - 2))
    return _product(a, b)


def _product(a: Value, b: Value) -> Result:
    """The product of a [..., M, K] and b [..., N, K]."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
    if a.grid is None or b.grid is None:
        a, b = real(a), real(b)
        zero = constant(0, a.dtype)
        bound = None if a.dtype.kind == "f" else np.iinfo(np.int64).max
        return emit("matmul", [a, zero, b, zero], shape, a.dtype, bound=bound)
    peak = a.shape[-1] * peak_of(a) * peak_of(b)
    inputs = [a, constant(a.grid.zero_point, a.dtype), b, constant(b.grid.zero_point, b.dtype)]
    total = emit("matmul", inputs, shape, integer_type(peak), bound=peak)
    return Accumulator([Term(total, float(a.grid.scale) * float(b.grid.scale), peak)])


@rule("Einsum", Method.INTEGER, "in float from the third operand on")
def einsum(site: Site) -> Result:
    """Each pair of operands is laid out as a batched matrix product."""
    operands = site.inputs()
    subscripts, wanted = einsum_labels(site.node)
    sizes: dict[str, int] = {}
    for operand, labels in zip(operands, subscripts, strict=True):
        sizes |= {
            label: max(size, sizes.get(label, 0)) for label, size in zip(labels, operand.shape, strict=True)
        }

    def arranged(x: Value, labels: str, *groups: str) -> Value:
        """One axis for each group of labels. A repeated label reads a diagonal; a missing one repeats."""
        steps: Counter[str] = Counter()
        for label, size, stride in zip(labels, x.shape, strides_of(x.shape), strict=True):
            steps[label] += stride * (size != 1)
        order = "".join(groups)
        x = strided(x, [sizes[label] for label in order], [steps[label] for label in order])
        return view(x, [math.prod(sizes[label] for label in group) for group in groups])

    def among(labels: set[str]) -> str:
        return "".join(label for label in dict.fromkeys([*wanted, *sizes]) if label in labels)

    result: Result = operands[0]
    labels = subscripts[0]
    if len(operands) == 1:
        summed = among(set(labels) - set(wanted))
        x = arranged(operands[0], labels, wanted, summed)
        return total_of(x, [1]) if summed else x
    for index in range(1, len(operands)):
        left, right = set(labels), set(subscripts[index])
        needed = set(wanted).union(*subscripts[index + 1 :])
        batch, summed = among(left & right & needed), among((left | right) - needed)
        rows, columns = among((left - right) & needed), among((right - left) & needed)
        result = _product(
            arranged(on_grid(result, None), labels, batch, rows, summed),
            arranged(operands[index], subscripts[index], batch, columns, summed),
        )
        labels = batch + rows + columns
        result = reshaped(result, tuple(sizes[label] for label in labels))
    return arranged(on_grid(result, site.grid), labels, wanted)
