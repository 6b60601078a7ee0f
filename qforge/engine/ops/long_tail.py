"""The adapter to onnx2torch, which supplies the kernels of rare ops.

An op is listed here only if onnx2torch computes it as ONNX defines it, and in a way that vmap and CUDA
graphs allow. Importing onnx2torch takes seconds, so that waits for a kernel's first call: checking a
model never pays for it.
"""

from functools import cache

import onnx
import onnx_ir as ir

from qforge.core.graph import OPSET, attribute
from qforge.engine.ops.registry import Kernel, Unsupported, register_op

BORROWED_OPS = ("Acos", "Asin", "Atan", "Celu", "LRN", "Softsign", "Tan")


def borrow(node: ir.Node) -> Kernel:
    if node.op_type == "LRN" and attribute(node, "size") % 2 == 0:  # torch centres it on the other side
        raise Unsupported(f"size={attribute(node, 'size')} is even")
    stub = onnx.helper.make_graph([ir.serde.serialize_node(node)], "stub", [], [])

    @cache
    def module() -> Kernel:
        from onnx2torch.node_converters import get_converter
        from onnx2torch.onnx_graph import OnnxGraph

        graph = OnnxGraph(stub)
        (only,) = graph.nodes.values()
        return get_converter(only.operation_type, OPSET)(only, graph).torch_module

    return lambda *inputs: module()(*inputs)


for op_type in BORROWED_OPS:
    register_op(op_type)(borrow)
