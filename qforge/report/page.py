"""`report.html`: no script, no request but for its own photos, and no timing, so that its bytes repeat."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qforge.analysis.assessment import Assessment
from qforge.analysis.distribution import DRAWN_WEIGHTS
from qforge.analysis.survey import DRAWN_PER_SAMPLE
from qforge.config.schema import BuildConfig, EvalConfig
from qforge.config.tree import to_data
from qforge.core.next_step import NextStep
from qforge.models import DEMO
from qforge.models.named import models_folder
from qforge.quant.similarity import HEALTHY_DB
from qforge.report.charts import Axis
from qforge.report.dashboards import emit_dashboards
from qforge.report.figures import model_outputs, settings_of
from qforge.report.layer_view import LayerView
from qforge.report.pictures import precision_charts, score_charts, write_pictures
from qforge.report.privacy import PathHider
from qforge.report.rendering import render
from qforge.report.schedule_view import ScheduleView
from qforge.report.verdict import HEADLINES, protection_lines, tiles, vendor_rows
from qforge.runtime.instructions import Memory

_CHARTED_DB = (-10.0, 80.0)  # beyond these a layer is simply lost, or lossless


def write_report(
    config: BuildConfig,
    assessment: Assessment,
    metrics: dict[str, Any],
    warnings: Sequence[str],
    steps: Sequence[NextStep],
    folder: Path,
) -> None:
    """Writes the page beside the build's other files, and tells TensorBoard the same."""
    as_data, layers, compiled = to_data(config), LayerView(assessment), assessment.compiled
    without_paths = PathHider(as_data)
    settings, defaults = settings_of(as_data), settings_of(to_data(BuildConfig()))
    page = render(
        "report.html",
        model=_model_name(config),
        target=assessment.scheme.name,
        method=settings["quant"],
        metrics=metrics,
        outputs=model_outputs(metrics),
        headline=HEADLINES[metrics.get("verdict")],
        tiles=list(tiles(metrics)),
        protection=protection_lines(metrics),
        vendor_rows=list(vendor_rows(metrics)),
        advice=without_paths(metrics["diagnoses"]),
        warnings=without_paths(list(warnings)),
        steps=steps,
        layers=layers,
        errors=_error_chart(layers),
        precisions=_precisions(layers),
        schedule=compiled and ScheduleView(compiled.executable.groups[0].variants[0], compiled.hardware),
        hardware=compiled and compiled.hardware,
        changed={key: without_paths(value) for key, value in settings.items() if value != defaults.get(key)},
        drawn={"weights": DRAWN_WEIGHTS, "activations": DRAWN_PER_SAMPLE},
        healthy_db=HEALTHY_DB,
        **_of_the_task(assessment, metrics, config.eval, folder),
        Memory=Memory,
        decibels=_decibels,
        shell=shlex.join,
    )
    (folder / "report.html").write_text(page, encoding="utf-8", newline="\n")
    emit_dashboards(as_data, metrics, layers)


def _of_the_task(
    assessment: Assessment, metrics: dict[str, Any], settings: EvalConfig, folder: Path
) -> dict[str, Any]:
    judges, verdict = assessment.judges, assessment.verdict
    if not (judges and verdict):
        return {"box_charts": [], "pictures": []}
    scores = verdict.scores
    names = dict(enumerate(settings.class_names)) | (scores.boxes.labels.names if scores.boxes else {})
    return {
        "box_charts": [*precision_charts(scores), *score_charts(scores.gallery)],
        "classes": sorted(metrics.get("classes", ()), key=lambda each: each["map"] - each["float_map"]),
        "gallery": scores.gallery,
        "pictures": write_pictures(judges.final, scores, names, folder),
    }


def _model_name(config: BuildConfig) -> str:
    path = Path(config.input)
    if path == DEMO.path:
        return "The demo"
    return config.model.name if config.model.name and path.is_relative_to(models_folder()) else path.name


def _error_chart(layers: LayerView) -> dict[str, Any] | None:
    """None if no layer was seen to lose anything."""
    own = [row for row in layers.rows if row.own_db is not None and row.own_db < math.inf]
    path = [
        (row.depth, db) for row in layers.rows if (db := row.accumulated_db) is not None and db < math.inf
    ]
    found = [*(row.own_db for row in own if row.own_db is not None), *(db for _, db in path)]
    if not found:
        return None
    lowest, highest = _CHARTED_DB
    low = max(5 * math.floor(min(*found, HEALTHY_DB) / 5) - 5, lowest)
    high = min(5 * math.ceil(max(*found, HEALTHY_DB) / 5) + 5, highest)
    x = Axis(-0.5, len(layers.rows) - 0.5, most_ticks=8, least_step=1)
    return {"x": x, "y": Axis(low, high, upright=True, most_ticks=8), "own": own, "accumulated": path}


def _precisions(layers: LayerView) -> list[tuple[str, int]]:
    """How many layers have each combination of types, the commonest first."""
    kinds = Counter[str]()
    for row in layers.rows:
        inputs = ", ".join(dict.fromkeys(row.types["inputs"].split(", "))) or "Integers"
        weights = f" × {row.types['weights']}" if row.types["weights"] else ""
        kinds["CPU" if row.types["runs_on"] == "CPU" else inputs + weights] += 1
    return kinds.most_common()


def _decibels(sqnr_db: float | None) -> str:
    return "" if sqnr_db is None else "exact" if sqnr_db == math.inf else f"{sqnr_db:.1f}"
