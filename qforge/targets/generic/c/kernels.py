"""The primitives that move, fold and sort. `qforge.runtime.kernels` defines each of them."""

import math
from collections.abc import Callable

import numpy as np

from qforge.lowering.primitives import Value, strides_of
from qforge.targets.generic.c import products
from qforge.targets.generic.c.arithmetic import FLOAT64, INT64, compute, convert
from qforge.targets.generic.c.formulas import Formula, element, write_loop
from qforge.targets.generic.c.step import Scalar, Step
from qforge.targets.generic.c.syntax import linear
from qforge.targets.generic.c.windows import pad_channels


def write_step(formula: Formula) -> Step:
    step = Step(formula.result)
    if (product := formula.product) is not None:
        (products.conv if product.kind == "conv" else products.matmul)(step, product, formula)
    elif formula.elementwise:
        write_loop(step, formula)
    else:
        _KERNELS[str(formula.result.kind)](step, formula.result)
    return step


def _strided(step: Step, op: Value) -> None:
    x = step.read(op.inputs[0], "x")
    with step.sweep(op.shape, strides_of(op.shape), op.attributes["strides"]) as (target, source):
        step.line(f"out[{target}] = {x}[{linear([source], [1], op.attributes['start'])}];")


def _concat(step: Step, op: Value) -> None:
    outer, length, inner = _around_axis(op, op)
    with step.loops(outer) as (i,):
        start = 0
        for part in op.inputs:
            if run := part.size // outer:
                target, source = linear([i], [length * inner], start), linear([i], [run])
                step.line(f"memcpy(out + {target}, {step.read(part)} + {source}, {run} * sizeof *out);")
                start += run


def _take(step: Step, op: Value) -> None:
    x, indices = op.inputs
    outer, length, inner = _around_axis(x, op)
    with step.loops(outer, indices.size) as (i, j):
        index = step.let(convert(step, step.read(indices)[j], INT64), "index")
        if indices.data is None or not np.all((-length <= indices.data) & (indices.data < length)):
            step.can_fail = True
            step.line(f"if (index < {-length} || index >= {length}) return 1;")
        step.line(f"if (index < 0) index += {length};")
        target = linear([i, j], [indices.size * inner, inner])
        source = linear([i, f"(ptrdiff_t){index}"], [length * inner, inner])
        step.line(f"memcpy(out + {target}, {step.read(x)} + {source}, {inner} * sizeof *out);")


def _scatter(step: Step, op: Value) -> None:
    x, places, updates = op.inputs
    step.line(f"memcpy(out, {step.read(x, 'x')}, {op.size} * sizeof *out);")
    with step.loops(places.size) as (i,):
        place, update = step.read(places)[i].text, step.read(updates)[i]
        if function := op.attributes["function"]:
            update = compute(step, function, step.out[place], update)
        step.store(step.out, place, convert(step, update, op.dtype))


def _pool(step: Step, op: Value) -> None:
    kernel, folding = op.attributes["kernel"], _folding_type(op)
    with step.loops(math.prod(op.shape[:2])) as (plane,):
        windows = pad_channels(step, op, kernel, plane, 1, element(step, op.inputs[1], "0"))
        totals = step.scratch("totals", op.shape[-1], folding)
        with step.loops(*op.shape[2:-1]) as row:
            with step.loops(op.shape[-1]) as (column,):
                first = windows.at("0", [*row, column], ["0"] * len(kernel))
                step.store(totals, column, convert(step, first, folding))
            if math.prod(kernel) > 1:
                with (
                    step.loops(*kernel) as tap,
                    step.block(f"if ({linear(tap, [1] * len(tap))} > 0)"),
                    step.loops(op.shape[-1]) as (column,),
                ):
                    x = windows.at("0", [*row, column], tap)
                    step.store(totals, column, _fold(step, op, totals[column], x))
            with step.loops(op.shape[-1]) as (column,):
                target = linear([plane, *row, column], strides_of(op.shape[1:]))
                step.store(step.out, target, convert(step, totals[column], op.dtype))


def _reduce_or_scan(step: Step, op: Value) -> None:
    x = step.read(op.inputs[0], "x")
    outer, length, inner = _around_axis(op.inputs[0], op)
    with step.loops(outer, inner) as (i, j):
        first = linear([i, j], [length * inner, 1])
        total = step.let(convert(step, x[first], _folding_type(op)), "total")
        result = convert(step, total, op.dtype)
        if op.kind == "scan":
            step.store(step.out, first, result)
        with step.loops(length - 1) as (k,):
            place = linear([first, k], [1, inner], inner)
            step.line(f"total = {_fold(step, op, total, x[place])};")
            if op.kind == "scan":
                step.store(step.out, place, result)
        if op.kind == "reduce":
            step.store(step.out, linear([i, j], [inner, 1]), result)


def _rank(step: Step, op: Value) -> None:
    """Inserts each position into the sorted list of the best so far. NaN comes last, as in NumPy."""
    x, count = step.read(op.inputs[0], "x"), op.shape[op.attributes["axis"]]
    outer, length, inner = _around_axis(op.inputs[0], op)
    with step.loops(outer, inner) as (i, j), step.loops(length) as (k,):

        def slot(rank: str) -> str:
            return f"out[{linear([i, rank, j], [count * inner, inner, 1])}]"

        def at(position: str) -> Scalar:
            return x[linear([i, position, j], [length * inner, inner, 1])]

        step.let(at(k), "next")
        step.line(f"ptrdiff_t rank = lesser({k}, {count});")
        with step.block("for (; rank > 0; rank--)"):
            step.let(at(slot("rank - 1")), "rival")
            beats = "next > rival" if op.attributes["largest"] else "next < rival"
            if x.dtype.kind == "f":
                beats += " || (rival != rival && next == next)"
            step.line(f"if (!({beats})) break;")
            step.line(f"if (rank < {count}) {slot('rank')} = {slot('rank - 1')};")
        step.line(f"if (rank < {count}) {slot('rank')} = {k};")


def _around_axis(x: Value, op: Value) -> tuple[int, int, int]:
    """The sizes before, along and after the op's axis."""
    axis = op.attributes["axis"] % x.rank
    return math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])


def _folding_type(op: Value) -> np.dtype:
    return FLOAT64 if op.dtype.kind == "f" and op.attributes["function"] in ("add", "multiply") else op.dtype


def _fold(step: Step, op: Value, total: Scalar, x: Scalar) -> Scalar:
    return compute(step, op.attributes["function"], total, convert(step, x, total.dtype))


_KERNELS: dict[str, Callable[[Step, Value], None]] = {
    "strided": _strided,
    "concat": _concat,
    "take": _take,
    "scatter": _scatter,
    "pool": _pool,
    "reduce": _reduce_or_scan,
    "scan": _reduce_or_scan,
    "rank": _rank,
}
