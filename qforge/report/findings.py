"""Writes `metrics.json` and the files for looking inside a quantized model."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qforge.analysis.assessment import Assessment
from qforge.analysis.diagnoses.diagnosis import entries_as_data
from qforge.analysis.node_types import annotated
from qforge.core.build_files import DUMP_FILE
from qforge.frontend import save_model
from qforge.quant.sizes import weight_sizes
from qforge.report.layer_tables import write_node_types, write_precision_analysis
from qforge.report.records import write_json

if TYPE_CHECKING:
    from qforge.quant.auto import AutoResult


def write_findings(
    assessment: Assessment, choices: "AutoResult | None", compiled: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """Returns what `metrics.json` holds."""
    config, model, plan = assessment.config, assessment.network.model, assessment.plan
    metrics = assessment.metrics() | {"sizes": weight_sizes(model, plan)} | compiled
    write_node_types(model.graph, plan, folder / "quant/debug")
    if config.quant.precision_analysis:
        title = f"{config.quant.precision_analysis_method} {config.quant.precision_analysis_mode}"
        write_precision_analysis(assessment.precision, plan, title, folder / "quant/debug")
    if config.debug.dump_frontend_graph:
        save_model(annotated(model, plan), folder / DUMP_FILE)
    if choices:
        metrics["auto"] = choices.report
        write_json(
            {"layer_configs": entries_as_data(choices.layer_configs)}, folder / "quant/layer_configs.json"
        )
    metrics = _json_safe(metrics)
    write_json(metrics, folder / "metrics.json")
    return metrics


def _json_safe(data: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(data, dict):
        return {key: _json_safe(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_json_safe(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
