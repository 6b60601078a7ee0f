"""The table of lowering rules, and what a rule sees of its node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.graph import FUSED_DOMAIN, attribute, input_at, name_of, shape_of
from qforge.core.limits import Limit
from qforge.core.operands import constant_at
from qforge.core.plan import Edge, Grid, QuantPlan
from qforge.lowering.fixed_point import Result, in_half, real
from qforge.lowering.primitives import Shape, Value

_TYPES = frozenset(
    ir.DataType[name]
    for name in "FLOAT FLOAT16 DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split()  # noqa: SIM905
)


class Method(StrEnum):
    """How an op runs when its inputs are quantized. On float inputs, every op is a float island."""

    INTEGER = "integer"
    TABLE = "table"
    MOVEMENT = "data movement"
    FLOAT = "float island"


@dataclass(frozen=True)
class Site:
    """A node that is being lowered."""

    node: ir.Node
    plan: QuantPlan
    read: Callable[[ir.Value, Grid | None], Value]
    """A tensor as it is stored, or rounded to another grid."""
    unrounded: Callable[[ir.Value], Result]

    def __getitem__(self, index: int) -> Value:
        """An input as the plan has this node read it: codes if it is on a grid."""
        value = self.node.inputs[index]
        assert value is not None
        edge = Edge(name_of(self.node), index)
        found = self.read(value, self.plan.edge_grid(edge))
        return in_half(found) if edge in self.plan.half_edges else found

    def has(self, index: int) -> bool:
        value = input_at(self.node, index)
        return value is not None and 0 not in shape_of(value)

    def inputs(self) -> list[Value]:
        return [self[index] for index, value in enumerate(self.node.inputs) if value is not None]

    def real(self, index: int) -> Value:
        return real(self[index])

    def exact(self, index: int) -> Result:
        """Like `site[index]`, but an accumulator if nothing has rounded the input."""
        value = self.node.inputs[index]
        assert value is not None
        edge = Edge(name_of(self.node), index)
        return (
            self[index] if edge in self.plan.edges or edge in self.plan.half_edges else self.unrounded(value)
        )

    def constant(self, index: int, default: Any = None) -> Any:
        return constant_at(self.node, index, default)

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    @property
    def shape(self) -> Shape:
        """The first output's shape. `dtype` and `grid` are the first output's too."""
        return shape_of(self.node.outputs[0])

    @property
    def dtype(self) -> np.dtype:
        assert self.node.outputs[0].dtype is not None
        return self.node.outputs[0].dtype.numpy()

    @property
    def grid(self) -> Grid | None:
        return self.plan.tensor_grid(name_of(self.node.outputs[0]))


Lower = Callable[[Site], Result | Sequence[Result]]
"""Gives each output's elements in order. The caller reshapes them, and rounds them to the output's grid."""


@dataclass(frozen=True)
class Lowering:
    lower: Lower
    method: Method
    remark: str
    constants: Sequence[int]
    """The inputs that must be known at build time."""
    outputs: int | None
    """How many of the node's outputs it can give; None for all."""
    limit: Limit | None


RULES: dict[str, Lowering] = {}


def rule(
    op_types: str,
    method: Method,
    remark: str = "",
    *,
    constants: Sequence[int] = (),
    outputs: int | None = 1,
    limit: Limit | None = None,
) -> Callable[[Lower], Lower]:
    """Registers a function as the lowering of the space-separated `op_types`."""

    def register(lower: Lower) -> Lower:
        RULES.update(
            dict.fromkeys(op_types.split(), Lowering(lower, method, remark, constants, outputs, limit))
        )
        return lower

    return register


def why_unsupported(node: ir.Node) -> str | None:
    """Why the node cannot be lowered, or None if it can."""
    found = RULES.get(node.op_type) if node.domain in ("", FUSED_DOMAIN) else None
    if found is None:
        return f"the integer simulator has no {node.op_type}"
    for index in found.constants:
        if (value := input_at(node, index)) is not None and value.const_value is None:
            return f"its input {value.name!r} must be a constant"
    for value in node.outputs[found.outputs or len(node.outputs) :]:
        if value.uses() or value.is_graph_output():
            return f"its optional output {value.name!r} is not supported"
    for value in filter(None, (*node.inputs, *node.outputs[: found.outputs])):
        if value.dtype not in _TYPES:
            return f"{value.name!r} has the type {value.dtype}, which is not supported"
        if value.shape is None or not value.shape.is_static():
            return f"the shape of {value.name!r} depends on the data"
    return found.limit.text if found.limit and found.limit.broken_by(node) else None


def lowering_methods() -> dict[str, str]:
    """For the operator page: how each op type runs."""
    return {
        op_type: f"{found.method} ({found.remark})" if found.remark else str(found.method)
        for op_type, found in sorted(RULES.items())
    }
