"""The built-in methods. They register through the same hooks as a plug-in's; see docs/extending.md."""

from qforge.methods import (
    adaround,
    bias_correction,
    easy_quant,
    equalizers,
    lsq,
    observers,
    rotation,
    solver,
)

__all__ = [
    "adaround", "bias_correction", "easy_quant", "equalizers", "lsq", "observers", "rotation", "solver",
]  # fmt: skip
