"""Keeps sums and averages from landing exactly halfway between two codes."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qforge.core.graph import name_of
from qforge.core.op_traits import AVERAGES, SUMS
from qforge.core.plan import Edge, QuantPlan

_NUDGE = 1 + 2**-12


def break_ties(nodes: Iterable[ir.Node], plan: QuantPlan) -> None:
    """Enlarges a scale slightly if it is a whole multiple of the input's, as after a saturated ReLU6.

    Many results would otherwise be ties, which integer hardware and a float runtime round differently.
    """
    for node in nodes:
        group = plan.tensors.get(name_of(node.outputs[0])) if node.op_type in SUMS | AVERAGES else None
        read = plan.edge_grid(Edge(name_of(node), 0))
        if group is not None and read is not None:
            grid = plan.groups[group]
            ratio = grid.scale / read.scale
            holds_whole_numbers = math.frexp(grid.scale)[0] == 0.5  # a power of two, which must stay one
            if (
                not holds_whole_numbers
                and abs(ratio - round(ratio)) < 1e-6
                and round(ratio) >= (2 if node.op_type in SUMS else 1)
            ):
                plan.groups[group] = replace(grid, scale=float(np.float32(grid.scale * _NUDGE)))
