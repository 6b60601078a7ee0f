"""All that is known of each layer, gathered for the report and for TensorBoard."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from qforge.analysis.assessment import Assessment
from qforge.analysis.distribution import Distribution, activation_distribution, weight_distribution
from qforge.analysis.layers import Layer, LayerError, find_layers
from qforge.analysis.node_types import node_types
from qforge.analysis.survey import OWN_ERROR_SAMPLES
from qforge.config.schema import PrecisionAnalysisMethod
from qforge.core.graph import constant_of, name_of, on_cpu
from qforge.core.op_traits import SHARES_GRID
from qforge.core.operands import data_inputs
from qforge.core.plan import Edge, Grid
from qforge.quant.similarity import EXACT_DB

_WORST = 4


@dataclass(frozen=True)
class Errors:
    sqnr_db: dict[ir.Node, float]
    """The SQNR of each layer's worst output; infinite where nothing is lost."""
    samples: int
    from_analysis: bool = False
    """Whether the errors come from the precision analysis, and not from the survey of every build."""

    @classmethod
    def of(cls, errors: Sequence[LayerError], samples: int, *, from_analysis: bool = False) -> "Errors":
        worst: dict[ir.Node, float] = {}
        for error in errors:
            found = error.similarity.sqnr_db if error.similarity.sqnr_db < EXACT_DB else math.inf
            worst[error.layer.node] = min(found, worst.get(error.layer.node, math.inf))
        return cls(worst, samples, from_analysis)


@dataclass(frozen=True)
class Row:
    depth: int
    layer: Layer
    types: dict[str, str]
    """As `node_types` gives them, with the outputs of a fused Relu."""
    own_db: float | None
    accumulated_db: float | None

    @property
    def name(self) -> str:
        return name_of(self.layer.node)

    @property
    def op(self) -> str:
        return "+".join(node.op_type for node in self.layer.nodes)


class LayerView:
    def __init__(self, assessment: Assessment) -> None:
        self._network, self._plan = assessment.network, assessment.plan
        survey, settings = assessment.survey, assessment.settings
        self._draws, self.samples = survey.draws, survey.samples
        self.own = Errors.of(survey.own, min(self.samples, OWN_ERROR_SAMPLES))
        self.accumulated = Errors.of(survey.accumulated, self.samples)
        if settings.precision_analysis:
            analysed = Errors.of(assessment.precision, len(assessment.data.probes), from_analysis=True)
            if settings.precision_analysis_method == PrecisionAnalysisMethod.PerLayer:
                self.own = analysed
            else:
                self.accumulated = analysed

    @cached_property
    def rows(self) -> list[Row]:
        """In execution order, with the CPU's part last."""
        graph = self._network.model.graph
        types = node_types(graph, self._plan)
        layers = [*find_layers(self._network.nodes, self._plan), *map(Layer, filter(on_cpu, graph))]
        return [
            Row(
                depth,
                layer,
                types[layer.node] | {"outputs": types[layer.nodes[-1]]["outputs"]},
                self.own.sqnr_db.get(layer.node),
                self.accumulated.sqnr_db.get(layer.node),
            )
            for depth, layer in enumerate(layers)
        ]

    @cached_property
    def worst(self) -> list[Row]:
        """The layers with the most error of their own. Ops that only move data are left out."""
        ranked = sorted(
            (row.own_db, row.depth)
            for row in self.rows
            if row.own_db is not None and row.own_db < math.inf and row.layer.node.op_type not in SHARES_GRID
        )
        return [self.rows[depth] for _, depth in ranked[:_WORST]]

    @cached_property
    def weights(self) -> dict[str, Distribution]:
        """By node."""
        return {
            name_of(node): weight_distribution(weight, layer)
            for node in self._network.nodes
            if (layer := self._plan.weights.get(name_of(node)))
            and (weight := constant_of(node.inputs[1])) is not None
            and weight.size
        }

    @cached_property
    def activations(self) -> dict[str, Distribution]:
        """By tensor."""
        return {name: activation_distribution(draw, self.grid_of(name)) for name, draw in self._draws.items()}

    def grid_of(self, tensor: str) -> Grid | None:
        """The grid that the tensor is written on, or else the first that it is read on."""
        reads = (Edge(name_of(use.node), use.idx) for use in self._network.activations[tensor].uses())
        return self._plan.tensor_grid(tensor) or next(filter(None, map(self._plan.edge_grid, reads)), None)

    def around(self, row: Row) -> Iterator[tuple[str, Distribution]]:
        """What a layer reads, holds and writes, each under a title and on the grid that this layer uses."""
        for index, value in data_inputs(row.layer.node).items():
            if draw := self._draws.get(name_of(value)):
                yield "Input", activation_distribution(draw, self._plan.edge_grid(Edge(row.name, index)))
        if row.name in self.weights:
            yield "Weights, in codes", self.weights[row.name]
        for name in map(name_of, row.layer.outputs):
            if draw := self._draws.get(name):
                yield "Output", activation_distribution(draw, self._plan.tensor_grid(name))
