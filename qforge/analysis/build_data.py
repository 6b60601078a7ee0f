"""All the data of a build, opened and checked before anything costs time."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import onnx_ir as ir

from qforge.analysis.evaluation import check_labels
from qforge.config.inputs import input_config
from qforge.config.schema import BuildConfig
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import Sample, Samples, TensorSpec, input_specs
from qforge.data import SampleSet, open_calibration, open_evaluation, open_sample_dir
from qforge.data.subsets import split_for_search
from qforge.engine.network import Network
from qforge.engine.streaming import WithState

_FEW = 4


@dataclass(frozen=True)
class BuildData:
    calibration: SampleSet | None
    """Only a model that is quantized already may lack it."""
    held_out: SampleSet | None
    search: SampleSet | None
    """The part of `eval.dataset` that a search may steer by; `held_out` is the rest."""
    feeds: Samples
    """The calibration samples, each with a streaming model's state."""
    few: list[Sample]
    """Real feeds, for checks and for the errors by layer; empty if there is no data at all."""
    probes: list[Sample]
    """What the precision analysis runs on."""

    @property
    def scored(self) -> SampleSet | None:
        return self.held_out or self.calibration


def open_data(config: BuildConfig, network: Network, *, calibrates: bool) -> BuildData:
    specs, settings = input_specs(network.model), config.quant
    calibration = open_calibration(config, specs) if calibrates or _has_local_data(config, specs) else None
    if held_out := open_evaluation(config, specs):
        check_labels(network, held_out)
    search = None
    if share := config.eval.search_share:
        if held_out is None:
            raise UserError("eval.search_share splits the evaluation data: set eval.dataset.")
        held_out, search = split_for_search(held_out, share, streaming=bool(settings.state_pairs))
    source = calibration or held_out
    feeds: Samples = source or []
    if source and settings.state_pairs:
        feeds = WithState(network, source, settings.state_pairs)
    probes = few = list(islice(feeds, _FEW))
    if settings.precision_analysis and settings.input_sample_dir:
        probes = [open_sample_dir(settings.input_sample_dir, specs)]
    if settings.precision_analysis and not probes:
        raise UserError(
            "quant.precision_analysis needs data: set calibration.dataset or quant.input_sample_dir."
        )
    if not source:
        if config.eval.metric:
            raise UserError("eval.metric needs data: set eval.dataset.")
        events.note("There is no data, so the outputs are not scored. To score them, set eval.dataset.")
    return BuildData(calibration, held_out, search, feeds, few, probes)


def placeholder(model: ir.Model) -> Sample:
    """A vendor's compiler wants a sample even when the scales are given. 1 is valid as any integer."""
    random = np.random.default_rng(0)
    return {
        spec.name: np.asarray(
            random.random(spec.shape) if spec.dtype.kind == "f" else np.ones(spec.shape), spec.dtype
        )
        for spec in input_specs(model)
    }


def _has_local_data(config: BuildConfig, specs: list[TensorSpec]) -> bool:
    paths = [entry.calibration_dataset for spec in specs if (entry := input_config(config, spec.name))]
    return any(paths) and not any("://" in path for path in paths)
