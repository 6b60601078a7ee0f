"""Which nodes of the user's model a node stands for. Kept in its metadata, so it survives saving."""

import json
from collections.abc import Iterable

import onnx_ir as ir

from qforge.core.graph import name_of

_ORIGINS = "qforge.origins"


def original_names(node: ir.Node) -> list[str]:
    """The names of the nodes that were folded, fused or unrolled into this one; else its own."""
    return [name for name, _ in _origins(node)]


def original_op_types(node: ir.Node) -> list[str]:
    """The op type of each of `original_names`, in the same order."""
    return [op_type for _, op_type in _origins(node)]


def record_origins(nodes: Iterable[ir.Node], replaced: Iterable[ir.Node]) -> None:
    origins = dict.fromkeys(origin for node in replaced for origin in _origins(node))
    text = json.dumps(list(origins), ensure_ascii=False)
    for node in nodes:
        node.metadata_props[_ORIGINS] = text


def describe(node: ir.Node) -> str:
    """The node as a message names it."""
    return f"{node.name!r} ({f'{node.domain}::' if node.domain else ''}{node.op_type})"


def _origins(node: ir.Node) -> list[tuple[str, str]]:
    text = node.metadata_props.get(_ORIGINS)
    if text is None:
        return [(name_of(node), node.op_type)]
    return [(name, op_type) for name, op_type in json.loads(text)]
