"""Which values of a tensor need no codes, because the activation function that reads it is flat there."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from qforge.core.graph import attribute, name_of, on_cpu
from qforge.core.op_traits import REARRANGES
from qforge.core.plan import QuantPlan

Span = tuple[float, float]
ScaleOf = Callable[[ir.Value], float]
"""The scale at which a tensor is written, or 0 if it is not rounded."""

EVERYTHING = -math.inf, math.inf
_DISTANCES = np.linspace(0, 24, 97)
_TAILS = {  # how far each function still is from its limit, at each of those distances below zero
    "Sigmoid": 1 / (1 + np.exp(_DISTANCES)),
    "Tanh": 2 / (1 + np.exp(2 * _DISTANCES)),
    "Silu": _DISTANCES / (1 + np.exp(_DISTANCES)),
    "Mish": _DISTANCES * np.tanh(np.log1p(np.exp(-_DISTANCES))),
    "Gelu": np.array([x * math.erfc(x / 2**0.5) / 2 for x in _DISTANCES]),
    "HardSwish": _DISTANCES * (0.5 - _DISTANCES / 6).clip(0),
    "Relu": np.zeros_like(_DISTANCES),
}
_FLAT_ABOVE_TOO = {"Sigmoid", "Tanh"}


def span_that_matters(tensors: Sequence[ir.Value], scale_of: ScaleOf) -> Span:
    """Clipping these tensors to it moves no result of their readers by more than a quarter of a code."""
    if any(value.is_graph_output() for value in tensors):
        return EVERYTHING
    spans = [_span_for(node, scale_of) for value in tensors for node in value.consumers()] or [EVERYTHING]
    return min(low for low, _ in spans), max(high for _, high in spans)


def span_in_plan(tensor: ir.Value, plan: QuantPlan) -> Span:
    """The same for one tensor, once the plan has its scales."""
    return span_that_matters([tensor], lambda v: grid.scale if (grid := plan.tensor_grid(name_of(v))) else 0)


def _span_for(reader: ir.Node, scale_of: ScaleOf) -> Span:
    if on_cpu(reader):
        return EVERYTHING
    if reader.op_type in REARRANGES:
        return span_that_matters(reader.outputs, scale_of)
    if reader.op_type == "HardSigmoid" and (slope := attribute(reader, "alpha", 0.2)) > 0:
        offset = attribute(reader, "beta", 0.5)
        return min(-offset / slope, 0), max((1 - offset) / slope, 0)
    if reader.op_type not in _TAILS:
        return EVERYTHING
    shows = np.flatnonzero(_TAILS[reader.op_type] > scale_of(reader.outputs[0]) / 4)
    reach = float(np.append(_DISTANCES, math.inf)[shows.max(initial=-1) + 1])
    return -reach, reach if reader.op_type in _FLAT_ABOVE_TOO else math.inf
