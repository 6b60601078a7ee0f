"""An executable as named arrays: JSON for its structure, and each distinct constant once."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np

from qforge.core.graph import TensorSpec
from qforge.runtime.compression import compress
from qforge.runtime.executable import Executable, ShapeGroup, Variant
from qforge.runtime.instructions import Region, Schedule, Sync
from qforge.runtime.program import Port, Program, Tensor

Arrays = dict[str, np.ndarray]


def encode(executable: Executable) -> Arrays:
    arrays: Arrays = {}

    def store(data: np.ndarray) -> str:
        """Names it by a hash of its bytes, so that all groups and batch sizes share their weights."""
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
