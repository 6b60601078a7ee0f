"""The plan on disk: one safetensors file, with the grids as JSON in its header."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from qforge.core.errors import UserError
from qforge.core.files import replacing
from qforge.core.plan import FP32_MANTISSA, Datapath, Edge, Grid, IntType, LayerWeights, QuantPlan

FORMAT_VERSION = 1
_HEADER_KEY = "qforge.plan"
_CHECKSUM = "sha256"
_ARRAYS = ("codes", "scale", "zero_point", "bias")
_FP32 = np.finfo(np.float32)
_DAMAGED = (
    OSError,
    SafetensorError,
    AttributeError,
    KeyError,
    TypeError,
    ValueError,
    OverflowError,
    RecursionError,
)


def save_plan(plan: QuantPlan, path: Path) -> None:
    header = {
        "format_version": FORMAT_VERSION,
        "groups": {name: asdict(grid) for name, grid in plan.groups.items()},
        "tensors": plan.tensors,
        "edges": [[*edge, group] for edge, group in plan.edges.items()],
        "half_tensors": sorted(plan.half_tensors),
        "half_edges": sorted(plan.half_edges),
        "datapath": asdict(plan.datapath),
        "weights": {
            node: {"dtype": asdict(layer.dtype), "axis": layer.axis, "integer_bias": layer.integer_bias}
            for node, layer in plan.weights.items()
        },
    }
    arrays = {
        f"{node}/{part}": np.ascontiguousarray(getattr(layer, part))
        for node, layer in plan.weights.items()
        for part in _ARRAYS
    }
    header[_CHECKSUM] = _checksum(header, arrays)
    with replacing(path) as partial:
        partial.write_bytes(save(arrays, {_HEADER_KEY: json.dumps(header)}))


def load_plan(path: Path) -> QuantPlan:
    try:
        # `safe_open` is not used, as it takes only paths that are valid UTF-8.
        content = path.read_bytes()
        outer = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header = json.loads(outer["__metadata__"][_HEADER_KEY])
        if header["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{path} is a plan of format {header['format_version']};"
                f" this qforge reads up to {FORMAT_VERSION}."
            )
        arrays = load(content)
        if _CHECKSUM in header and header.pop(_CHECKSUM) != _checksum(header, arrays):
            raise ValueError("its checksum does not match. Copy or build it again.")
        datapath = header["datapath"]
        plan = QuantPlan(
            groups={
                name: Grid(IntType(**grid["dtype"]), grid["scale"], grid["zero_point"])
                for name, grid in header["groups"].items()
            },
            tensors=header["tensors"],
            edges={Edge(node, index): group for node, index, group in header["edges"]},
            half_tensors=set(header["half_tensors"]),
            half_edges={Edge(*edge) for edge in header["half_edges"]},
            datapath=Datapath(**{**datapath, "per_tensor_ops": tuple(datapath["per_tensor_ops"])}),
            weights={
                node: LayerWeights(
                    IntType(**layer["dtype"]),
                    axis=layer["axis"],
                    integer_bias=layer["integer_bias"],
                    **{part: arrays[f"{node}/{part}"] for part in _ARRAYS},
                )
                for node, layer in header["weights"].items()
            },
        )
        _check(plan)
        return plan
    except _DAMAGED as error:
        raise UserError(f"{path} is not a whole qforge plan: {error}") from error


def _checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _check(plan: QuantPlan) -> None:
    """Checks every value, since 0.1.0 wrote no checksum and anyone can write a valid one."""
    if missing := {*plan.tensors.values(), *plan.edges.values()} - plan.groups.keys():
        raise ValueError(f"it has no group {missing.pop()!r}")
    edges, datapath = [*plan.edges, *plan.half_edges], plan.datapath
    names = [*plan.half_tensors, *datapath.per_tensor_ops, *(edge.node for edge in edges)]
    if not all(isinstance(name, str) for name in names) or not all(_within(e.input, 0, 2**31) for e in edges):
        raise ValueError("a tensor, an edge or an op type has no proper name")
    if not all(_within(n, 0, FP32_MANTISSA) for n in (datapath.grid_mantissa, datapath.accumulator_mantissa)):
        raise ValueError(f"its scales must have from 0 to {FP32_MANTISSA} bits of mantissa")
    for name, grid in plan.groups.items():
        if type(grid.scale) not in (int, float) or type(grid.zero_point) is not int:
            raise ValueError(f"{name!r} needs one number as its scale, and a whole one as its zero point")
        _check_grids(name, grid.dtype, np.array(grid.scale, float), np.array(grid.zero_point))
    for name, layer in plan.weights.items():
        _check_grids(name, layer.dtype, layer.scale, layer.zero_point, layer.codes)
        if not _shapes_agree(layer):
            raise ValueError(f"the weights, scales, zero points and bias of {name!r} do not go together")


def _check_grids(name: str, dtype: IntType, scales: np.ndarray, *codes: np.ndarray) -> None:
    if not _within(dtype.bits, 1, 16) or not {dtype.signed, dtype.narrow} <= {False, True}:
        raise ValueError(f"{name!r} has no integer type of up to 16 bits")
    if scales.dtype.kind != "f" or not ((scales >= _FP32.smallest_subnormal) & (scales <= _FP32.max)).all():
        raise ValueError(f"{name!r} has a scale that is not a positive FP32 number")
    for each in codes:
        if each.dtype.kind not in "iu" or ((each < dtype.qmin) | (each > dtype.qmax)).any():
            raise ValueError(f"{name!r} has a code or a zero point that is not {dtype}")


def _shapes_agree(layer: LayerWeights) -> bool:
    return (
        _within(layer.axis, 0, layer.codes.ndim - 1)
        and layer.scale.shape == layer.zero_point.shape in ((1,), (layer.codes.shape[layer.axis],))
        and (layer.bias.ndim, layer.bias.dtype.kind) == (1, "f")
        and layer.bias.size >= layer.codes.shape[layer.axis]
    )


def _within(number: object, lowest: int, highest: int) -> bool:
    return type(number) is int and lowest <= number <= highest
