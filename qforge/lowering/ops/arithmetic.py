"""Element-by-element ops of several tensors, logic and casts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from operator import add

import numpy as np

from qforge.lowering.fixed_point import Accumulator, Result, Term, centred, on_common_grid, peak_of, real
from qforge.lowering.ops.activations import tabulated
from qforge.lowering.primitives import Value, apply, cast, constant, equal, view, where
from qforge.lowering.rules import Method, Site, rule


@rule("Add Sum Mean", Method.INTEGER)
def add_up(site: Site) -> Result:
    operands = site.inputs()
    count = len(operands) if site.node.op_type == "Mean" else 1
    if all(operand.grid for operand in operands):
        divisor = constant(count) if count > 1 else None
        return Accumulator([Term.of(operand) for operand in operands], divisor=divisor, divisor_peak=count)
    total = reduce(add, map(real, operands))
    return total / count if count > 1 else total


@rule("Sub", Method.INTEGER)
def subtract(site: Site) -> Result:
    a, b = site.inputs()
    if a.grid is None or b.grid is None:
        return real(a) - real(b)
    return Accumulator([Term.of(a), replace(Term.of(b), scale=-float(b.grid.scale))])


@rule("Mul", Method.INTEGER)
def multiply(site: Site) -> Result:
    a, b = site.inputs()
    if a.grid is None or b.grid is None:
        return real(a) * real(b)
    for x, factors in ((a, b), (b, a)):
        if factors.data is not None and 1 < factors.size == max(factors.shape) < x.size:
            # A constant for each channel goes into the multipliers, so this costs no more than requantizing.
            term, data = Term.of(x), real(factors).data
            assert data is not None
            return Accumulator([replace(term, scale=term.scale * data.astype(np.float64))])
    peak = peak_of(a) * peak_of(b)
    return Accumulator(
        [Term(centred(a, peak) * centred(b, peak), float(a.grid.scale) * float(b.grid.scale), peak)]
    )


def _binary(site: Site, formula: Callable[[Value, Value], Value]) -> Value:
    """A table if one operand is a single constant."""
    a, b = site.inputs()
    if b.data is not None and b.size == 1:
        return tabulated(a, lambda x: formula(x, view(real(b), ())), site)
    if a.data is not None and a.size == 1:
        return tabulated(b, lambda x: formula(view(real(a), ()), x), site)
    return formula(real(a), real(b))


@rule("Div", Method.TABLE, "in float unless one operand is a scalar constant")
def divide(site: Site) -> Result:
    return _binary(site, partial(apply, "divide"))


@rule("Pow", Method.TABLE, "in float unless one operand is a scalar constant")
def power(site: Site) -> Result:
    def formula(base: Value, exponent: Value) -> Value:
        squares = exponent.data is not None and exponent.shape == () and exponent.data == 2
        return base * base if squares else apply("power", base, exponent)

    return _binary(site, formula)


@rule("Mod", Method.TABLE, "in float unless one operand is a scalar constant")
def modulo(site: Site) -> Result:
    def formula(a: Value, b: Value) -> Value:
        rest = apply("remainder", a, b)
        if site.attribute("fmod"):
            return rest
        return where(equal(rest, 0) | equal(rest < 0, b < 0), rest, rest + b)

    return _binary(site, formula)


@rule("Max Min", Method.INTEGER)
def extreme(site: Site) -> Result:
    operands = on_common_grid(site.inputs(), site.grid)
    return reduce(partial(apply, site.node.op_type.lower(), grid=operands[0].grid), operands)


@rule("Where", Method.MOVEMENT)
def select(site: Site) -> Result:
    return where(site[0], *on_common_grid([site[1], site[2]], site.grid))


_PREDICATES: dict[str, Callable[..., Value]] = {
    "Equal": equal,
    "Less": lambda a, b: a < b,
    "Greater": lambda a, b: a > b,
    "LessOrEqual": lambda a, b: (a < b) | equal(a, b),
    "GreaterOrEqual": lambda a, b: (a > b) | equal(a, b),
    "IsNaN": lambda x: ~equal(x, x),
    "And": lambda a, b: a & b,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: ~equal(a, b),
    "Not": lambda x: ~x,
}


@rule("And Or Xor Not IsNaN", Method.INTEGER)
@rule("Equal Less Greater LessOrEqual GreaterOrEqual", Method.INTEGER, "in float if the grids differ")
def predicate(site: Site) -> Result:
    return _PREDICATES[site.node.op_type](*on_common_grid(site.inputs(), None))


@rule("IsInf", Method.FLOAT)
def is_infinite(site: Site) -> Result:
    x = site.real(0)
    positive = equal(x, np.inf) & bool(site.attribute("detect_positive", 1))
    return positive | (equal(x, -np.inf) & bool(site.attribute("detect_negative", 1)))


@rule("Cast", Method.TABLE)
def convert(site: Site) -> Result:
    x = site[0]
    if x.grid is not None and site.dtype == np.float32:
        return x
    return tabulated(x, lambda values: cast(values, site.dtype), site)
