"""An operator's definition, in one spelling whichever kind of file it came from."""

from dataclasses import dataclass
from typing import Any

from qforge.core.messages import counted


@dataclass(frozen=True)
class TensorDefinition:
    name: str
    param_type: str
    """required, optional or dynamic (a list of tensors)."""
    dtypes: tuple[str, ...]
    formats: tuple[str, ...]
    """Entry i of `dtypes` and `formats`, across all of an operator's tensors, is one combination."""


@dataclass(frozen=True)
class AttributeDefinition:
    name: str
    param_type: str
    type: str
    default: Any = None


@dataclass(frozen=True)
class OperatorDefinition:
    op_type: str
    inputs: tuple[TensorDefinition, ...]
    outputs: tuple[TensorDefinition, ...]
    attributes: tuple[AttributeDefinition, ...] = ()

    def describe(self) -> str:
        tensors = (*self.inputs, *self.outputs)
        count = len(tensors[0].dtypes)
        rows = [
            (role, tensor.name, tensor.param_type, _distinct(tensor.dtypes), _distinct(tensor.formats))
            for role, side in (("input", self.inputs), ("output", self.outputs))
            for tensor in side
        ]
        rows += [
            (
                "attr",
                each.name,
                each.param_type,
                each.type,
                "" if each.default is None else f"= {each.default!r}",
            )
            for each in self.attributes
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"{self.op_type}: {counted(count, 'type combination')}", *lines])


def _distinct(names: tuple[str, ...]) -> str:
    return ",".join(dict.fromkeys(names))
