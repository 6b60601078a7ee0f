"""The definition that a custom operator needs to stand in for an ONNX node."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from qforge.targets.ascend.operators.definition import OperatorDefinition
from qforge.targets.ascend.operators.definition_rules import (
    AttributeDraft,
    OperatorDraft,
    TensorDraft,
    finish,
)

if TYPE_CHECKING:
    import onnx_ir as ir

_ATTRIBUTE_TYPES = {
    "INT": "int",
    "FLOAT": "float",
    "STRING": "string",
    "TENSOR": "tensor",
    "INTS": "list_int",
    "FLOATS": "list_float",
    "STRINGS": "list_string",
    "TENSORS": "list_tensor",
}


def definition_for(node: "ir.Node") -> OperatorDefinition:
    """Floats become float16 and float32, and the node's attribute values become the defaults.

    A standard op's name gets the suffix Custom, as CANN may have an operator of the plain name.
    """
    where = f"node {node.name!r}"
    name = "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", node.op_type))
    draft = OperatorDraft(
        where,
        ("" if name[:1].isalpha() else "Op") + name + ("Custom" if node.domain in ("", "qforge") else ""),
        _tensors(node.inputs, "x", where),
        _tensors(node.outputs, "y", where),
        list(_attributes(node, where)),
    )
    return finish([draft])[0]


def _tensors(values: Sequence["ir.Value | None"], letter: str, where: str) -> list[TensorDraft]:
    """An input left out in the middle stays, as optional, so that the later ones keep their places."""
    tensors = []
    for index, value in enumerate(values):
        dtype = "float" if value is None or value.dtype is None else value.dtype.name.lower()
        tensors.append(
            TensorDraft(
                where,
                letter if len(values) == 1 else f"{letter}{index + 1}",
                "optional" if value is None else "required",
                ["float16", "float32"] if dtype in ("float", "float16") else [dtype, dtype],
                [],
            )
        )
    return tensors


def _attributes(node: "ir.Node", where: str) -> Iterable[AttributeDraft]:
    for name, attribute in node.attributes.items():
        kind = _ATTRIBUTE_TYPES.get(attribute.type.name, attribute.type.name.lower())
        identifier = re.sub(r"[^A-Za-z0-9_]|^(?=\d)", "_", name)
        if kind.startswith("list_") and kind != "list_tensor":
            yield AttributeDraft(where, identifier, "optional", [kind], list(attribute.value))
        elif kind in ("int", "float", "string"):
            yield AttributeDraft(where, identifier, "optional", [kind], attribute.value)
        else:
            yield AttributeDraft(where, identifier, "required", [kind], None)
