"""The ops that our opset lacks, each defined by a function that any ONNX runtime can inline."""

import onnx
import onnx_ir as ir

from qforge.core.graph import FUSED_DOMAIN, OPSET

FUSED_OPS = {
    "FullyConnected": """
        (x, weight, bias) => (y) {
            rows = Flatten <axis = -1> (x)
            product = Gemm <transB = 1> (rows, weight, bias)
            leading = Shape <end = -1> (x)
            width = Shape <end = 1> (weight)
            shape = Concat <axis = 0> (leading, width)
            y = Reshape (product, shape)
        }""",
    "Silu": """
        (x) => (y) {
            gate = Sigmoid (x)
            y = Mul (x, gate)
        }""",
    "RMSNormalization": """
        <epsilon> (x, scale) => (y) {
            last_axis = Constant <value_ints = [-1]> ()
            floor = Constant <value_float: float = @epsilon> ()
            square = Mul (x, x)
            mean = ReduceMean (square, last_axis)
            floored = Add (mean, floor)
            root = Sqrt (floored)
            normalized = Div (x, root)
            y = Mul (normalized, scale)
        }""",
}


def is_fused(node: ir.Node) -> bool:
    return node.domain == FUSED_DOMAIN and node.op_type in FUSED_OPS


def define_fused_ops(model: ir.Model) -> None:
    """Gives the model a function for each fused op that it uses, and imports only the domains in use."""
    nodes = list(model.graph.all_nodes())
    versions = {**model.opset_imports, "": OPSET, FUSED_DOMAIN: 1}
    model.opset_imports.clear()
    for domain in sorted({"", *(node.domain for node in nodes)}):
        model.opset_imports[domain] = versions.get(domain, 1)
    model.functions.clear()
    for op_type in sorted({node.op_type for node in nodes if is_fused(node)}):
        header = f'<domain: "{FUSED_DOMAIN}", opset_import: ["" : {OPSET}]>'
        proto = onnx.parser.parse_function(f"{header} {op_type} {FUSED_OPS[op_type]}")
        function = ir.serde.deserialize_function(proto)
        model.functions[function.identifier()] = function
