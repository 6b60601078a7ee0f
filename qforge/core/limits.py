"""Named limits of a chip, of its compiler or of our lowering.

The check, its message and the manual all come from one `Limit`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Limit:
    name: str
    text: str
    """What the chip requires, as a clause."""
    holds: Callable[[ir.Node], bool]
    op_types: tuple[str, ...] = ()
    """The ops that it concerns; empty for all."""
    fatal: bool = True
    """Whether a node that breaks it is known to fail. If not, it is built with a warning."""

    def broken_by(self, node: ir.Node) -> bool:
        return (not self.op_types or node.op_type in self.op_types) and not self.holds(node)

    def __str__(self) -> str:
        return f"{self.text} [{self.name}]"
