"""From the canonical graph and its plan to the integer graph. See docs/reference/runtime.md."""

from qforge.lowering import ops  # noqa: F401  (fills the table of rules)
from qforge.lowering.integer_graph import lower
from qforge.lowering.rules import lowering_methods, why_unsupported

__all__ = ["lower", "lowering_methods", "why_unsupported"]
