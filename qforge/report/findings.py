"""Writes `metrics.json` and the files for looking inside a quantized model."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qforge.analysis.assessment import Assessment
from qforge.analysis.diagnoses.diagnosis import entries_as_data
from qforge.analysis.node_types import annotated
from qforge.config.schema import BuildConfig, ModelType
from qforge.core import events
from qforge.core.build_files import DUMP_FILE
from qforge.core.errors import UserError
from qforge.core.files import write_json
from qforge.frontend import save_model
from qforge.quant.auto.costs import wide_macs
from qforge.quant.auto.search import Outcome
from qforge.quant.sizes import weight_sizes
from qforge.report.layer_tables import write_node_types, write_precision_analysis


def write_findings(
    config: BuildConfig, assessment: Assessment, outcome: Outcome, figures: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """Returns what `metrics.json` holds, `figures` included."""
    model, plan, compiled = assessment.network.model, assessment.plan, assessment.compiled
    metrics = assessment.scores() | {"wide_macs": wide_macs(model.graph, plan), "layers": {}, "diagnoses": []}
    metrics |= {"sizes": weight_sizes(model, plan)} | (compiled.metrics if compiled else {}) | figures
    with expendable("The errors by layer"):
        metrics["layers"] = assessment.errors_by_layer()
    if config.model_type == ModelType.ONNX:  # No setting could improve a model that came with its scales.
        with expendable("The diagnoses"):
            metrics["diagnoses"] = assessment.diagnoses()
    write_node_types(model.graph, plan, folder / "quant/debug")
    if config.quant.precision_analysis:
        title = f"{config.quant.precision_analysis_method} {config.quant.precision_analysis_mode}"
        with expendable("The precision analysis"):
            write_precision_analysis(assessment.precision, plan, title, folder / "quant/debug")
    if config.debug.dump_frontend_graph:
        save_model(annotated(model, plan), folder / DUMP_FILE)
    if outcome.report:
        metrics["auto"] = outcome.report
    if outcome.report or outcome.widened:
        write_json(
            {"layer_configs": entries_as_data(outcome.layer_configs)}, folder / "quant/layer_configs.json"
        )
    metrics = _json_safe(metrics)
    write_json(metrics, folder / "metrics.json")
    return metrics


@contextmanager
def expendable(what: str) -> Iterator[None]:
    """For work that only describes the model. A bug in it must not cost the model itself."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        events.warn(
            f"{what} could not be made, but the model is not affected. This is a bug in qforge: "
            f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno})."
        )


def _json_safe(data: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(data, dict):
        return {key: _json_safe(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_json_safe(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
