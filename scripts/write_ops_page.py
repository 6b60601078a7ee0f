"""Writes docs/reference/operators.md from the tables of the frontend, the engine and the simulator.

Run it after adding an op. A test fails while the page is stale.
"""

from collections import defaultdict

import onnx

from qforge.core.graph import OPSET
from qforge.engine.ops import supported_ops
from qforge.engine.ops.long_tail import BORROWED_OPS
from qforge.engine.ops.registry import TORCH_TYPES
from qforge.frontend.rules import CANONICAL_FORM, OPTIMIZATIONS
from qforge.lowering import lowering_methods
from qforge.targets.axera.chips import CHIPS
from qforge.targets.rewrites import REWRITES
from scripts.pages import REFERENCE, named_lists, table

PAGE = REFERENCE / "operators.md"
LISTED_OPS = {op_type for chip in CHIPS.values() for op_type in chip.ops}

TEMPLATE = """\
# Operators

<!-- Written by scripts/write_ops_page.py. Change that script, not this page. -->

This page lists the ONNX ops that qforge can quantize, by [the way](runtime.md#arithmetic) in which its
simulator runs them. Shape, Size and ops whose inputs are all constant are computed beforehand, and need no
support. Nor does anything in the [CPU tail](models.md#the-cpus-part).

{operators}

FullyConnected and Silu are qforge's own ops, made from Gemm, MatMul and `x * Sigmoid(x)`. Some ops have
conditions:

{conditions}

Inputs that decide a shape, such as axes, pads and sizes, must be constant. Convolutions and pools have one to
three spatial axes. GridSample has two or three, or two if it is cubic. Linear and cubic Resize need floats,
and LRN needs an odd `size`. The tests run ONNX's own cases for these ops, and
[backend_exceptions.py](../../tests/engine/ops/backend_exceptions.py) lists those that fail, and why.

{more}

## Ops that a chip lacks

Each target's page lists its ops and its named limits. `target=generic` has none. A node that breaks a limit
is rewritten into other ops if that can be done exactly. Otherwise it moves to the CPU if no layer with
weights follows it, or else it stops the build. A build, or `qforge check`, lists all such nodes before it
reads any data, each with the limit's name in brackets.
"""

_FRONTEND, _NO_SIMULATOR = "Replaced by other ops first", "Calibrated, but not in the simulator"


def render() -> str:
    by_way, by_condition = defaultdict(list), defaultdict(list)
    simulator = lowering_methods()
    for op_type, source in sorted(engine_sources().items()):
        found = _FRONTEND if source == "frontend" else simulator.get(op_type, _NO_SIMULATOR)
        way, _, condition = found.removesuffix(")").partition(" (")
        by_way[way.capitalize()].append(op_type)
        if condition:
            by_condition[condition].append(op_type)
    types = [dtype.name for dtype in TORCH_TYPES]
    return TEMPLATE.format(
        operators=named_lists(
            sorted(by_way.items(), key=lambda way: (way[0] == _NO_SIMULATOR, -len(way[1])))
        ),
        conditions=table(
            ["Ops", "Condition"], ([", ".join(ops), text] for text, ops in by_condition.items())
        ),
        more=named_lists([("Tensor types", types), ("Rewritten exactly for a chip that needs it", REWRITES)]),
    )


def engine_sources() -> dict[str, str]:
    """For each op type, what gets it through the engine."""
    rules = [rule for sweep in (CANONICAL_FORM, *OPTIMIZATIONS) for rule in sweep]
    return {
        **{op_type: "frontend" for op_type in LISTED_OPS if is_inlined(op_type)},
        **{op_type: "frontend" for rule in rules for op_type in rule.op_types},
        **{name.rpartition("::")[2]: "own" for name in supported_ops()},
        **dict.fromkeys(BORROWED_OPS, "onnx2torch"),
    }


def is_inlined(op_type: str) -> bool:
    """Whether the op is newer than our opset, and the standard defines it by other ops."""
    if not onnx.defs.has(op_type) or onnx.defs.has(op_type, OPSET):
        return False
    schema = onnx.defs.get_schema(op_type)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
