"""Writes docs/reference/operators.md from the tables of the engine, the simulator and the targets.

Run it after adding an op or a limit. A test fails while the page is stale.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx

from qforge.core.graph import OPSET
from qforge.engine.ops import supported_ops
from qforge.engine.ops.long_tail import BORROWED_OPS
from qforge.engine.ops.registry import TORCH_TYPES
from qforge.frontend.rules import CANONICAL_FORM, OPTIMIZATIONS
from qforge.lowering import lowering_methods
from qforge.targets.axera.chips import CHIPS
from qforge.targets.axera.limits import limits_of
from qforge.targets.rewrites import REWRITES

PAGE = Path(__file__).parents[1] / "docs/reference/operators.md"
LISTED_OPS = {op_type for chip in CHIPS.values() for op_type in chip.ops}

TEMPLATE = """\
# Operators

<!-- Written by scripts/write_ops_page.py. Change that script, not this page. -->

The frontend brings every model to opset {opset}. Each op that is left then has to pass three stages: the
**engine**, which runs it in torch for calibration and tuning; the **simulator**, which runs it in
`compiled.qfx`; and the **target**. A build lists all the nodes that fail one of them before it
calibrates. Nodes whose shapes depend on data, such as NonMaxSuppression, run in float on the CPU with all
that follows them, and need none of the three.

## By operator

- Engine: *own* is our kernel, *onnx2torch* is that library's. *Frontend* means that the op is folded
  away or rewritten as other ops first; for If and sequences, only if the condition or position is constant.
- Simulator: how the op runs on quantized inputs.
- Chips: *listed* is on Axera's list for that chip, within the [limits](#limits-of-the-axera-chips) below.
  *Rewritten* is not, but becomes other ops where an exact form exists. *No* is a warning if another of
  these chips lists the op, else an error. `target=generic` has no list.

Whatever the table says, Shape, Size and ops whose inputs are all constant are folded away. An op newer than
opset {opset}, such as Attention, is replaced by its definition in the standard if it has one.

{operators}

FullyConnected and Silu are not ONNX ops: the frontend makes them from Gemm, MatMul and `x * Sigmoid(x)`.
Axera also lists {unmatched}, which have no ONNX definition.

## Limits of the engine

Tensors are {types}.
Inputs that decide a shape (axes, pads, sizes, starts) must be constant once shapes are fixed. Convolutions
and pools have one to three spatial axes. Also refused, by name:

- MaxPool's `Indices` output
- RoiAlign with `sampling_ratio=0`
- GridSample on other than two or three spatial axes, and cubic on three
- linear and cubic Resize of integers
- LRN with an even `size`

The engine is tested on ONNX's own backend cases for these ops.
[backend_exceptions.py](../../tests/engine/ops/backend_exceptions.py) lists the ones it fails, and why.

## Limits of the Axera chips

They come from Axera's documentation and from published reports; none was checked by running Pulsar2. Messages
give a limit's name in brackets. A node that breaks one is rewritten if that can be done exactly. If not, an
*error* stops the build, or moves the node to the CPU when no layer with weights follows it.

{limits}

## Adding an op to the engine

A builder takes a node and returns its kernel: a function with one argument per input, None for an omitted
one. Kernels are batched with `torch.vmap` and captured in CUDA graphs, so they must not write in place or
read tensor values on the host. A builder may replace one of ours, and may raise `qforge.UserError`.

```python
import qforge


@qforge.register_op("ScaledTanh", domain="my.ops")
def scaled_tanh(node):
    alpha = node.attributes.get_float("alpha", 1.0)
    return lambda x: alpha * x.tanh()
```

This covers the engine only. A whole build also needs the op's output shapes, a form that ONNX Runtime can
run, and a rule in `qforge/lowering/ops/`.
"""


def render() -> str:
    engine = engine_sources()
    return TEMPLATE.format(
        opset=OPSET,
        operators=operator_table(engine),
        unmatched=", ".join(sorted(LISTED_OPS - engine.keys())),
        types=", ".join(dtype.name for dtype in TORCH_TYPES),
        limits=limit_table(),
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


def operator_table(engine: dict[str, str]) -> str:
    chips_by_list = defaultdict(list)
    for chip in CHIPS.values():
        chips_by_list[chip.ops].append(f"{chip.name} (assumed)" if chip.borrowed_from else chip.name)
    simulator = lowering_methods()

    def row(op_type: str) -> list[str]:
        unlisted = "rewritten" if op_type in REWRITES else "no"
        if engine[op_type] == "frontend":
            return [op_type, "frontend", "", *("listed" if op_type in ops else "" for ops in chips_by_list)]
        on_chips = ("listed" if op_type in ops else unlisted for ops in chips_by_list)
        return [op_type, engine[op_type], simulator.get(op_type, "no"), *on_chips]

    header = ["Operator", "Engine", "Simulator", *map(", ".join, chips_by_list.values())]
    return table(header, map(row, sorted(engine, key=str.lower)))


def limit_table() -> str:
    chips_by_limit = defaultdict(list)
    for chip in CHIPS.values():
        for limit in limits_of(chip):
            ops = ", ".join(limit.op_types) or "all"
            chips_by_limit[f"`{limit.name}`", ops, limit.text, "error" if limit.fatal else "warning"].append(
                chip.name
            )
    return table(
        ["Limit", "Operators", "Requirement", "If broken", "Chips"],
        (
            [*limit, "all" if len(chips) == len(CHIPS) else ", ".join(chips)]
            for limit, chips in sorted(chips_by_limit.items())
        ),
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
