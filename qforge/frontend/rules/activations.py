"""Recognising activations that an exporter wrote out in arithmetic.

Exporters order and group the same formula in many ways. So instead of matching each spelling, we take a small
element-wise subgraph of one tensor, evaluate it at many points, and compare it with the known activations.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, made_by
from qforge.core.graph import attribute, constant_of, shape_of
from qforge.core.rewriting import Replacement, rule

_LARGEST_SUBGRAPH = 12
_TOLERANCE = 5e-4  # of max(|y|, 1): allows for constants rounded to FP16
_FAR = np.geomspace(10, 1e6, 11)  # shows a clipped tail
_GRID = np.concatenate([-_FAR, np.linspace(-8, 8, 129), _FAR])

_erf = np.vectorize(math.erf)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _hard_sigmoid(node: ir.Node, x: np.ndarray) -> np.ndarray:
    return np.clip(attribute(node, "alpha", 0.2) * x + attribute(node, "beta", 0.5), 0, 1)


_ELEMENT_WISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": lambda node, a, b: a + b,
    "Sub": lambda node, a, b: a - b,
    "Mul": lambda node, a, b: a * b,
    "Div": lambda node, a, b: a / b,
    "Pow": lambda node, a, b: a**b,
    "Neg": lambda node, x: -x,
    "Exp": lambda node, x: np.exp(x),
    "Erf": lambda node, x: _erf(x),
    "Tanh": lambda node, x: np.tanh(x),
    "Sigmoid": lambda node, x: _sigmoid(x),
    "Softplus": lambda node, x: np.logaddexp(x, 0),
    "HardSigmoid": _hard_sigmoid,
    "Clip": lambda node, x, low=None, high=np.inf: np.clip(x, low, high),
}

_CURVES: list[tuple[str, dict[str, Any], np.ndarray]] = [
    ("Silu", {}, _GRID * _sigmoid(_GRID)),
    ("HardSwish", {}, _GRID * np.clip(_GRID / 6 + 0.5, 0, 1)),
    ("HardSigmoid", {"alpha": 1 / 6, "beta": 0.5}, np.clip(_GRID / 6 + 0.5, 0, 1)),
    ("Mish", {}, _GRID * np.tanh(np.logaddexp(_GRID, 0))),
    ("Gelu", {"approximate": "none"}, _GRID / 2 * (1 + _erf(_GRID / math.sqrt(2)))),
    (
        "Gelu",
        {"approximate": "tanh"},
        _GRID / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_GRID + 0.044715 * _GRID**3))),
    ),
]


@rule("Mul", "Div", "Add")
def fuse_activation(node: ir.Node, edit: Editor) -> Replacement:
    """Only the inner tensors must have no other reader; the input and the result may have many."""
    if node.outputs[0].dtype != ir.DataType.FLOAT or not _is_element_wise(node):
        return None
    subgraph = [node]  # readers before what they read
    while len(subgraph) < _LARGEST_SUBGRAPH:
        inner = next(filter(None, (_inner_node(value, subgraph) for value in _sources(subgraph))), None)
        if inner is None:
            break
        subgraph.append(inner)
        sources = _sources(subgraph)
        if len(sources) == 1 and shape_of(x := sources[0]) == shape_of(node.outputs[0]):
            drawn = _evaluate(subgraph, x)
            errors = [np.max(np.abs(drawn - curve) / np.maximum(np.abs(curve), 1)) for *_, curve in _CURVES]
            if np.min(errors) <= _TOLERANCE:
                op_type, attributes, _ = _CURVES[np.argmin(errors)]
                return edit.op(op_type, x, **attributes)
    return None


def _is_element_wise(node: ir.Node) -> bool:
    return all(data is None or data.size == 1 for data in map(constant_of, node.inputs))


def _sources(subgraph: list[ir.Node]) -> list[ir.Value]:
    read = dict.fromkeys(value for node in subgraph for value in node.inputs)
    return [
        value for value in read if value and value.const_value is None and value.producer() not in subgraph
    ]


def _inner_node(value: ir.Value, subgraph: list[ir.Node]) -> ir.Node | None:
    """The tensor's producer, if it can join the subgraph."""
    node = made_by(value, *_ELEMENT_WISE)
    if node is None or value.is_graph_output() or not _is_element_wise(node):
        return None
    return node if all(reader in subgraph for reader in value.consumers()) else None


def _evaluate(subgraph: list[ir.Node], x: ir.Value) -> np.ndarray:
    known: dict[ir.Value | None, np.ndarray] = {x: _GRID}
    with np.errstate(all="ignore"):
        for node in reversed(subgraph):
            operands = [
                known.get(v) if (data := constant_of(v)) is None else data.ravel() for v in node.inputs
            ]
            known[node.outputs[0]] = _ELEMENT_WISE[node.op_type](node, *operands)
    return known[subgraph[0].outputs[0]]
