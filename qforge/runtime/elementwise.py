"""The functions of the `map` op. Operands broadcast, and every input has a defined result."""

from collections.abc import Callable

import numpy as np

from qforge.runtime import elementary

Function = Callable[..., np.ndarray]


def cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A float becomes an integer towards zero, saturating, with NaN as 0."""
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(x.astype(np.float64))
    inside = np.maximum(wide, limits.min).astype(dtype)
    return np.where(wide >= limits.max, dtype.type(limits.max), inside)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers divide towards zero, and give 0 when divided by 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _sqrt(x: np.ndarray) -> np.ndarray:
    """For an integer, the whole part of its root."""
    if x.dtype.kind == "f":
        return np.sqrt(x)
    root = np.sqrt(x.astype(np.float64)).astype(x.dtype)
    return root - (root * root > x)


def _power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if base.dtype.kind != "f" and exponent.dtype.kind != "f":
        whole = np.power(base, np.abs(exponent).astype(base.dtype))
        return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)
    return _in_float64(elementary.power)(base, exponent).astype(np.float32)


def _in_float64(function: Function) -> Function:
    return lambda *operands: function(*(operand.astype(np.float64) for operand in operands))


FUNCTIONS: dict[str, Function] = {
    "copy": np.asarray,  # the op's result is always cast to the type of its output
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
    "negate": np.negative,
    "floor": np.floor,
    "round": np.rint,
    "sqrt": _sqrt,
    "equal": np.equal,
    "less": np.less,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "power": _power,
    "exp": _in_float64(elementary.exp),
    "log": _in_float64(elementary.log),
    "tanh": _in_float64(elementary.tanh),
    "erf": _in_float64(elementary.erf),
    "sin": _in_float64(elementary.sin),
    "cos": _in_float64(elementary.cos),
    "atan": _in_float64(elementary.atan),
}
