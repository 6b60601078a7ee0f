"""Fits the cost model's constants to Axera's published board timings, and prints how well that went.

    python -m scripts.fit_cost_model [CHIP ...]

The timings are those of benchmark/Benchmark_<chip>.md in github.com/AXERA-TECH/ax-samples, in ms.

Run it after changing the scheduler or the nominal rates. It rewrites targets/axera/cost_constants.json. The
fit is robust least squares on logarithms, with a weak pull towards the same prior for every chip, and a
chip's modes share its constants. The AX637 has only as many timings as constants. The schedule takes FP32
input where the boards took U8, and the constants absorb that.

The published YOLOv6s time on one AX650 core implies 4.9 TOPS, above the core's rated 3.6, so that file may
not be the variant that is built here. It stays in the fit.
"""

import argparse
import csv
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from qforge.lowering import lower
from qforge.lowering.cost import Workload, durations, workload_of
from qforge.lowering.hardware import CostConstants, Hardware
from qforge.lowering.schedule import schedule
from qforge.lowering.timeline import Timeline
from qforge.runtime.program import Program
from qforge.targets.axera.chips import CHIPS
from qforge.targets.axera.npus import CONSTANTS_FILE, NPUS
from scripts.architectures import ARCHITECTURES
from scripts.architectures.builder import made_up_plan

TIMINGS = Path(__file__).parent / "architectures/timings.csv"
FITTED_CHIPS = ("AX650", "AX620E", "AX637", "AX615")
PRIOR = CostConstants(
    matrix_efficiency=1.0,
    result_macs=32,
    depthwise_efficiency=0.1,
    vector_efficiency=1.0,
    bandwidth_efficiency=1.0,
    activation_traffic=0.5,
    instruction_us=0.2,
    call_us=50,
)
"""Where each fit starts, and where a constant stays if the timings say little about it."""
_PULL = 0.15  # a constant at e times its prior counts as much as one timing that is 15% off
_OUTLIER = 0.1  # errors beyond this count linearly, not squared
_STEP = 1e-4


@dataclass(frozen=True)
class Timing:
    """One figure from a board, with our schedule of the same model."""

    model: str
    board_ms: float
    hardware: Hardware
    timeline: Timeline
    workload: Workload

    @classmethod
    def of(cls, model: str, board_ms: float, program: Program, hardware: Hardware) -> "Timing":
        scheduled = schedule(program, hardware)
        return cls(
            model, board_ms, hardware, Timeline(scheduled, hardware), workload_of(scheduled.work, hardware)
        )

    def error(self, constants: CostConstants) -> float:
        """Relative; above 0 if the estimate is the longer."""
        return self.timeline.latency_ms(replace(self.hardware, constants=constants)) / self.board_ms - 1

    def log_errors(self, nearby: Sequence[CostConstants]) -> np.ndarray:
        """For constants so close to the first that they share its critical path, which is found once."""
        starts, ends = self.timeline.spans(replace(self.hardware, constants=nearby[0]))
        ending_at = {end: index for index, end in enumerate(ends)}
        path = [ending_at[max(ends)]]
        while start := starts[path[-1]]:
            path.append(ending_at[start])
        indices = np.array(path)
        critical = Workload(*(column[indices] for column in vars(self.workload).values()))
        estimates = [
            durations(critical, replace(self.hardware, constants=each)).sum() * 1e3 + each.call_us / 1e3
            for each in nearby
        ]
        return np.log(np.array(estimates) / self.board_ms)


@cache
def program_of(model: str) -> Program:
    """At 8 bits throughout, which is the same program on all of these chips."""
    graph = ARCHITECTURES[model].model()
    return lower(graph, made_up_plan(graph, CHIPS["AX650"].scheme))


def published_timings(chip: str, models: Collection[str] = ARCHITECTURES) -> Iterator[Timing]:
    for row in csv.DictReader(TIMINGS.read_text(encoding="utf-8").splitlines()):
        for mode in NPUS[chip].modes:
            if (model := row["model"]) in models and (board_ms := row.get(f"{chip} {mode}")):
                yield Timing.of(model, float(board_ms), program_of(model), NPUS[chip].hardware(chip, mode))


def fit(timings: Sequence[Timing]) -> CostConstants:
    """Robust least squares, in the logarithms of both the latencies and the constants."""
    prior = np.array(astuple(PRIOR))
    identity = np.eye(len(prior))

    def constants_at(logs: np.ndarray) -> CostConstants:
        return CostConstants(*(prior * np.exp(logs)).tolist())

    @lru_cache(maxsize=1)
    def residuals_and_slopes(*point: float) -> tuple[np.ndarray, np.ndarray]:
        logs = np.array(point)
        nearby = [constants_at(each) for each in (logs, *(logs + _STEP * identity))]
        errors = np.array([timing.log_errors(nearby) for timing in timings])
        slopes = (errors[:, 1:] - errors[:, :1]) / _STEP
        return np.concatenate([errors[:, 0], _PULL * logs]), np.vstack([slopes, _PULL * identity])

    solution = least_squares(
        lambda logs: residuals_and_slopes(*logs)[0].copy(),
        np.zeros_like(prior),
        lambda logs: residuals_and_slopes(*logs)[1].copy(),
        loss="soft_l1",
        f_scale=_OUTLIER,
        ftol=1e-3,
    )
    return CostConstants(*(float(f"{value:.3g}") for value in astuple(constants_at(solution.x))))


def left_out_errors(timings: Sequence[Timing]) -> list[float]:
    """Each timing's error, from a fit that saw its model in no mode."""
    models = {timing.model for timing in timings}
    without = {model: fit([each for each in timings if each.model != model]) for model in models}
    return [timing.error(without[timing.model]) for timing in timings]


def report(timings: Sequence[Timing], constants: CostConstants) -> Iterator[str]:
    by_mode: dict[str, list[tuple[Timing, float]]] = {}
    for timing, error in zip(timings, left_out_errors(timings), strict=True):
        by_mode.setdefault(timing.hardware.name, []).append((timing, error))
    for mode, rows in by_mode.items():
        fitted, left_out = np.abs([(timing.error(constants), error) for timing, error in rows]).T
        yield f"{mode}: median error {np.median(fitted):.1%} fitted, {np.median(left_out):.1%} left out"
        for timing, error in rows:
            yield f"  {timing.model:16}{timing.board_ms:7.3f} ms{timing.error(constants):+7.0%}{error:+7.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("chips", nargs="*", metavar="CHIP", help=f"{', '.join(FITTED_CHIPS)}; default: all")
    chips = parser.parse_args().chips or FITTED_CHIPS
    if unknown := set(chips) - set(FITTED_CHIPS):
        parser.error(f"there are no timings for {', '.join(sorted(unknown))}")
    stored = json.loads(CONSTANTS_FILE.read_text(encoding="utf-8"))
    for chip in chips:
        timings = list(published_timings(chip))
        constants = fit(timings)
        stored[chip] = asdict(constants)
        CONSTANTS_FILE.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
        print(constants, *report(timings, constants), sep="\n", flush=True)


if __name__ == "__main__":
    main()
