"""Pooling and transposed convolution."""

from functools import reduce

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.graph import attribute, constant_of, shape_of
from qforge.core.rewriting import Rewrite


def _average_pool(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Counts the padding in, then corrects each border window's divisor."""
    if attribute(node, "count_include_pad"):
        return None
    sizes, kernel = shape_of(operand(node))[2:], attribute(node, "kernel_shape")
    rank = len(sizes)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    ratios = []
    for axis, count in enumerate(shape_of(node.outputs[0])[2:]):
        cells = np.arange(count)[:, None] * strides[axis] + np.arange(kernel[axis]) * dilations[axis]
        cells -= pads[axis]
        with_padding = (cells < sizes[axis] + pads[rank + axis]).sum(1)
        ratios.append(with_padding / np.maximum(((cells >= 0) & (cells < sizes[axis])).sum(1), 1))
    correction = reduce(np.multiply.outer, ratios).astype(np.float32)[None, None]
    pooled = edit.like(operand(node), count_include_pad=1)
    return pooled if (correction == 1).all() else edit.op("Mul", pooled, correction)


def _conv_transpose(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Writes the dilation and the output padding into the kernel, as zeros."""
    weight = constant_of(operand(node, 1))
    if weight is None or attribute(node, "output_shape"):
        return None
    rank = weight.ndim - 2
    dilations, extra = attribute(node, "dilations", [1] * rank), attribute(node, "output_padding", [0] * rank)
    if max(dilations) == 1 and not any(extra):
        return None
    spans = [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilations, strict=True)]
    kernel = [span + more for span, more in zip(spans, extra, strict=True)]
    spread = np.zeros((*weight.shape[:2], *kernel), weight.dtype)
    spread[:, :, *(slice(0, span, step) for span, step in zip(spans, dilations, strict=True))] = weight
    changes = {"kernel_shape": kernel, "dilations": [1] * rank, "output_padding": [0] * rank}
    return edit.like(operand(node), spread, *node.inputs[2:], **changes)


def _max_pool(node: ir.Node, edit: Editor) -> ir.Value | None:
    """The storage order concerns only the indices, which nothing reads."""
    return edit.like(operand(node), storage_order=0) if attribute(node, "storage_order") else None


REWRITES: dict[str, Rewrite] = {
    "AveragePool": _average_pool,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
}
