"""The plan on disk: one safetensors file, with the grids as JSON in its header."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from qforge.errors import UserError
from qforge.files import replacing
from qforge.quant.plan import Datapath, Edge, Grid, IntType, LayerWeights, QuantPlan

FORMAT_VERSION = 1
_HEADER_KEY = "qforge.plan"
_ARRAYS = ("codes", "scale", "zero_point", "bias")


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
    with replacing(path) as partial:
        partial.write_bytes(save(arrays, {_HEADER_KEY: json.dumps(header)}))


def load_plan(path: Path) -> QuantPlan:
    try:
        with safe_open(path, "np") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            if header["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{path} is a plan of format {header['format_version']};"
                    f" this qforge reads up to {FORMAT_VERSION}."
                )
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
                        **{part: file.get_tensor(f"{node}/{part}") for part in _ARRAYS},
                    )
                    for node, layer in header["weights"].items()
                },
            )
        if missing := {*plan.tensors.values(), *plan.edges.values()} - plan.groups.keys():
            raise KeyError(min(missing))
        return plan
    except (OSError, SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a whole qforge plan: {error}") from error
