"""One option for each node: a multiple-choice knapsack, solved exactly as an integer program."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import csr_array

Limit = tuple[np.ndarray, float]
"""What each option uses of something, and how much of it there is."""

_OBJECTIVE_SCALE = 1e6  # the solver's tolerances are absolute
_GAP = 1e-4


def pick(counts: Sequence[int], objective: np.ndarray, limits: Sequence[Limit]) -> list[int] | None:
    """The options, one of each run of `counts`, with the least objective; None if none keep the limits."""
    owners = np.repeat(np.arange(len(counts)), counts)
    one_each = csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))
    constraints = [LinearConstraint(one_each, 1, 1)]
    allowed = np.ones(len(owners), bool)
    for use, available in limits:  # each row is scaled to its limit, as uses span many orders of magnitude
        allowed &= use <= available
        if available > 0:
            constraints.append(LinearConstraint(np.minimum(use / available, 1)[None], ub=1))
    objective = np.where(allowed, objective, 0)
    result = milp(
        objective * (_OBJECTIVE_SCALE / (objective.max() or 1)),
        constraints=constraints,
        integrality=np.ones(len(owners)),
        bounds=Bounds(0, allowed.astype(float)),
        options={"mip_rel_gap": _GAP, "presolve": False},  # undoing it can print to stdout
    )
    return None if result.x is None else np.flatnonzero(result.x > 0.5).tolist()
