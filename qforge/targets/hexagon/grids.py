"""Reading and writing the grids of a Q/DQ graph."""

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by
from qforge.core.graph import DQ, Q, constant_of
from qforge.core.operands import data_inputs
from qforge.core.plan import Grid, IntType

U8, U16 = IntType(8, signed=False), IntType(16, signed=False)


def read_grid(node: ir.Node, index: int = 0) -> Grid:
    return _grid_of(made_by(node.inputs[index], DQ))


def written_grid(node: ir.Node) -> Grid:
    return _grid_of(node.outputs[0].consumers()[0])


def is_between_grids(node: ir.Node) -> bool:
    """Whether it reads and writes unsigned codes. A plan that came with the model may leave it in float."""
    ends = [*(value.producer() for value in data_inputs(node).values()), *node.outputs[0].consumers()]
    return all(end and end.op_type in (Q, DQ) and not _grid_of(end).dtype.signed for end in ends)


def constant_read(node: ir.Node, index: int) -> np.ndarray | None:
    """The real values of an operand that is stored as codes."""
    rounding = made_by(node.inputs[index], DQ)
    codes = constant_of(rounding.inputs[0]) if rounding else None
    return None if codes is None else _grid_of(rounding).dequantize(codes)


def covering(values: np.ndarray | list[float], dtype: IntType = U16) -> Grid:
    low, high = float(np.min(values, initial=0)), float(np.max(values, initial=0))
    scale = float(np.float32((high - low) / dtype.qmax)) or 1.0
    return Grid(dtype, scale, round(-low / scale))


def centred(scale: float) -> Grid:
    return Grid(U16, scale, 2**15)


def parameters(grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    return np.array(grid.scale, np.float32), np.array(grid.zero_point, grid.dtype.storage)


def rounded(value: ir.Value, grid: Grid, edit: Editor) -> ir.Value:
    return edit.op(DQ, edit.op(Q, value, *parameters(grid)), *parameters(grid))


def stored(data: np.ndarray, edit: Editor, grid: Grid | None = None) -> ir.Value:
    """A constant as codes: on `grid`, or on 16 bits that cover it."""
    grid = grid or covering(data)
    return edit.op(DQ, np.asarray(grid.quantize(data)), *parameters(grid))


def stored_bias(codes: np.ndarray, scale: np.ndarray | float, edit: Editor) -> ir.Value:
    scales = np.asarray(scale, np.float32)
    axis = 0 if scales.ndim else None
    return edit.op(DQ, codes.astype(np.int32), scales, np.zeros(scales.shape, np.int32), axis=axis)


def _grid_of(rounding: ir.Node | None) -> Grid:
    assert rounding is not None and rounding.op_type in (Q, DQ)
    scale, zero_point = (np.asarray(constant_of(value)) for value in rounding.inputs[1:])
    return Grid(IntType(8 * zero_point.itemsize, zero_point.dtype.kind == "i"), float(scale), int(zero_point))
