"""One lowering rule for each op type. Importing a module registers its rules."""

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
