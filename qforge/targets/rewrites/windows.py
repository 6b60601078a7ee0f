"""Pooling and transposed convolution."""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.graph import attribute, constant_of
from qforge.core.pooling import divisors
from qforge.core.rewriting import Rewrite


def _average_pool(node: ir.Node, edit: Editor) -> ir.Value | None:
    """Counts the padding in, then corrects each border window's divisor."""
    if attribute(node, "count_include_pad"):
        return None
    correction = (divisors(node, with_padding=True) / divisors(node)).astype(np.float32)[None, None]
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
