"""The built-in methods. They use the same hooks as a plug-in's; see docs/reference/extending.md."""

from qforge.methods import (
    adaround,
    bias_correction,
    easy_quant,
    equalizers,
    fisher_ranges,
    lsq,
    observers,
    rotation,
    solver,
)

__all__ = [
    "adaround", "bias_correction", "easy_quant", "equalizers", "fisher_ranges",
    "lsq", "observers", "rotation", "solver",
]  # fmt: skip
