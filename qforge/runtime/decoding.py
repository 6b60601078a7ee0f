"""The reverse of `qforge.runtime.encoding`, for a file that anyone may have written.

Every type, name and address is checked here. Operands that do not suit their primitive are caught when it
runs.
"""

import json
import math
import re
from functools import cache
from typing import Any, TypeVar

import numpy as np

from qforge.core.graph import TensorSpec
from qforge.runtime.compression import decompress
from qforge.runtime.encoding import Arrays
from qforge.runtime.executable import Executable, ShapeGroup, Variant
from qforge.runtime.instructions import TRANSFER, Instruction, Memory, Region, Schedule, Sync
from qforge.runtime.kernels import KERNELS
from qforge.runtime.processors import Chain, Pad
from qforge.runtime.program import HostPart, Op, Port, Program, Tensor

_T = TypeVar("_T")
Fields = dict[str, Any]

_ENGINE = re.compile(f"{TRANSFER}|(matrix|vector)[0-9]{{1,4}}")
_LARGEST = 2**62
_LARGEST_BATCH = 2**16
_SPARE_BYTES = 64 << 20  # a scheduler may set aside a buffer that it then has no use for


def decode(arrays: Arrays) -> Executable:
    """Raises ValueError, or another of Python's own errors, on what `encode` cannot have written."""
    fields, constants = json.loads(arrays["structure"].tobytes()), _Constants(arrays)
    groups = [_group(group, constants) for group in fields["groups"]]
    if not groups:
        raise ValueError("it has no shapes")
    return Executable(_of(str, fields["hardware"]), groups, _of(bool, fields["compressed"]))


class _Constants:
    """Unpacks each constant once, however many programs share it."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.fetch = cache(self._fetch)

    def _fetch(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if f"packed/{key}" in self._arrays:
            return decompress(self._arrays[f"packed/{key}"].tobytes(), shape, dtype)
        return np.require(self._arrays[f"data/{key}"].view(dtype), requirements="A").reshape(shape)


def _group(fields: Fields, constants: _Constants) -> ShapeGroup:
    single, variants = _program(fields["program"], constants), []
    for each in fields["variants"]:
        own = single if each["program"] is None else _program(each["program"], constants)
        batch = _whole(each["batch"], 1, _LARGEST_BATCH)
        for one, many in zip(single.inputs, own.inputs, strict=True):
            if math.prod(many.spec.shape) != batch * math.prod(one.spec.shape):
                raise ValueError(f"the input {one.spec.name!r} does not hold a batch of {batch}")
        variants.append(Variant(batch, own, _schedule(each["schedule"], own), float(each["latency_ms"])))
    if not variants:
        raise ValueError("it has no instructions")
    return ShapeGroup(single, variants)


def _program(fields: Fields, constants: _Constants) -> Program:
    tensors = {name: _tensor(**tensor) for name, tensor in fields["tensors"].items()}
    host = None
    if fields["host"] is not None:
        model = constants.fetch(fields["host"]["model"], (_whole(fields["host"]["size"]),), _dtype("uint8"))
        host = HostPart(model.tobytes(), _of(dict, fields["host"]["inputs"]))
    program = Program(
        inputs=[_port(**port) for port in fields["inputs"]],
        outputs=[_port(**port) for port in fields["outputs"]],
        tensors=tensors,
        constants={
            name: constants.fetch(key, tensors[name].shape, tensors[name].dtype)
            for name, key in fields["constants"].items()
        },
        ops=[_op(**op) for op in fields["ops"]],
        layer_outputs=_of(list, fields["layer_outputs"]),
        host=host,
    )
    _check_references(program)
    return program


def _tensor(shape: Any, dtype: str, scale: Any, zero_point: Any) -> Tensor:
    scale = None if scale is None else float(scale)
    return Tensor(tuple(map(_whole, shape)), _dtype(dtype), scale, _whole(zero_point, -_LARGEST))


def _port(spec: Fields, tensor: str | None, chain: Fields | None) -> Port:
    inner = TensorSpec(spec["name"], tuple(spec["shape"]), np.dtype(_of(str, spec["dtype"])))
    port = Port(inner, tensor, None if chain is None else Chain.from_json(chain))
    sizes = [_whole(size, -1 if tensor is None else 0) for size in (*inner.shape, *port.outer.shape)]
    if _of(str, inner.name) != port.outer.name:
        raise ValueError(f"the processors of {inner.name!r} are another tensor's")
    for step in port.chain.steps if port.chain else ():
        if isinstance(step, Pad) and max(step.amounts) > max(sizes):
            raise ValueError(f"the padding of {inner.name!r} is larger than the tensor")
    return port


def _op(kind: str, inputs: Any, output: str, attributes: Any, node: Any) -> Op:
    if kind not in KERNELS:
        raise ValueError(f"no op is called {kind!r}")
    return Op(kind, tuple(inputs), output, _attributes(attributes), _of(str, node))


def _check_references(program: Program) -> None:
    for port in program.inputs:
        tensor = program.tensors[_of(str, port.tensor)]
        if (tensor.shape, tensor.dtype) != (port.spec.shape, port.spec.dtype):
            raise ValueError(f"the input {port.spec.name!r} differs from the tensor that holds it")
    written = {*program.constants, *(port.tensor for port in program.inputs)}
    for op in program.ops:
        if op.output not in program.tensors or not written.issuperset(op.inputs):
            raise ValueError(f"the op that writes {op.output!r} uses a tensor that does not exist")
        written.add(op.output)
    if not written.issuperset([*program.ends, *program.layer_outputs]):
        raise ValueError("nothing writes one of its outputs")


def _schedule(fields: Fields, program: Program) -> Schedule:
    regions = _Regions({memory: _whole(fields["sizes"][memory]) for memory in Memory}, program)
    homes = {name: regions.decode(*home) for name, home in fields["homes"].items()}
    if not homes.keys() >= {*program.constants, *program.ends, *(port.tensor for port in program.inputs)}:
        raise ValueError("a tensor has no place in memory")
    instructions = [
        _sync(*each) if len(each) == len(Sync._fields) else _instruction(each, regions, program)
        for each in fields["instructions"]
    ]
    regions.check_memories_are_used()
    return Schedule(instructions, homes, regions.sizes, _whole(fields["peak_live_bytes"]))


class _Regions:
    """Checks that each region fits its memory, and that no memory is far larger than its regions need."""

    def __init__(self, sizes: dict[Memory, int], program: Program) -> None:
        self.sizes = sizes
        self._used = dict.fromkeys(sizes, 0)
        # A stride of 0 lets any number of elements fit any memory.
        self._most_elements = max(*sizes.values(), *(math.prod(t.shape) for t in program.tensors.values()))
        self._checked = cache(self._check)

    def decode(self, memory: str, address: int, shape: list[int], strides: list[int], dtype: str) -> Region:
        return self._checked(memory, address, tuple(shape), tuple(strides), dtype)

    def check_memories_are_used(self) -> None:
        for memory, size in self.sizes.items():
            if size > 2 * self._used[memory] + _SPARE_BYTES:
                raise ValueError(f"it asks for {size:,} bytes of {memory}, and uses {self._used[memory]:,}")

    def _check(self, memory: str, address: int, shape: Any, strides: Any, dtype: str) -> Region:
        strides = tuple(_whole(stride, -_LARGEST) for stride in strides)
        region = Region(Memory(memory), _whole(address), tuple(map(_whole, shape)), strides, _dtype(dtype))
        start, end = region.span
        if start < 0 or end > self.sizes[region.memory] or region.size > self._most_elements:
            raise ValueError(f"{region} reaches outside its memory")
        self._used[region.memory] = max(self._used[region.memory], end)
        return region


def _sync(engine: str, on: str, finished: Any) -> Sync:
    return Sync(_engine(engine), _engine(on), _whole(finished))


def _instruction(fields: list[Any], regions: _Regions, program: Program) -> Instruction:
    engine, kind, reads, write, attributes, op, origin, ddr_bytes, bandwidth_limit = fields
    if kind != "copy" and kind not in KERNELS:
        raise ValueError(f"no instruction is called {kind!r}")
    return Instruction(
        _engine(engine),
        kind,
        tuple(regions.decode(*region) for region in reads),
        regions.decode(*write),
        _attributes(attributes),
        _whole(op, 0, len(program.ops) - 1),
        None if origin is None else tuple(map(_whole, origin)),
        _whole(ddr_bytes),
        float(bandwidth_limit),
    )


def _attributes(attributes: Any) -> Fields:
    """Attributes are printed unescaped, so none may hold a line break or the like."""
    for text in (*attributes, *(value for value in attributes.values() if isinstance(value, str))):
        if not text.isidentifier():
            raise ValueError(f"no attribute can be {text[:60]!r}")
    return attributes


@cache
def _engine(name: str) -> str:
    if not _ENGINE.fullmatch(name):
        raise ValueError(f"no engine is called {name[:60]!r}")
    return name


@cache
def _dtype(name: str) -> np.dtype:
    if np.dtype(_of(str, name)).kind not in "biuf":
        raise ValueError(f"{name} is not a type of number")
    return np.dtype(name)


def _whole(number: Any, lowest: int = 0, highest: int = _LARGEST) -> int:
    if not lowest <= _of(int, number) <= highest:
        raise ValueError(f"{str(number)[:30]} is not from {lowest} to {highest}")
    return number


def _of(kind: type[_T], value: Any) -> _T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
