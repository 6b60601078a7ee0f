"""The Q/DQ model in a form whose answers ONNX Runtime's optimiser does not change.

By default the runtime fuses each op with the DQs before it and the Q after it. Its kernels for uint8
throughout are exact, and stay in use. The others saturate, round what the plan keeps in float, or
refuse the model. So int8 weights are stored as uint8, and any other op that it would spoil reads its
operand through a *fence*: a Sum of that one tensor, which computes nothing and matches no pattern.
"""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by, remove_dead_code
from qforge.core.graph import DQ, Q, attribute, constant_of, input_at, name_of
from qforge.core.op_traits import CLAMPS, PRODUCTS
from qforge.core.plan import QuantPlan

_Type = ir.DataType
_FOUR_BITS = (_Type.UINT4, _Type.INT4)


def portable(qdq: ir.Model, plan: QuantPlan) -> ir.Model:
    """A new model that computes exactly what `qdq` does. `qdq` is the result of `to_qdq` for `plan`."""
    model = qdq.clone()
    edit = Editor(model)
    unsigned: dict[ir.Value | None, ir.Value] = {}
    layers = [node for node in model.graph if name_of(node) in plan.weights]
    weights = [
        made for node in layers if _code_type(node, 1) == _Type.INT8 and (made := _dequantizer(node, 1))
    ]
    codes = {dequantizer.inputs[0] for dequantizer in weights}
    for node in model.graph:
        if node.op_type == DQ and node.inputs[0] in codes:  # also where a lookup shares a layer's codes
            _store_unsigned(node, unsigned, edit.at(node))
    for node in list(model.graph):
        edit.at(node)
        if node.op_type == "AveragePool" and set(attribute(node, "dilations", [])) == {1}:
            del node.attributes["dilations"]
        for index, value in enumerate(node.inputs):
            if value is not None and _needs_fence(node, index, plan):
                node.replace_input_with(index, edit.op("Sum", value, name=f"{value.name}_fence"))
    remove_dead_code(model.graph)
    return model


def _dequantizer(node: ir.Node, index: int) -> ir.Node | None:
    """A MatMul reads its weights through a Transpose."""
    turned = made_by(input_at(node, index), "Transpose") if (node.op_type, index) == ("MatMul", 1) else None
    return made_by(turned.inputs[0] if turned else input_at(node, index), DQ)


def _code_type(node: ir.Node, index: int) -> ir.DataType | None:
    dequantizer = _dequantizer(node, index)
    return None if dequantizer is None or (codes := dequantizer.inputs[0]) is None else codes.dtype


def _store_unsigned(dequantizer: ir.Node, unsigned: dict[ir.Value | None, ir.Value], edit: Editor) -> None:
    """Without VNNI, x86 sums pairs of uint8 × int8 products in 16 bits, which saturate."""
    for index in (0, 2):
        if (signed := dequantizer.inputs[index]) not in unsigned:
            shifted = np.asarray(np.asarray(constant_of(signed)).view(np.uint8) ^ np.uint8(128))
            unsigned[signed] = edit.constant(shifted, name=f"{name_of(signed)}_unsigned")
        dequantizer.replace_input_with(index, unsigned[signed])


def _needs_fence(node: ir.Node, index: int, plan: QuantPlan) -> bool:
    if node.op_type == Q:  # the passes that merge ops into a Q fail on 4 bits
        return index == 0 and node.outputs[0].dtype in _FOUR_BITS
    if (codes := _code_type(node, index)) is None:
        return False
    if node.op_type == "Transpose" and not made_by(node.predecessors()[0].inputs[0], Q):
        return False  # it transposes weights, which are handled at their layer
    layer = plan.weights.get(name_of(node))
    if layer is not None and index > 0:  # MatMulNBits would round the other operand to 8 bits
        return node.op_type == "MatMul" and not codes == _code_type(node, 0) == _Type.UINT8
    if node.op_type in {"Gemm", *PRODUCTS} and index == 0:
        has_float_weights = layer is None and _code_type(node, 1) is None
        if has_float_weights or (layer is not None and not layer.integer_bias and layer.bias.any()):
            return True  # ONNX Runtime would round the float weights or bias itself
    return (
        codes in (_Type.INT8, *_FOUR_BITS)
        or node.op_type == "Softmax"  # the fused op is off by one code for a tenth of its results
        or node.op_type in {"Identity", *CLAMPS}  # it may drop these, and merge the two grids around them
        or (node.op_type == "AveragePool" and not _is_plain_pool(node))
    )


def _is_plain_pool(node: ir.Node) -> bool:
    """The fused op has no dilations, and divides a window that overhangs by its whole size."""
    return "dilations" not in node.attributes and not attribute(node, "ceil_mode")
