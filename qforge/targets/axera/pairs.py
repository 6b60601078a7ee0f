"""Reading a Q/DQ graph as the checker needs to: who rounds a tensor, and to what."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qforge.core.editing import made_by
from qforge.core.graph import DQ, Q, attribute, constant_of, input_at
from qforge.core.op_traits import CONVOLUTIONS


class Encoding(NamedTuple):
    dtype: ir.DataType
    scale: tuple[float, ...]
    zero_point: tuple[int, ...]

    @property
    def is_signed(self) -> bool:
        return self.dtype.is_signed()


def encoding(node: ir.Node | None) -> Encoding | None:
    """A Q's or DQ's parameters; None if there is no node, or they are not both constant."""
    if node is None or (given := input_at(node, 2)) is None or given.dtype is None:
        return None
    scale, zero_point = constant_of(input_at(node, 1)), constant_of(given)
    if scale is None or zero_point is None:
        return None
    return Encoding(
        given.dtype, tuple(scale.ravel().tolist()), tuple(zero_point.astype(int).ravel().tolist())
    )


def source(node: ir.Node | None, index: int, *op_types: str) -> ir.Node | None:
    """The node that produces that input, if it is of one of these types."""
    return None if node is None else made_by(input_at(node, index), *op_types)


def readers(node: ir.Node, *op_types: str) -> list[ir.Node]:
    return [reader for reader in node.successors() if reader.op_type in op_types]


def stored_codes(node: ir.Node | None) -> np.ndarray | None:
    """The integers behind the DQ of a constant."""
    return constant_of(node.inputs[0]) if node is not None and node.op_type == DQ else None


def before_rounding(node: ir.Node, index: int, *op_types: str) -> ir.Node | None:
    """The node of one of these types whose output passes through one Q and one DQ into that input."""
    return source(source(source(node, index, DQ), 0, Q), 0, *op_types)


def weight_of(node: ir.Node) -> ir.Node | None:
    """The DQ of a layer's integer weights."""
    found = None
    if node.op_type in CONVOLUTIONS or (node.op_type == "Gemm" and attribute(node, "transB")):
        found = source(node, 1, DQ)
    elif node.op_type == "MatMul":
        found = source(source(node, 1, "Transpose"), 0, DQ)
    return None if stored_codes(found) is None else found
