"""All the data of a build, opened and checked before any slow work starts."""

import math
from dataclasses import dataclass
from itertools import islice

import numpy as np

from qforge.analysis.unfit_data import refuse_unfit_data
from qforge.config.inputs import DataSettings, input_config
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import Sample, Samples, TensorSpec, input_specs
from qforge.data import SampleSet, open_calibration, open_evaluation, open_sample_dir, open_spare
from qforge.data.subsets import split_for_search
from qforge.engine.network import Network
from qforge.engine.streaming import WithState

_FEW = 4
_MOST_SPARE = 32
_FEWEST_SPARE = 8


@dataclass(frozen=True)
class BuildData:
    calibration: SampleSet | None
    """What scales and weights are fitted to. Only a model that is quantized already may lack it."""
    held_out: SampleSet | None
    """The samples for the verdict: `eval.dataset`, or else calibration files that nothing is fitted to."""
    search: SampleSet | None
    """The part of `eval.dataset` that a search may steer by; `held_out` is the rest."""
    steering: SampleSet | None
    """The samples for choosing wider types: `search`, or else some from the calibration data."""
    feeds: Samples
    """The calibration samples, each with a streaming model's state."""
    few: list[Sample]
    """A few real samples, for checks and for the errors by layer; empty if there is no data at all."""
    probes: list[Sample]
    """What the precision analysis runs on."""

    @property
    def scored(self) -> SampleSet | None:
        """The held-out samples, or the calibration data if that is a single sample and cannot be split."""
        return self.held_out or self.calibration


def open_data(config: DataSettings, network: Network, *, calibrates: bool) -> BuildData:
    specs, settings = input_specs(network.model), config.quant
    streaming = bool(settings.state_pairs)
    calibration = open_calibration(config, specs) if calibrates or _has_local_data(config, specs) else None
    evaluation, unfitted, search = open_evaluation(config, specs), None, None
    if calibration:
        calibration, unfitted = _split(config, specs, calibration, evaluation)
    if calibration and evaluation:
        listed, evaluation = len(evaluation.names), _apart_from(calibration, evaluation)
        if left_out := listed - len(evaluation.names if evaluation else ()):
            events.note(
                f"{left_out} samples of eval.dataset are calibration samples too, and are not scored."
            )
    if share := config.eval.search_share:
        if evaluation is None:
            raise UserError("eval.search_share splits the evaluation data: set eval.dataset.")
        evaluation, search = split_for_search(evaluation, share, streaming=streaming)
    held_out = evaluation or unfitted
    source = calibration or held_out
    feeds: Samples = source or []
    if source and streaming:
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
    steering = search or unfitted or (calibration and calibration.subset(_first_few(calibration)))
    refuse_unfit_data(config, network, calibration, held_out)
    return BuildData(calibration, held_out, search, steering, feeds, few, probes)


def _split(
    config: DataSettings, specs: list[TensorSpec], calibration: SampleSet, evaluation: SampleSet | None
) -> tuple[SampleSet, SampleSet | None]:
    """The samples to fit to, and those to judge by. Calibration gives some up only if it must."""
    spare = _apart_from(calibration, open_spare(config, specs, _MOST_SPARE * calibration.members_per_sample))
    has_enough = spare is not None and len(spare.names) >= min(_FEWEST_SPARE, len(calibration.names) // 4)
    if _apart_from(calibration, evaluation) or (has_enough and not evaluation):
        return calibration, spare
    fitted, held = _hold_out(calibration, config.quant.auto.holdout, bool(config.quant.state_pairs))
    return fitted, _apart_from(fitted, held) or spare


def _first_few(samples: SampleSet) -> range:
    return range(min(len(samples.names), _MOST_SPARE * samples.members_per_sample))


def _apart_from(fitted: SampleSet, samples: SampleSet | None) -> SampleSet | None:
    """Those of `samples` that are not in `fitted` too, under any name; None if no whole batch is left."""
    if samples is None:
        return None
    seen = set(fitted.digests)
    places = [place for place, digest in enumerate(samples.digests) if digest not in seen]
    if len(places) == len(samples.names):
        return samples
    return samples.subset(places) if len(places) >= samples.members_per_sample else None


def _hold_out(samples: SampleSet, share: float, streaming: bool) -> tuple[SampleSet, SampleSet | None]:
    """Splits off samples to judge by: evenly spread ones, or for a streaming model the last ones."""
    total = len(samples.names)
    count = min(math.ceil(total * share), total - 1, _MOST_SPARE * samples.members_per_sample)
    if not count:
        return samples, None
    events.note(f"{count} of the {total} calibration samples are set aside, to judge the result by.")
    places = np.arange(total)
    held = places >= total - count if streaming else np.diff(places * count // total, append=count) > 0
    return samples.subset(places[~held].tolist()), samples.subset(places[held].tolist())


def _has_local_data(config: DataSettings, specs: list[TensorSpec]) -> bool:
    paths = [entry.calibration_dataset for spec in specs if (entry := input_config(config, spec.name))]
    return any(paths) and not any("://" in path for path in paths)
