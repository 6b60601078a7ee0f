"""Batching an integer graph: every computed tensor gets a new first axis, so samples never mix.

That serves any model, even one with its batch size baked into Reshapes and constants.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

from qforge.runtime.instructions import dense_strides
from qforge.runtime.program import Op, Port, Program

Shape = tuple[int, ...]


def batched(program: Program, count: int) -> Program:
    """Computes `count` samples at once. It has no processors, and `program` may have no host part."""
    assert program.host is None
    batcher = _Batcher(program, count)
    for op in program.ops:
        batcher.add(op)

    def port(single: Port) -> Port:
        assert single.tensor is not None
        return Port(replace(single.spec, shape=(count, *single.spec.shape)), batcher.spread(single.tensor))

    inputs, outputs = list(map(port, program.inputs)), list(map(port, program.outputs))
    return replace(program, inputs=inputs, outputs=outputs, tensors=batcher.tensors, ops=batcher.ops)


class _Batcher:
    def __init__(self, program: Program, count: int) -> None:
        self._single, self._constants, self._count = program.tensors, program.constants, count
        self.tensors = {
            name: tensor if name in program.constants else replace(tensor, shape=(count, *tensor.shape))
            for name, tensor in program.tensors.items()
        }
        self.ops: list[Op] = []
        self._node = ""
        self._serials = itertools.count(1)

    def add(self, op: Op) -> None:
        self._node = op.node
        first, out = self._single[op.inputs[0]].shape, self._single[op.output].shape
        varying = [index for index, name in enumerate(op.inputs) if name not in self._constants]
        inputs, attributes = op.inputs, op.attributes
        if op.kind in ("map", "requantize", "matmul"):
            inputs = tuple(self._at_rank(name, len(out)) for name in inputs)
        elif op.kind == "strided":
            attributes = attributes | {"strides": [math.prod(first), *attributes["strides"]]}
        elif op.kind in ("concat", "reduce", "scan", "rank") or (op.kind == "take" and varying == [0]):
            inputs = tuple(map(self.spread, inputs)) if op.kind == "concat" else inputs
            attributes = attributes | {"axis": attributes["axis"] % len(first) + 1}
        elif op.kind in ("conv", "pool") and varying == [0]:  # these have a batch axis of their own
            images = self._emit("view", inputs[:1], (self._count * first[0], *first[1:]))
            shape = (self._count * out[0], *out[1:])
            result = self._emit(op.kind, (images, *inputs[1:]), shape, like=op.output, **attributes)
            op, inputs, attributes = replace(op, kind="view"), (result,), {}
        elif (op.kind, varying) in (("view", [0]), ("lookup", [0])):
            pass
        elif (op.kind, varying, attributes.get("axis")) != ("take", [1], 0):
            inputs = tuple(self._for_one_sample(op, sample) for sample in range(self._count))
            op, attributes = replace(op, kind="concat"), {"axis": 0}
        self.ops.append(replace(op, inputs=inputs, attributes=attributes))

    def spread(self, name: str) -> str:
        """A constant, repeated for each sample."""
        if name not in self._constants:
            return name
        shape = self._single[name].shape
        return self._emit(
            "strided", (name,), (self._count, *shape), start=0, strides=[0, *dense_strides(shape)]
        )

    def _at_rank(self, name: str, rank: int) -> str:
        """Adds axes of length 1, so that the batch axis lines up when the tensor is broadcast."""
        shape = self._single[name].shape
        if name in self._constants or len(shape) == rank:
            return name
        return self._emit("view", (name,), (self._count, *(1,) * (rank - len(shape)), *shape))

    def _for_one_sample(self, op: Op, sample: int) -> str:
        def own(name: str) -> str:
            if name in self._constants:
                return name
            shape = self._single[name].shape
            return self._emit(
                "strided", (name,), shape, start=sample * math.prod(shape), strides=list(dense_strides(shape))
            )

        shape = self._single[op.output].shape
        result = self._emit(op.kind, tuple(map(own, op.inputs)), shape, like=op.output, **op.attributes)
        return self._emit("view", (result,), (1, *shape))

    def _emit(
        self, kind: str, inputs: tuple[str, ...], shape: Shape, like: str = "", **attributes: Any
    ) -> str:
        names = (f"{self._node}#batch{serial}" for serial in self._serials)
        name = next(name for name in names if name not in self.tensors)
        self.tensors[name] = replace(self.tensors[like or inputs[0]], shape=shape)
        self.ops.append(Op(kind, inputs, name, attributes, self._node))
        return name
