"""All that is measured and concluded about a quantized model: the content of `metrics.json`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qforge.analysis.build_data import BuildData
from qforge.analysis.diagnoses.diagnosis import Diagnosis, as_data
from qforge.analysis.diagnoses.masks import find_mask_constants
from qforge.analysis.diagnoses.mixed_ranges import Slice, find_mixed_ranges, score_slices
from qforge.analysis.diagnoses.weak_layers import find_causes, find_outlier_channels, find_weak_layers
from qforge.analysis.evaluation import evaluate
from qforge.analysis.layers import LayerError, find_layers, layer_errors
from qforge.analysis.survey import Survey, survey_layers
from qforge.analysis.user_metric import UserMetric
from qforge.config.schema import BuildConfig, ModelType, PrecisionAnalysisMethod, PrecisionAnalysisMode
from qforge.core import events
from qforge.core.graph import has_weights, name_of
from qforge.core.plan import QuantPlan
from qforge.core.scheme import Scheme
from qforge.data import SampleSet
from qforge.engine.network import Network
from qforge.runtime.program import Program

_SCORED_SAMPLES = 16  # of the calibration set, when there is no eval.dataset


@dataclass(frozen=True)
class Assessment:
    config: BuildConfig
    scheme: Scheme
    data: BuildData
    metric: UserMetric | None
    original: Network
    network: Network
    """The one that `plan` describes; it differs from `original` after an equaliser."""
    plan: QuantPlan
    program: Program

    def metrics(self) -> dict[str, Any]:
        slices = score_slices(self.network, self.plan, self.data.few) if self.data.few else {}
        metrics = self.network.retrying(lambda: self._scores(self.data.scored))
        if self.data.search:
            metrics["search"] = self.network.retrying(lambda: self._scores(self.data.search))
        for output, parts in slices.items():
            metrics["outputs"][output]["slices"] = {name: s.similarity.figures() for name, s in parts.items()}
        metrics["layers"] = self._accumulated_errors()
        metrics["diagnoses"] = as_data(self._diagnoses(slices), self.config.quant.layer_configs)
        return metrics

    @cached_property
    def survey(self) -> Survey:
        return survey_layers(self.network, self.plan, self.data.few)

    @cached_property
    def precision(self) -> list[LayerError]:
        """The precision analysis, by the config's method and mode."""
        settings = self.config.quant
        alone = settings.precision_analysis_method == PrecisionAnalysisMethod.PerLayer
        simulated = settings.precision_analysis_mode == PrecisionAnalysisMode.NPUBackend
        errors = self._probe(alone=alone, program=self.program if simulated else None)
        _plot(f"precision_analysis/{settings.precision_analysis_method}_sqnr_db", errors)
        return errors

    def _probe(self, *, alone: bool, program: Program | None = None) -> list[LayerError]:
        layers = find_layers(self.network.nodes, self.plan)
        return layer_errors(self.network, self.plan, layers, self.data.probes, alone=alone, program=program)

    def _scores(self, samples: SampleSet | None) -> dict[str, Any]:
        # After running out of memory, `retrying` halves only the batch of `network`.
        self.original.batch_size = min(self.original.batch_size, self.network.batch_size)
        state_pairs = self.config.quant.state_pairs
        if samples is None:
            return {"outputs": {}}
        limit = None if self.data.held_out or self.metric else _SCORED_SAMPLES
        scores = evaluate(self.original, self.network, self.plan, samples, state_pairs, limit)
        scores["measured_on"] = "held-out" if self.data.held_out else "calibration"
        if self.metric:
            exact = self.metric.score(self.original, QuantPlan(), samples, state_pairs)
            quantized = self.metric.score(self.network, self.plan, samples, state_pairs)
            scores["metric"] = {
                name: {"float": exact.get(name), "quantized": quantized.get(name)}
                for name in exact | quantized
            }
        return scores

    def _accumulated_errors(self) -> dict[str, Any]:
        errors = [error for error in self.survey.accumulated if has_weights(error.layer.node)]
        _plot("layers/sqnr_db", errors)
        return {name_of(error.layer.node): {"sqnr_db": error.similarity.sqnr_db} for error in errors}

    def _diagnoses(self, slices: dict[str, dict[str, Slice]]) -> Iterator[Diagnosis]:
        network, plan, data, settings = self.network, self.plan, self.data, self.config.quant
        if self.config.model_type != ModelType.ONNX:
            return  # no setting changes scales that were given
        yield from find_mixed_ranges(network, plan, slices)
        yield from find_mask_constants(network, plan)
        if settings.precision_analysis:
            per_layer = settings.precision_analysis_method == PrecisionAnalysisMethod.PerLayer
            causes = find_causes(
                network, plan, self.precision if per_layer else self._probe(alone=True), data.probes
            )
            yield from find_outlier_channels(network, causes, data.probes, settings)
            yield from find_weak_layers(causes, plan, self.scheme, settings)


def judge_by(
    metric: UserMetric | None, network: Network, data: BuildData, config: BuildConfig
) -> Callable[[QuantPlan], float] | None:
    """The metric's first number for any plan of `network`; the float model's for an empty one."""
    if metric is None or (samples := data.search or data.scored) is None:
        return None
    return lambda plan: next(iter(metric.score(network, plan, samples, config.quant.state_pairs).values()))


def _plot(tag: str, errors: Sequence[LayerError]) -> None:
    for depth, error in enumerate(errors):
        events.scalar(tag, error.similarity.sqnr_db, depth)
