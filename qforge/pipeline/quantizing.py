"""Where a build's plan comes from: the input file, the configured methods, or the search of `quant=auto`."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qforge.analysis.assessment import judge_by
from qforge.analysis.build_data import BuildData
from qforge.analysis.node_types import check_types
from qforge.config.schema import BuildConfig
from qforge.core.errors import UserError
from qforge.core.plan import QuantPlan
from qforge.engine.network import Network
from qforge.pipeline.preflight import Prepared
from qforge.quant.graph_pass import equalize
from qforge.quant.quantize import quantize

if TYPE_CHECKING:
    from qforge.quant.auto import AutoResult


class PlannedNetwork(NamedTuple):
    network: Network
    """The one that `plan` describes."""
    plan: QuantPlan
    choices: "AutoResult | None" = None


def find_plan(
    config: BuildConfig, prepared: Prepared, original: Network, data: BuildData, stage: Path
) -> PlannedNetwork:
    if given := prepared.quantized:
        is_original = given.model is original.model
        return PlannedNetwork(original if is_original else Network(given.model, original.device), given.plan)
    settings, scheme, choices = config.quant, prepared.target.scheme, None
    work_folder = _usable(Path(config.work_dir)) if config.work_dir else stage
    network = equalize(original, data.feeds, settings)
    if settings.enable_auto:
        from qforge.quant.auto import choose_precision_mix  # SciPy is slow to import

        judge = judge_by(prepared.metric, network, data, config)
        choices = choose_precision_mix(network, data.feeds, config, scheme, judge, work_folder)
        plan, settings = choices.plan, replace(settings, layer_configs=choices.layer_configs)
    else:
        placed = prepared.annotation if network is original else None
        plan = quantize(network, data.feeds, settings, scheme, config.seed, work_folder, placed)
    if settings.check and not scheme.dictates_types:
        check_types(network.model.graph, plan, settings, scheme)
    return PlannedNetwork(network, plan, choices)


def _usable(folder: Path) -> Path:
    """Found out now, and not when the first cache spills."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"work_dir: cannot write to {folder}: {error.strerror}.") from error
    return folder
