"""One lowering rule for each op type. Importing a module registers its rules.

To lower another ONNX op, write a function under `@rule` in terms of `qforge.lowering.primitives`. A function
of one tensor needs only a line in `FORMULAS`, from which its lookup table is made too.

A requantization's divisor is a power of two, chosen for each channel so that no sum can overflow, and its
multipliers have 31 bits, or more where that is too coarse. An average multiplies the divisor by its count, so
that a sixth is exact. Softmax looks up exp(x − max) in a 30-bit table and divides by the row's sum. The norms
divide by the integer square root of an exact sum of squares. Where 64 bits are too few, float is used.
"""

from qforge.lowering.ops import (  # noqa: F401
    activations,
    arithmetic,
    indexing,
    layers,
    matrices,
    movement,
    norms,
    reductions,
    resize,
    sampling,
)
