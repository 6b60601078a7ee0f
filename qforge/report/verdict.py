"""The top of the report: whether the model survived, at what cost, and what to change if it did not."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from qforge.analysis.diagnoses.diagnosis import Diagnosis, as_data
from qforge.config.schema import BuildConfig, ModelType
from qforge.quant.method import learns
from qforge.quant.similarity import HEALTHY_DB
from qforge.report.figures import counted, figures_of, score, size

_TOLERATED_TOP1_LOSS = 1.0


class Tile(NamedTuple):
    title: str
    value: str
    remark: str


@dataclass(frozen=True)
class Verdict:
    grade: Literal["good", "poor", "unknown"]
    headline: str
    reason: str
    tiles: list[Tile]


def verdict_of(metrics: Mapping[str, Any]) -> Verdict:
    figures = figures_of(metrics)
    tiles = list(_tiles(metrics, figures))
    if "sqnr_db" not in figures:
        lack = "No output could be compared with the float model's."
        return Verdict(
            "unknown",
            "Accuracy was not measured",
            lack if "samples" in metrics else "There was no data.",
            tiles,
        )
    healthy = figures["sqnr_db"] >= HEALTHY_DB
    subject = "The worst output's" if len(metrics["outputs"]) > 1 else "The output's"
    reason = f"{subject} SQNR is {'at or above' if healthy else 'under'} {HEALTHY_DB:.0f} dB"
    if "top1" in figures:
        holds = round(figures["float_top1"] - figures["top1"], 6) <= _TOLERATED_TOP1_LOSS
        reason += f", {'and' if holds == healthy else 'but'} top-1 "
        reason += "is no more than a point below float" if holds else "fell by more than a point"
        healthy &= holds
    reason += f", on {counted(metrics['samples'], metrics['measured_on'] + ' sample')}."
    if healthy:
        return Verdict("good", "Close to the float model", reason, tiles)
    return Verdict("poor", "Quantization has cost accuracy", reason, tiles)


def advice(verdict: Verdict, metrics: Mapping[str, Any], config: BuildConfig) -> list[dict[str, Any]]:
    """The diagnoses; or, for a loss that none explains, the general remedies that have not been tried."""
    if metrics["diagnoses"] or verdict.grade != "poor" or config.model_type != ModelType.ONNX:
        return metrics["diagnoses"]
    quant, remedies = config.quant, []
    if not (quant.enable_solver or learns(quant)):
        message = "The solver has not been used. It chooses the rounding so as to undo earlier errors."
        remedies.append(
            Diagnosis("solver", message, {"quant.enable_solver": True, "quant.calibration_method": "MSE"})
        )
    if not quant.precision_analysis:
        message = (
            "The precision analysis traces a low SQNR to its layers, and gives the lines that widen them."
        )
        remedies.append(Diagnosis("analysis", message, {"quant.precision_analysis": True}))
    return as_data(remedies, ())


def _tiles(metrics: Mapping[str, Any], figures: Mapping[str, float]) -> Iterator[Tile]:
    if "top1" in figures:
        remark = f"float {figures['float_top1']:.1f}%, {figures['agreement']:.1f}% agree"
        yield Tile("Top-1", f"{figures['top1']:.1f}%", remark)
    for name, both in metrics.get("metric", {}).items():
        yield Tile(name, score(both["quantized"]), f"float {score(both['float'])}")
    if "sqnr_db" in figures and "cosine" in figures:
        title = "Worst output's SQNR" if len(metrics["outputs"]) > 1 else "Output SQNR"
        yield Tile(title, f"{figures['sqnr_db']:.1f} dB", f"cosine {figures['cosine']:.5f}")
    after, before = metrics["sizes"]["weight_bytes"], metrics["sizes"]["float_weight_bytes"]
    yield Tile("Weights", size(after), f"{after / before:.0%} of {size(before)} in float" if before else "")
    first = metrics["program"]["variants"][0]
    batch = f", for a batch of {first['batch']}" * (first["batch"] > 1)
    yield Tile(
        "Estimated latency", f"{metrics['latency_ms']:.3g} ms", f"on {metrics['program']['hardware']}{batch}"
    )
