"""Unrolling LSTM, GRU and RNN into FullyConnected and element-wise ops.

Every tensor of a time step is [1, batch, width]. None stands for zeros, so that a first step from an empty
state makes no tensors that are always zero, which could not be given a scale.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qforge.core.editing import Editor, integers
from qforge.core.errors import UserError
from qforge.core.graph import attribute, constant_of, input_at, shape_of
from qforge.core.origins import describe
from qforge.core.rewriting import Replacement, rule

MOST_STEPS = 2048

_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], ()),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}
_WEIGHTS, _RECURRENCE, _BIAS, _LENGTHS, _INITIAL_STATE, _PEEPHOLES = 1, 2, 3, 4, 5, 7

_Tensor = ir.Value | None
_Activation = tuple[str, dict[str, Any]]


@rule("LSTM", "GRU", "RNN")
def unroll_recurrent(node: ir.Node, edit: Editor) -> Replacement:
    """Applies if the weights are constant and each activation is also an ONNX op."""
    direction = attribute(node, "direction", "forward")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = _activations(node, len(backwards))
    parameters = [input_at(node, index) for index in (_WEIGHTS, _RECURRENCE, _BIAS, _PEEPHOLES)]
    if activations is None or any(value and value.const_value is None for value in parameters):
        return None
    batch_first = attribute(node, "layout", 0)
    swap = [1, 0, 2] if batch_first else [0, 1, 2]
    assert node.inputs[0] is not None
    x = edit.transpose(node.inputs[0], swap)
    steps = shape_of(x)[0]
    if steps > MOST_STEPS:
        raise UserError(
            f"Node {describe(node)} runs {steps} steps, and at most {MOST_STEPS} can be unrolled. "
            "Set a shorter sequence with input_shapes, and carry the state from call to call."
        )
    cell_type = {"LSTM": _LstmCell, "GRU": _GruCell, "RNN": _Cell}[node.op_type]
    initial = [_initial_state(node, index, swap, len(backwards), edit) for index in range(cell_type.states)]
    running = _still_running(node, steps, edit)

    sequences, finals = [], []
    for index, is_backward in enumerate(backwards):
        cell = cell_type(node, index, activations[index], edit)
        sequence, final = cell.run(x, [state[index] for state in initial], running, is_backward)
        sequences.append(edit.op("Unsqueeze", sequence, integers([1])))
        finals.append(final)
    y = edit.transpose(_join(sequences, 1, edit), [2, 0, 1, 3] if batch_first else [0, 1, 2, 3])
    return [y, *(edit.transpose(_join(parts, 0, edit), swap) for parts in zip(*finals, strict=True))]


def _activations(node: ir.Node, directions: int) -> list[list[_Activation]] | None:
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    spelling = {name.lower(): name for name in _ACTIVATION_PARAMETERS}
    names = [spelling.get(name.lower(), "") for name in attribute(node, "activations", defaults * directions)]
    if not all(names) or len(names) < len(defaults) * directions:
        return None
    given = {key: iter(attribute(node, f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = [(name, {key: next(given[key], None) for key in _ACTIVATION_PARAMETERS[name]}) for name in names]
    return [found[index * len(defaults) : (index + 1) * len(defaults)] for index in range(directions)]


def _initial_state(
    node: ir.Node, index: int, swap: list[int], directions: int, edit: Editor
) -> Sequence[_Tensor]:
    state = input_at(node, _INITIAL_STATE + index)
    data = constant_of(state)
    if state is None or (data is not None and not data.any()):
        return [None] * directions
    if data is not None:
        return [edit.constant(part[None]) for part in data.transpose(swap)]
    return _split(edit.transpose(state, swap), directions, 0, edit)


def _still_running(node: ir.Node, steps: int, edit: Editor) -> Sequence[_Tensor]:
    """For each step, which sequences of the batch reach it; None where all do."""
    lengths = input_at(node, _LENGTHS)
    data = constant_of(lengths)
    if lengths is None or (data is not None and (data >= steps).all()):
        return [None] * steps
    column = edit.reshape(lengths, [1, -1, 1])
    return [edit.op("Greater", column, np.array([step], np.int32)) for step in range(steps)]


def _split(x: ir.Value, parts: int, axis: int, edit: Editor) -> Sequence[ir.Value]:
    return [x] if parts == 1 else edit.node("Split", [x], {"axis": axis, "num_outputs": parts}, parts)


def _join(parts: Sequence[ir.Value], axis: int, edit: Editor) -> ir.Value:
    return parts[0] if len(parts) == 1 else edit.op("Concat", *parts, axis=axis)


class _Cell:
    """One direction of a plain RNN, and what the gated cells share with it."""

    states = 1

    def __init__(self, node: ir.Node, direction: int, activations: list[_Activation], edit: Editor) -> None:
        self.node, self.direction, self.activations, self.edit = node, direction, activations, edit
        rows, self.width = shape_of(node.inputs[_RECURRENCE])[1:]
        self.input_bias, self.state_bias = np.split(self.parameter(_BIAS, 2 * rows), 2)
        self.prepare(self.parameter(_RECURRENCE))

    def prepare(self, recurrence: np.ndarray) -> None:
        """Makes the constants that all steps share."""
        self.recurrence = self.edit.constant(recurrence, like=self.node.inputs[_RECURRENCE])
        self.input_bias = self.input_bias + self.state_bias

    def step(self, projected: ir.Value, state: Sequence[_Tensor]) -> list[ir.Value]:
        return [self.activate(0, self.add(projected, self.linear(state[0], self.recurrence)))]

    def run(
        self, x: ir.Value, state: Sequence[_Tensor], running: Sequence[_Tensor], backward: bool
    ) -> tuple[ir.Value, list[ir.Value]]:
        """The outputs of all steps, and the last state."""
        edit, zero = self.edit, np.zeros(1, np.float32)
        weights = edit.constant(self.parameter(_WEIGHTS), like=self.node.inputs[_WEIGHTS])
        bias = edit.constant(self.input_bias, like=input_at(self.node, _BIAS))
        projected = _split(edit.op("FullyConnected", x, weights, bias, like=self.node), len(running), 0, edit)
        order = slice(None, None, -1 if backward else 1)
        outputs = []
        for step_input, mask in list(zip(projected, running, strict=True))[order]:
            updated = self.step(step_input, state)
            outputs.append(updated[0] if mask is None else edit.op("Where", mask, updated[0], zero))
            if mask is not None:
                updated = [
                    edit.op("Where", mask, new, old or zero) for new, old in zip(updated, state, strict=True)
                ]
            state = updated
        return _join(outputs[order], 0, edit), updated

    def parameter(self, index: int, size_if_absent: int = 0) -> np.ndarray:
        data = constant_of(input_at(self.node, index))
        return np.zeros(size_if_absent, np.float32) if data is None else data[self.direction]

    def linear(self, x: _Tensor, weights: ir.Value, bias: _Tensor = None) -> _Tensor:
        if x is None:
            return bias
        if x.const_value is not None:  # a learned initial state; the constant folder knows only standard ops
            return self.add(self.edit.op("MatMul", x, self.edit.transpose(weights, [1, 0])), bias)
        return self.edit.op("FullyConnected", x, weights, bias)

    def add(self, a: ir.Value, b: _Tensor) -> ir.Value:
        return a if b is None else self.edit.op("Add", a, b)

    def multiply(self, a: _Tensor, b: _Tensor) -> _Tensor:
        return None if a is None or b is None else self.edit.op("Mul", a, b)

    def activate(self, which: int, x: ir.Value, *, clipped: bool = True) -> ir.Value:
        if clipped and (limit := attribute(self.node, "clip")) is not None:
            x = self.edit.op("Clip", x, np.array(-limit, np.float32), np.array(limit, np.float32))
        op_type, attributes = self.activations[which]
        return self.edit.op(op_type, x, **attributes)

    def complement(self, gate: ir.Value) -> ir.Value:
        return self.edit.op("Sub", np.ones(1, np.float32), gate)


class _LstmCell(_Cell):
    states = 2

    def prepare(self, recurrence: np.ndarray) -> None:
        super().prepare(recurrence)
        peepholes = np.split(self.parameter(_PEEPHOLES, 3 * self.width), 3)
        self.peepholes = [self.edit.constant(weights) if weights.any() else None for weights in peepholes]

    def step(self, projected: ir.Value, state: Sequence[_Tensor]) -> list[ir.Value]:
        hidden, memory = state
        gates = self.add(projected, self.linear(hidden, self.recurrence))
        to_input, to_output, to_forget, to_candidate = _split(gates, 4, 2, self.edit)
        peep_input, peep_output, peep_forget = self.peepholes

        admit = self.activate(0, self.add(to_input, self.multiply(peep_input, memory)))
        if attribute(self.node, "input_forget", 0):
            keep = self.complement(admit)
        else:
            keep = self.activate(0, self.add(to_forget, self.multiply(peep_forget, memory)))
        admitted = self.edit.op("Mul", admit, self.activate(1, to_candidate))
        memory = self.add(admitted, self.multiply(keep, memory))
        emit = self.activate(0, self.add(to_output, self.multiply(peep_output, memory)))
        return [self.edit.op("Mul", emit, self.activate(2, memory, clipped=False)), memory]


class _GruCell(_Cell):
    def prepare(self, recurrence: np.ndarray) -> None:
        gates = 2 * self.width
        self.gate_recurrence = self.edit.constant(recurrence[:gates], like=self.node.inputs[_RECURRENCE])
        self.candidate_recurrence = self.edit.constant(recurrence[gates:])
        self.candidate_bias = None
        self.resets_last = attribute(self.node, "linear_before_reset", 0)
        merged = self.input_bias + self.state_bias
        if self.resets_last and self.state_bias[gates:].any():  # the reset gate scales this part
            self.candidate_bias = self.edit.constant(self.state_bias[gates:])
            merged[gates:] = self.input_bias[gates:]
        self.input_bias = merged

    def step(self, projected: ir.Value, state: Sequence[_Tensor]) -> list[ir.Value]:
        (hidden,) = state
        sizes = integers([2 * self.width, self.width])
        to_gates, to_candidate = self.edit.node("Split", [projected, sizes], {"axis": 2}, 2)
        gates = self.activate(0, self.add(to_gates, self.linear(hidden, self.gate_recurrence)))
        keep, reset = _split(gates, 2, 2, self.edit)
        if self.resets_last:
            recalled = self.multiply(
                reset, self.linear(hidden, self.candidate_recurrence, self.candidate_bias)
            )
        else:
            recalled = self.linear(self.multiply(reset, hidden), self.candidate_recurrence)
        candidate = self.activate(1, self.add(to_candidate, recalled))
        return [self.add(self.edit.op("Mul", self.complement(keep), candidate), self.multiply(keep, hidden))]
