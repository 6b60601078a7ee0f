"""The functions of `qforge.runtime.elementwise` on C scalars, with NumPy's result for every input."""

import numpy as np
from numpy.typing import DTypeLike

from qforge.runtime.elementwise import FUNCTIONS
from qforge.targets.generic.c.step import Scalar, Step
from qforge.targets.generic.c.syntax import number, variable_type

BOOL, INT64, FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_ELEMENTARY = ("exp", "log", "tanh", "erf", "sin", "cos", "atan")
_TESTS = {"equal": "a == b", "less": "a < b", "and": "a && b", "or": "a || b", "not": "!a"}
# {f} is the suffix of math.h's functions for the type. Those used here are exact in every library.
_OF_FLOATS = {
    "remainder": "fmod{f}(a, b)",
    "max": "a > b || a != a ? a : b",
    "min": "a < b || a != a ? a : b",
    "abs": "fabs{f}(a)",
    "negate": "-a",
    "floor": "floor{f}(a)",
    "round": "rint{f}(a)",
    "sqrt": "sqrt{f}(a)",
}
# {u} casts to an unsigned type, in which overflow wraps as it does in NumPy.
_OF_UNSIGNED = {
    "add": "{u}a + {u}b",
    "subtract": "{u}a - {u}b",
    "multiply": "{u}a * {u}b",
    "divide": "b == 0 ? 0 : a / b",
    "remainder": "b == 0 ? 0 : a % b",
    "max": "a > b ? a : b",
    "min": "a < b ? a : b",
    "abs": "a",
    "negate": "0 - {u}a",
    "floor": "a",
    "round": "a",
    "sqrt": "whole_root({u}a)",
}
_OF_SIGNED = _OF_UNSIGNED | {
    "divide": "b == 0 ? 0 : b == -1 ? 0 - {u}a : {u}(a / b)",
    "remainder": "b == 0 || b == -1 ? 0 : a % b",
    "abs": "a < 0 ? 0 - {u}a : {u}a",
}


def literal(value: float, dtype: DTypeLike) -> Scalar:
    return Scalar(number(value, np.dtype(dtype)), np.dtype(dtype))


def convert(step: Step, x: Scalar, dtype: DTypeLike) -> Scalar:
    """As `qforge.runtime.elementwise.cast`."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return _call(step, "is_set", dtype, "a != 0", x)
    if dtype == np.float16:
        return Scalar(f"half_value(half_bits((double){x}))", dtype)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return Scalar(f"({variable_type(dtype)}){x}", dtype)
    limits, name = np.iinfo(dtype.name), variable_type(dtype)
    low, end = number(limits.min, x.dtype), number(limits.max + 1, x.dtype)  # powers of two, so exact
    least, most = number(limits.min, dtype), number(limits.max, dtype)
    body = f"a >= {end} ? ({name}){most} : a >= {low} ? ({name})a : a < 0 ? ({name}){least} : 0"
    return _call(step, f"{dtype.name}_from", dtype, body, x)


def compute(step: Step, function: str, *operands: Scalar) -> Scalar:
    """The result has the type that NumPy gives it."""
    with np.errstate(all="ignore"):
        dtype = FUNCTIONS[function](*(np.ones(1, each.dtype) for each in operands)).dtype

    def all_as(common: np.dtype) -> list[Scalar]:
        return [convert(step, each, common) for each in operands]

    if function == "copy":
        return operands[0]
    if function == "where":
        return Scalar(
            f"({convert(step, operands[0], BOOL)} ? {' : '.join(map(str, all_as(dtype)[1:]))})", dtype
        )
    if function in _TESTS:
        common = np.result_type(*(each.dtype for each in operands))
        return _call(step, function, BOOL, _TESTS[function], *all_as(common))
    if function == "power" and dtype.kind != "f":
        return convert(step, Scalar("whole_power({}, {})".format(*all_as(INT64)), INT64), dtype)
    if function in (*_ELEMENTARY, "power"):
        return convert(
            step, Scalar(f"own_{function}({', '.join(map(str, all_as(FLOAT64)))})", FLOAT64), dtype
        )
    if dtype.kind != "f":
        unsigned = "(uint64_t)" if dtype.itemsize == 8 else "(uint32_t)"
        body = (_OF_SIGNED if dtype.kind == "i" else _OF_UNSIGNED)[function].format(u=unsigned)
        body = f"({body}) != 0" if dtype == BOOL else f"({variable_type(dtype)})({body})"
        return _call(step, function, dtype, body, *all_as(dtype))

    working = np.promote_types(dtype, np.float32)  # NumPy computes FP16 in FP32 and rounds each result
    floats = [convert(step, each, working) for each in all_as(dtype)]
    if function in _OPERATORS:
        return convert(step, Scalar(f"({floats[0]} {_OPERATORS[function]} {floats[1]})", working), dtype)
    body = _OF_FLOATS[function].format(f="" if working == FLOAT64 else "f")
    return convert(step, _call(step, function, working, body, *floats), dtype)


def _call(step: Step, function: str, dtype: np.dtype, body: str, *operands: Scalar) -> Scalar:
    """Calls a small function of `a` and `b`. Written in place, a constant operand would draw warnings."""
    name = f"{function}_{operands[0].dtype.name}"
    parameters = ", ".join(f"{variable_type(x.dtype)} {p}" for x, p in zip(operands, "ab", strict=False))
    step.helpers[f"static inline {variable_type(dtype)} {name}({parameters}) {{ return {body}; }}"] = None
    return Scalar(f"{name}({', '.join(map(str, operands))})", dtype)
