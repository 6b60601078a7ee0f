"""Narrowing the grid of an operand, such as a mask or whole numbers, that reaches far beyond the result's.

The NPU's error grows with the range of an operand's grid, and a rescaling by over 2¹² overflows.
Nothing is lost here: the finer scale divides the old one, and what now saturates saturated the result.
"""

import math

import onnx_ir as ir

from qforge.core.editing import Editor, operand
from qforge.core.op_traits import CHOOSES, SUMS
from qforge.core.operands import data_inputs
from qforge.core.plan import Grid
from qforge.targets.hexagon.grids import constant_read, read_grid, rounded, stored, written_grid

RESCALING = SUMS | CHOOSES | {"Identity", "Mul"}
_LEAST_HALVINGS, _MOST_HALVINGS = 3, 8  # of the scale, by one conversion


def refine_coarse_operands(node: ir.Node, edit: Editor) -> None:
    for index in data_inputs(node):
        while (finer := _finer(read_grid(node, index), _reach_needed(node, index))) is not None:
            if (data := constant_read(node, index)) is None:
                node.replace_input_with(index, rounded(operand(node, index), finer, edit))
            else:
                node.replace_input_with(index, stored(data, edit, finer))


def _finer(grid: Grid, reach: float) -> Grid | None:
    middle = grid.dtype.qmax // 2
    halvings = int(math.log2(max(grid.scale * middle / reach, 1)))
    if halvings < _LEAST_HALVINGS:
        return None
    return Grid(grid.dtype, grid.scale / 2 ** min(halvings, _MOST_HALVINGS), middle)


def _reach_needed(node: ir.Node, index: int) -> float:
    """The magnitude beyond which this operand saturates the result, whatever the other is."""
    reach = _reach(written_grid(node))
    if node.op_type in SUMS:
        return reach + _reach(read_grid(node, 1 - index))
    if node.op_type != "Mul":
        return reach
    factor = constant_read(node, 1 - index)
    return math.inf if factor is None or not factor.all() else reach / float(abs(factor).min())


def _reach(grid: Grid) -> float:
    return grid.scale * max(grid.zero_point, grid.dtype.qmax - grid.zero_point)
