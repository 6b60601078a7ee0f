"""Compares what a vendor's simulator computes with what our plan says that the chip computes.

One code rounded the other way changes all the layers after it, so two correct runs can differ by as much
as each differs from the float model. The gap is therefore measured in units of the plan's own error.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qforge.core.graph import Sample
from qforge.frontend.reference import ReferenceSession
from qforge.targets.target import Handoff, ToolRun

TOLERANCE = 2.0
"""Two runs whose rounding errors are unrelated have a gap of the square root of 2."""

# However exact a plan is, a simulator may be off by one code, or by what FP16 arithmetic loses.
_LEAST_ERROR_IN_CODES = 0.5
_LEAST_ERROR_AS_SHARE = 0.002


def check_simulator(build: Handoff, run: ToolRun) -> dict[str, Any]:
    """The entry `simulator` of the metrics."""
    names, samples = list(run.simulated[0]), build.samples[: len(run.simulated)]
    planned, exact = (
        list(map(ReferenceSession(model, names).run, samples))
        for model in (build.qdq_model, build.float_model)
    )
    outputs = {}
    for name in names:
        grid = build.plan.tensor_grid(name)
        sides = (_flat(side, name) for side in (run.simulated, planned, exact))
        outputs[name] = _compared(*sides, scale=grid.scale if grid else 0.0)
    allowed = {name: _tolerance(sum(each[name].size for each in planned)) for name in names}
    worst = max(names, key=lambda name: outputs[name]["gap"] / allowed[name])
    return {
        "tool": run.tool,
        "samples": len(samples),
        "worst": worst,
        "gap": outputs[worst]["gap"],
        "tolerance": allowed[worst],
        "passed": outputs[worst]["gap"] <= allowed[worst],
        "outputs": outputs,
    }


def why_it_strays(check: dict[str, Any]) -> str:
    return (
        f"the simulator of {check['tool']} strays from our plan: at {check['worst']!r} the gap is "
        f"{check['gap']:.3g} times the plan's own error, and {check['tolerance']:g} is allowed"
    )


def _tolerance(values: int) -> float:
    """Over few values, the gap of a correct run varies by chance. This allows three standard deviations."""
    return max(TOLERANCE, round(math.sqrt(2) * math.exp(3 / math.sqrt(max(values, 1))), 1))


def _flat(results: Sequence[Sample], name: str) -> np.ndarray:
    return np.concatenate([each[name].ravel() for each in results]).astype(np.float64)


def _compared(found: np.ndarray, planned: np.ndarray, exact: np.ndarray, *, scale: float) -> dict[str, float]:
    if found.shape != planned.shape:
        return {"gap": np.inf, "equal": 0.0}
    kept = np.isfinite(planned) & np.isfinite(exact)  # a mask's infinities have no size to compare
    difference = np.nan_to_num(found[kept] - planned[kept], nan=np.inf, posinf=np.inf, neginf=np.inf)
    own_error = max(
        _rms(planned[kept] - exact[kept]),
        _LEAST_ERROR_IN_CODES * scale,
        _LEAST_ERROR_AS_SHARE * _rms(exact[kept]),
        float(np.finfo(np.float32).tiny),
    )
    unequal = np.count_nonzero(np.abs(difference) > scale / 2)
    return {"gap": _rms(difference) / own_error, "equal": 100 - 100 * int(unequal) / max(difference.size, 1)}


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).sum() / max(values.size, 1)))
