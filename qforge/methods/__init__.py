"""The built-in methods. They use the same hooks as a plug-in's; see docs/reference/extending.md."""

from qforge.methods import (
    adaround,
    balancing,
    bias_correction,
    easy_quant,
    equalizers,
    fisher_ranges,
    lsq,
    observers,
    rotation,
    solver,
    splitting,
)

__all__ = [
    "adaround", "balancing", "bias_correction", "easy_quant", "equalizers", "fisher_ranges",
    "lsq", "observers", "rotation", "solver", "splitting",
]  # fmt: skip
