"""Examines a quantized model: its verdict, its errors by layer, and why the verdict is not good."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qforge.analysis.build_data import BuildData
from qforge.analysis.diagnoses.diagnosis import Diagnosis, as_data
from qforge.analysis.diagnoses.shortfall import explain_shortfall
from qforge.analysis.diagnoses.weak_layers import find_causes, find_outlier_channels, find_weak_layers
from qforge.analysis.judge import Judges
from qforge.analysis.layers import LayerError, find_layers, layer_errors
from qforge.analysis.survey import Survey, survey_layers
from qforge.analysis.verdict import Verdict
from qforge.config.schema import PrecisionAnalysisMethod, PrecisionAnalysisMode, QuantConfig
from qforge.core import events
from qforge.core.graph import has_weights, name_of
from qforge.core.plan import QuantPlan
from qforge.core.scheme import Scheme
from qforge.engine.network import Network
from qforge.lowering.compiler import Compiled
from qforge.runtime.program import Program


@dataclass(frozen=True)
class Assessment:
    settings: QuantConfig
    scheme: Scheme
    data: BuildData
    judges: Judges | None
    """None if there is no data."""
    network: Network
    """The network that `plan` describes."""
    plan: QuantPlan
    compiled: Compiled | None

    @cached_property
    def verdict(self) -> Verdict | None:
        return self.judges and self.judges.final.verdict(self.network, self.plan)

    def scores(self) -> dict[str, Any]:
        """The verdict and its figures, as `metrics.json` has them."""
        if not (self.judges and self.verdict):
            return {"outputs": {}}
        metrics = self.verdict.as_metrics()
        for name, similarity in self.verdict.scores.similarities.items():
            if similarity.skipped and name in metrics["outputs"]:
                events.warn(
                    f"The float model's {name!r} has NaN or infinity; its scores leave those values out."
                )
        if self.data.search:
            metrics["search"] = self.judges.steering.verdict(self.network, self.plan).as_metrics()
        return metrics

    def errors_by_layer(self) -> dict[str, Any]:
        errors = [error for error in self.survey.accumulated if has_weights(error.layer.node)]
        _plot("layers/sqnr_db", errors)
        return {name_of(error.layer.node): {"sqnr_db": error.similarity.sqnr_db} for error in errors}

    def diagnoses(self) -> list[dict[str, Any]]:
        return as_data(self._diagnoses(), self.settings.layer_configs)

    @cached_property
    def survey(self) -> Survey:
        return survey_layers(self.network, self.plan, self.data.few)

    @cached_property
    def precision(self) -> list[LayerError]:
        """The precision analysis, by the config's method and mode."""
        settings = self.settings
        alone = settings.precision_analysis_method == PrecisionAnalysisMethod.PerLayer
        simulated = settings.precision_analysis_mode == PrecisionAnalysisMode.NPUBackend
        errors = self._probe(
            alone=alone, program=self.compiled.program if simulated and self.compiled else None
        )
        _plot(f"precision_analysis/{settings.precision_analysis_method}_sqnr_db", errors)
        return errors

    def _probe(self, *, alone: bool, program: Program | None = None) -> list[LayerError]:
        layers = find_layers(self.network.nodes, self.plan)
        return layer_errors(self.network, self.plan, layers, self.data.probes, alone=alone, program=program)

    def _diagnoses(self) -> Iterator[Diagnosis]:
        network, plan, probes, settings = self.network, self.plan, self.data.probes, self.settings
        if not (self.judges and self.verdict) or self.verdict.headroom_db >= 0:
            return
        if settings.precision_analysis:
            per_layer = settings.precision_analysis_method == PrecisionAnalysisMethod.PerLayer
            causes = find_causes(
                network, plan, self.precision if per_layer else self._probe(alone=True), probes
            )
            yield from find_outlier_channels(network, causes, probes, settings)
            yield from find_weak_layers(causes, plan, self.scheme, settings)
            if causes:
                return
        yield explain_shortfall(self.judges.steering, network, plan, settings, self.scheme)


def _plot(tag: str, errors: Sequence[LayerError]) -> None:
    for depth, error in enumerate(errors):
        events.scalar(tag, error.similarity.sqnr_db, depth)
