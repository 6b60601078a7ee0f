"""Computing ahead of time whatever does not depend on the inputs' values."""

import math
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from qforge.core.editing import Editor
from qforge.core.errors import UserError
from qforge.core.graph import DQ, OPSET, Q, attribute, constant_of, name_of, shape_of
from qforge.core.inference import is_static, schema_of, subgraphs_of, type_proto, values_read
from qforge.core.op_traits import RANDOM, RESHAPES
from qforge.core.origins import describe
from qforge.core.rewriting import Replacement, rule
from qforge.frontend.reference import RUNTIME_ERRORS, start_session

_LARGEST_GROWTH = 2**28  # elements that a constant may have beyond those of its ingredients
_NEVER_FOLDED = RANDOM | {"Dropout", Q, DQ}


def _reshaped(node: ir.Node, data: np.ndarray, *_: np.ndarray) -> np.ndarray:
    return data.reshape(shape_of(node.outputs[0]))


def _concatenated(node: ir.Node, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, attribute(node, "axis"))


# The common ops, for which starting ONNX Runtime would cost far more than the arithmetic.
_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(RESHAPES, _reshaped),
    "Add": lambda node, a, b: a + b,
    "Sub": lambda node, a, b: a - b,
    "Mul": lambda node, a, b: a * b,
    "Equal": lambda node, a, b: a == b,
    "Sqrt": lambda node, data: np.sqrt(data),
    "Where": lambda node, condition, a, b: np.asarray(np.where(condition, a, b)),
    "Cast": lambda node, data: data.astype(node.outputs[0].dtype.numpy(), copy=False),
    "Concat": _concatenated,
    "Gather": lambda node, data, indices: data.take(indices, attribute(node, "axis", 0)),
    "Transpose": lambda node, data: data.transpose(attribute(node, "perm")),
}


@rule("Constant", any_shape=True)
def lift_constant(node: ir.Node, edit: Editor) -> Replacement:
    if "sparse_value" in node.attributes:
        return None
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    return None if tensor is None or tensor.dtype == ir.DataType.STRING else edit.constant(tensor.numpy())


@rule("Shape", "Size", any_shape=True)
def fold_shape(node: ir.Node, edit: Editor) -> Replacement:
    x = node.inputs[0]
    if x is None or not is_static(x):
        return None
    sizes = shape_of(x)[attribute(node, "start") : attribute(node, "end")]
    return edit.constant(np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64))


@rule(any_shape=True)
def fold_constant_node(node: ir.Node, edit: Editor) -> Replacement:
    if not _is_foldable(node):
        return None
    if node.op_type == "Identity":  # the very same tensor, so that a shared weight stays shared
        return None if node.outputs[0].is_graph_output() else node.inputs[0]
    try:
        if node.op_type in _IN_NUMPY and is_static(node.outputs[0]):
            with np.errstate(all="ignore"):
                results = [_IN_NUMPY[node.op_type](node, *map(constant_of, node.inputs))]
        else:
            results = _run_in_onnx_runtime(node)
    except (*RUNTIME_ERRORS, ValueError, IndexError) as error:
        raise UserError(
            f"Node {describe(node)} cannot be computed from its constant inputs: {error}"
        ) from error
    return [edit.constant(result) for result in results]


def _is_foldable(node: ir.Node) -> bool:
    inputs = [constant_of(value) for value in values_read(node)]
    if not inputs or any(data is None for data in inputs):
        return False
    if node.domain or not schema_of(node.op_type) or node.op_type in _NEVER_FOLDED or subgraphs_of(node):
        return False
    if not all(isinstance(value.type, ir.TensorType) for value in node.outputs):
        return False
    size = sum(math.prod(shape_of(value)) for value in node.outputs if is_static(value))
    return size <= _LARGEST_GROWTH + sum(data.size for data in inputs if data is not None)


def _run_in_onnx_runtime(node: ir.Node) -> list[np.ndarray]:
    inputs = {name_of(value): value for value in values_read(node)}
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)],
        "constant",
        [onnx.helper.make_value_info(name, type_proto(value)) for name, value in inputs.items()],
        [onnx.ValueInfoProto(name=value.name) for value in node.outputs],
    )
    session = start_session(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", OPSET)]), threads=1
    )
    return session.run(None, {name: constant_of(value) for name, value in inputs.items()})


RULES = [lift_constant, fold_shape, fold_constant_node]
