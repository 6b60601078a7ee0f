"""Putting our scales into the file that `gxnpuc -q` writes for APUS. A value is its integer times 2^-Q."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from qforge.core.plan import QuantPlan
from qforge.core.walking import leaders
from qforge.targets.gx.lowering import Frozen

Entry = dict[str, Any]

# As seen in gxnpuc's own files: these ops leave the Q as it is, and those need one Q for both operands.
_NO_NEW_VALUES = ("Identity", "Reshape", "Transpose", "StridedSlice", "ConcatV2", "Relu")
_KEEP_Q = (*_NO_NEW_VALUES, "Sum")
_MATCH_Q = ("Add", "Sub", "BiasAdd")
_TABLES = ("Sigmoid", "Tanh")
_SPARE_BITS = 1  # headroom for tensors whose range only gxnpuc has measured, on a few samples


def with_our_scales(
    entries: list[Entry], frozen: Frozen, plan: QuantPlan, state_pairs: Mapping[str, str]
) -> list[Entry]:
    """Tensors that must share a Q get the largest that holds them all. Constants alone keep gxnpuc's."""
    nodes = {node.name: node for node in frozen.proto.node}
    tied = _ties(frozen, state_pairs)
    wanted = defaultdict(list)
    for entry in entries:
        name = entry["name"]
        if name not in nodes:
            continue
        if (kernel := frozen.kernels.get(name)) and kernel.layer in plan.weights:
            weights = plan.weights[kernel.layer]
            wanted[tied[name]].append(_q(weights.scale.item()) + entry["bits"] - weights.dtype.bits)
        elif grid := plan.tensor_grid(frozen.tensors.get(name, "")):
            wanted[tied[name]].append(_q(grid.scale))
        elif nodes[name].op not in ("Const", *_NO_NEW_VALUES) and entry["max"] > 0:
            wanted[tied[name]].append(_largest_q(entry) - _SPARE_BITS)
    for entry in entries:
        name = entry["name"]
        if (
            tied.get(name) in wanted
            and nodes[name].op == "Const"
            and name not in frozen.kernels
            and entry["max"] > 0
        ):
            wanted[tied[name]].append(_largest_q(entry))
    for node in nodes.values():
        if node.op in _TABLES:  # which Q their tables can write is not published
            wanted.pop(tied[node.name], None)
    return [
        entry | {"Q": min(qs)} if (qs := wanted.get(tied.get(entry["name"], ""))) else entry
        for entry in entries
    ]


def _ties(frozen: Frozen, state_pairs: Mapping[str, str]) -> dict[str, str]:
    """For each node, one name that stands for all that share its Q."""
    links = [
        [frozen.outputs[output].tensor.name, frozen.inputs[fed].tensor.name]
        for output, fed in state_pairs.items()
        if output in frozen.outputs and fed in frozen.inputs
    ]
    for node in frozen.proto.node:
        if node.op in _KEEP_Q:
            links.append([node.name, *(node.input[:-1] if node.op == "ConcatV2" else node.input[:1])])
        elif node.op in _MATCH_Q:
            links.append(list(node.input))
    return leaders((node.name for node in frozen.proto.node), links)


def _q(scale: float) -> int:
    return -round(math.log2(scale))


def _largest_q(entry: Entry) -> int:
    return int(entry["bits"]) - 1 - math.ceil(math.log2(entry["max"]))
