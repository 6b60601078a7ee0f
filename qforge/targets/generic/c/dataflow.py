"""A program and its processors as one graph of values, from what the caller passes to what it receives."""

from dataclasses import dataclass

import numpy as np

from qforge.lowering.primitives import Value, cast, constant, strides_of, upstream, view
from qforge.runtime.program import Op, Program
from qforge.targets.generic.c.processors import processed


@dataclass(frozen=True)
class Dataflow:
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    """Each is computed by an op of its own, though perhaps under a view."""
    ops: list[Value]
    """In order of execution."""
    nodes: dict[Value, str]
    """The ONNX node that an op is a part of, if any."""


def dataflow_of(program: Program) -> Dataflow:
    values = {name: constant(data) for name, data in program.constants.items()}
    inputs = {}
    for port in program.inputs:
        assert port.tensor is not None
        given = inputs[port.outer.name] = Value(port.outer.shape, port.outer.dtype)
        if given.dtype == bool:  # any byte but 0 is true
            given = cast(Value(given.shape, np.dtype(np.uint8), kind="view", inputs=(given,)), bool)
        values[port.tensor] = processed(given, port.chain)
    nodes = {}
    for op in program.ops:
        values[op.output] = _value_of(op, program, [values[name] for name in op.inputs])
        nodes[values[op.output]] = op.node

    outputs = {
        p.outer.name: processed(values[p.tensor], p.chain) for p in program.outputs if p.tensor is not None
    }
    if program.host:
        outputs |= {
            name: values[tensor] for name, tensor in program.host.inputs.items() if name not in outputs
        }
    claimed: set[Value] = set()
    for name, value in outputs.items():
        if storage_of(value).kind is None or storage_of(value) in claimed:
            outputs[name] = _copy(value)
        claimed.add(storage_of(outputs[name]))
    return Dataflow(inputs, outputs, [each for each in upstream(outputs.values()) if each.kind], nodes)


def storage_of(value: Value) -> Value:
    """The value whose memory it is in."""
    while value.kind == "view":
        value = value.inputs[0]
    return value


def _value_of(op: Op, program: Program, inputs: list[Value]) -> Value:
    out, attributes = program.tensors[op.output], op.attributes
    if op.kind == "view":
        return view(inputs[0], out.shape)
    if op.kind == "requantize":
        divisor = inputs[1].data
        is_shift = divisor is not None and bool(np.all((divisor > 1) & (divisor & (divisor - 1) == 0)))
        if divisor is not None and is_shift:
            inputs[1] = constant(np.frexp(divisor)[1] - 1, np.uint8)
        attributes = attributes | {"zero_point": out.zero_point, "is_shift": is_shift}
    return Value(out.shape, out.dtype, kind=op.kind, inputs=tuple(inputs), attributes=attributes)


def _copy(x: Value) -> Value:
    in_order = {"start": 0, "strides": strides_of(x.shape)}
    return Value(x.shape, x.dtype, kind="strided", inputs=(x,), attributes=in_order)
