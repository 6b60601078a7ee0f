"""What TensorBoard shows of a finished build, besides the curves that the stages emitted on the way."""

import math
from collections.abc import Mapping
from typing import Any

import yaml

from qforge.analysis.distribution import Distribution
from qforge.core import events
from qforge.core.graph import name_of
from qforge.report.figures import describe, figures_of, settings_of
from qforge.report.layer_tables import text_table
from qforge.report.layer_view import LayerView, Row


def emit_dashboards(config: Mapping[str, Any], metrics: Mapping[str, Any], layers: LayerView) -> None:
    events.text("config", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    header = ("Step", "Layer", "Op", "Inputs", "Weights", "Outputs", "Output range")
    events.text("layers", "\n".join(text_table(header, [_described(row, layers) for row in layers.rows])))
    for row in layers.rows:
        for name, sqnr_db in (("own", row.own_db), ("accumulated", row.accumulated_db)):
            if sqnr_db is not None and sqnr_db < math.inf:
                events.scalar(f"error/{name}_sqnr_db", sqnr_db, row.depth)
    for family, distributions in (("weights", layers.weights), ("activations", layers.activations)):
        for name, distribution in distributions.items():
            _emit_histograms(f"{family}/{name}", distribution)
    # HParams shows only the first five figures, in alphabetical order, until more are ticked.
    figures = {name: value for name, value in figures_of(metrics).items() if not describe(name).is_minor}
    events.result(settings_of(config), figures)


def _emit_histograms(tag: str, distribution: Distribution) -> None:
    """Step 0 is the float model's; step 1 is rounded, and ends where the chosen range does."""
    for step, histogram in enumerate(filter(None, (distribution.exact, distribution.rounded))):
        events.histogram(tag, histogram.edges.tolist(), histogram.counts.tolist(), step)


def _described(row: Row, layers: LayerView) -> list[str]:
    written = (layers.activations.get(name_of(value)) for value in row.layer.outputs)
    ranges = [
        f"{each.rounded.start:.4g} to {each.rounded.end:.4g}" for each in written if each and each.rounded
    ]
    types = [row.types[part] for part in ("inputs", "weights", "outputs")]
    return [str(row.depth), row.name, row.op, *types, ", ".join(ranges)]
