"""Functions of one tensor. Each is written once, in float; on codes it becomes a table."""

import math
from collections.abc import Callable

import numpy as np

from qforge.lowering.fixed_point import Accumulator, Result, Term, centred, on_grid, peak_of, real
from qforge.lowering.primitives import Value, apply, cast, clamp, constant, lookup, where
from qforge.lowering.rules import Method, Site, rule

Formula = Callable[[Value, Site], Value]


def tabulated(x: Value, formula: Callable[[Value], Value], site: Site) -> Value:
    """`formula` of x: looked up, already on the output's grid, if x is codes; else computed."""
    if x.grid is None:
        return formula(x)
    codes = constant(np.arange(x.grid.dtype.qmin, x.grid.dtype.qmax + 1), x.dtype, x.grid)
    return lookup(x, on_grid(formula(real(codes)), site.grid), first=x.grid.dtype.qmin)


def _sigmoid(x: Value) -> Value:
    return 1 / (apply("exp", -x) + 1)


def _softplus(x: Value) -> Value:
    return apply("max", x, 0) + apply("log", apply("exp", -apply("abs", x)) + 1)


def _elu(x: Value, alpha: float) -> Value:
    return where(x < 0, (apply("exp", x) - 1) * alpha, x)


def _gelu(x: Value, site: Site) -> Value:
    if site.attribute("approximate", "none") == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _hard_sigmoid(x: Value, site: Site) -> Value:
    return clamp(x * site.attribute("alpha", 0.2) + site.attribute("beta", 0.5), 0, 1)


def _selu(x: Value, site: Site) -> Value:
    return _elu(x, site.attribute("alpha", 1.6732632423543772)) * site.attribute("gamma", 1.0507009873554805)


def _cosh(x: Value) -> Value:
    return (apply("exp", x) + apply("exp", -x)) * 0.5


def _shrink(x: Value, site: Site) -> Value:
    limit, bias = site.attribute("lambd", 0.5), site.attribute("bias", 0.0)
    return where(x < -limit, x + bias, where(x > limit, x - bias, 0))


def _primitive(function: str) -> Formula:
    return lambda x, site: apply(function, x)


FORMULAS: dict[str, Formula] = {
    "Abs": _primitive("abs"),
    "Acos": lambda x, site: apply("atan", apply("sqrt", (1 - x) / (x + 1))) * 2,
    "Asin": lambda x, site: apply("atan", x / apply("sqrt", (1 - x) * (x + 1))),
    "Atan": _primitive("atan"),
    "Ceil": lambda x, site: -apply("floor", -x),
    "Celu": lambda x, site: _elu(x / site.attribute("alpha", 1.0), 1.0) * site.attribute("alpha", 1.0),
    "Cos": _primitive("cos"),
    "Cosh": lambda x, site: _cosh(x),
    "Elu": lambda x, site: _elu(x, site.attribute("alpha", 1.0)),
    "Erf": _primitive("erf"),
    "Exp": _primitive("exp"),
    "Floor": _primitive("floor"),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x, site: x * clamp(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda x, site: where(x < 0, x * site.attribute("alpha", 0.01), x),
    "Log": _primitive("log"),
    "Mish": lambda x, site: x * apply("tanh", _softplus(x)),
    "Neg": _primitive("negate"),
    "Reciprocal": lambda x, site: 1 / x,
    "Round": _primitive("round"),
    "Selu": _selu,
    "Shrink": _shrink,
    "Sigmoid": lambda x, site: _sigmoid(x),
    "Sign": lambda x, site: cast(x > 0, x.dtype) - cast(x < 0, x.dtype),
    "Silu": lambda x, site: x * _sigmoid(x),
    "Sin": _primitive("sin"),
    "Sinh": lambda x, site: apply("tanh", x) * _cosh(x),
    "Softplus": lambda x, site: _softplus(x),
    "Softsign": lambda x, site: x / (apply("abs", x) + 1),
    "Sqrt": _primitive("sqrt"),
    "Tan": lambda x, site: apply("sin", x) / apply("cos", x),
    "Tanh": _primitive("tanh"),
    "ThresholdedRelu": lambda x, site: where(x > site.attribute("alpha", 1.0), x, 0),
}


@rule(" ".join(FORMULAS), Method.TABLE)
def unary(site: Site) -> Result:
    return tabulated(site[0], lambda x: FORMULAS[site.node.op_type](x, site), site)


@rule("Relu", Method.INTEGER, "merged into the layer before")
def relu(site: Site) -> Result:
    x = _as_accumulator(site.exact(0))
    return apply("max", x, 0) if isinstance(x, Value) else x.clamped(0, math.inf)


@rule("Clip", Method.INTEGER, "merged into the layer before, if its limits are constants")
def clip(site: Site) -> Result:
    x = _as_accumulator(site.exact(0))
    limits = {function: site.real(index) for index, function in ((1, "max"), (2, "min")) if site.has(index)}
    known = {function: limit.data.item() for function, limit in limits.items() if limit.data is not None}
    if isinstance(x, Accumulator) and len(known) == len(limits):
        return x.clamped(known.get("max", -math.inf), known.get("min", math.inf))
    x = real(x)
    for function, limit in limits.items():
        x = apply(function, x, limit)
    return x


@rule("PRelu", Method.INTEGER, "in float unless the slope is a constant")
def prelu(site: Site) -> Result:
    x, slope = site[0], site.real(1)
    if x.grid is None or slope.data is None:
        x = real(x)
        return where(x < 0, x * slope, x)
    peak, scale = peak_of(x), float(x.grid.scale)
    steps = centred(x, peak)
    below = Term(apply("min", steps, 0), slope.data.astype(np.float64) * scale, peak)
    return Accumulator([Term(apply("max", steps, 0), scale, peak), below])


def _as_accumulator(x: Result) -> Result:
    return Accumulator([Term.of(x)]) if isinstance(x, Value) and x.grid is not None else x
