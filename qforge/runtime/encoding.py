"""An executable as named arrays: JSON for its structure, and each distinct constant once."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from qforge.graph import TensorSpec
from qforge.runtime.compression import compress, decompress
from qforge.runtime.executable import Executable, ShapeGroup, Variant
from qforge.runtime.instructions import Instruction, Memory, Region, Schedule, Sync
from qforge.runtime.kernels import KERNELS
from qforge.runtime.processors import Chain
from qforge.runtime.program import HostPart, Op, Port, Program, Tensor

Arrays = dict[str, np.ndarray]


def encode(executable: Executable) -> Arrays:
    arrays: Arrays = {}

    def store(data: np.ndarray) -> str:
        """Under a name made of its bytes, so that all groups and batch sizes share their weights."""
        content = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        key = hashlib.sha256(content.data).hexdigest()[:32]
        if f"data/{key}" not in arrays and f"packed/{key}" not in arrays:
            packed = np.frombuffer(compress(content), np.uint8) if executable.compressed else content
            arrays.update(
                {f"packed/{key}": packed} if packed.size < content.size else {f"data/{key}": content}
            )
        return key

    def program_fields(program: Program) -> dict[str, Any]:
        host = program.host
        return _graph_fields(program) | {
            "constants": {name: store(data) for name, data in program.constants.items()},
            "host": host
            and {
                "model": store(np.frombuffer(host.model, np.uint8)),
                "inputs": host.inputs,
                "size": len(host.model),
            },
        }

    def variant_fields(variant: Variant, group: ShapeGroup) -> dict[str, Any]:
        return {
            "batch": variant.batch,
            "program": None if variant.program is group.program else program_fields(variant.program),
            "schedule": _schedule_fields(variant.schedule),
            "latency_ms": variant.latency_ms,
        }

    groups = [
        {
            "program": program_fields(group.program),
            "variants": [variant_fields(v, group) for v in group.variants],
        }
        for group in executable.groups
    ]
    fields = {"hardware": executable.hardware, "compressed": executable.compressed, "groups": groups}
    text = json.dumps(fields, allow_nan=False, separators=(",", ":"))
    return arrays | {"structure": np.frombuffer(text.encode(), np.uint8)}


def decode(arrays: Arrays) -> Executable:
    """Raises LookupError, TypeError, ValueError or `zlib.error` on what `encode` did not write."""

    @cache
    def fetch(key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if f"packed/{key}" in arrays:
            return decompress(arrays[f"packed/{key}"].tobytes(), shape, dtype)
        return np.require(arrays[f"data/{key}"].view(dtype), requirements="A").reshape(shape)

    def program(fields: dict[str, Any]) -> Program:
        tensors = {name: Tensor(**_typed(tensor)) for name, tensor in fields["tensors"].items()}
        host = fields["host"]
        decoded = Program(
            inputs=list(map(_port, fields["inputs"])),
            outputs=list(map(_port, fields["outputs"])),
            tensors=tensors,
            constants={
                n: fetch(key, tensors[n].shape, tensors[n].dtype) for n, key in fields["constants"].items()
            },
            ops=[Op(**op | {"inputs": tuple(op["inputs"])}) for op in fields["ops"]],
            layer_outputs=fields["layer_outputs"],
            host=host
            and HostPart(fetch(host["model"], (host["size"],), _dtype("uint8")).tobytes(), host["inputs"]),
        )
        _check_references(decoded)
        return decoded

    def group(fields: dict[str, Any]) -> ShapeGroup:
        single, variants = program(fields["program"]), []
        for variant in fields["variants"]:
            own = single if variant["program"] is None else program(variant["program"])
            variants.append(
                Variant(variant["batch"], own, _schedule(variant["schedule"], own), variant["latency_ms"])
            )
        if min(variant.batch for variant in variants) < 1:
            raise ValueError("a batch size is below 1")
        return ShapeGroup(single, variants)

    fields = json.loads(arrays["structure"].tobytes())
    if not fields["groups"]:
        raise ValueError("it has no shapes")
    return Executable(fields["hardware"], list(map(group, fields["groups"])), fields["compressed"])


def _graph_fields(program: Program) -> dict[str, Any]:
    def typed(item: Tensor | TensorSpec) -> dict[str, Any]:
        return vars(item) | {"dtype": item.dtype.name}

    def port(port: Port) -> dict[str, Any]:
        return {"spec": typed(port.spec), "tensor": port.tensor, "chain": port.chain and port.chain.to_json()}

    return {
        "inputs": list(map(port, program.inputs)),
        "outputs": list(map(port, program.outputs)),
        "tensors": {name: typed(tensor) for name, tensor in program.tensors.items()},
        "ops": list(map(asdict, program.ops)),
        "layer_outputs": program.layer_outputs,
    }


def _schedule_fields(schedule: Schedule) -> dict[str, Any]:
    """Instructions and regions are lists of their fields, in order."""
    type_name = cache(lambda dtype: dtype.name)

    def region(region: Region) -> list[Any]:
        return [*region[:-1], type_name(region.dtype)]

    return vars(schedule) | {
        "instructions": [
            each
            if isinstance(each, Sync)
            else [*each[:2], list(map(region, each.reads)), region(each.write), *each[4:]]
            for each in schedule.instructions
        ],
        "homes": {name: region(home) for name, home in schedule.homes.items()},
    }


@cache
def _dtype(name: str) -> np.dtype:
    if np.dtype(name).kind not in "biuf":
        raise ValueError(f"{name} is not a type of number")
    return np.dtype(name)


def _typed(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"shape": tuple(fields["shape"]), "dtype": np.dtype(fields["dtype"])}


def _port(fields: dict[str, Any]) -> Port:
    chain = None if fields["chain"] is None else Chain.from_json(fields["chain"])
    return Port(TensorSpec(**_typed(fields["spec"])), fields["tensor"], chain)


def _region(fields: list[Any]) -> Region:
    memory, address, shape, strides, dtype = fields
    return Region(Memory(memory), address, tuple(shape), tuple(strides), _dtype(dtype))


def _schedule(fields: dict[str, Any], program: Program) -> Schedule:
    def instruction(fields: list[Any]) -> Instruction | Sync:
        if len(fields) == len(Sync._fields):
            return Sync(*fields)
        engine, kind, reads, write, attributes, op, origin, *traffic = fields
        if kind not in ("copy", *KERNELS) or not 0 <= op < len(program.ops):
            raise ValueError(f"an instruction {kind!r} belongs to no op")
        origin = None if origin is None else tuple(origin)
        return Instruction(
            engine, kind, tuple(map(_region, reads)), _region(write), attributes, op, origin, *traffic
        )

    homes = {name: _region(home) for name, home in fields["homes"].items()}
    if not homes.keys() >= {*program.constants, *program.ends, *(port.tensor for port in program.inputs)}:
        raise ValueError("a tensor has no place in memory")
    sizes = {memory: fields["sizes"][memory] for memory in Memory}
    return Schedule(list(map(instruction, fields["instructions"])), homes, sizes, fields["peak_live_bytes"])


def _check_references(program: Program) -> None:
    written = {*program.constants, *(port.tensor for port in program.inputs)}
    for op in program.ops:
        if op.kind not in KERNELS:
            raise ValueError(f"no op is called {op.kind!r}")
        if op.output not in program.tensors or not written.issuperset(op.inputs):
            raise ValueError(f"the op that writes {op.output!r} uses a tensor that does not exist")
        written.add(op.output)
