"""Drafts are cheap plans for trying out a mix of types: no weight is fitted for them.

Ranges are observed once for all drafts. Weights stay float, are rounded to nearest, or come from a finished
plan.
"""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.core.graph import Samples, name_of
from qforge.core.operands import data_inputs
from qforge.core.plan import IntType, LayerWeights, QuantPlan
from qforge.engine.network import Network
from qforge.quant.annotate import Annotation
from qforge.quant.auto.choices import Choices, Mix
from qforge.quant.probing import ALL_OUTPUTS, OutputWeights
from qforge.quant.ranges import Ranges
from qforge.quant.weights import round_to_nearest, settle_bias, snap_grids


class Drafts:
    def __init__(
        self,
        network: Network,
        choices: Choices,
        samples: Samples,
        settings: QuantConfig,
        weights: OutputWeights = ALL_OUTPUTS,
    ) -> None:
        self._choices, self._settings = choices, settings
        self._ranges = Ranges(network, samples, settings, weights)
        self._nearest: dict[tuple[ir.Node, IntType], LayerWeights] = {}

    def observe_for_every_mix(self) -> None:
        """Observes every group that any mix can have: a whole sharing class, or one requantized tensor."""
        floor = self._choices.floor
        alone = {f"{v.name} alone": [v] for node in self._choices.options for v in data_inputs(node).values()}
        self._ranges.observe(replace(floor, sources=floor.sources | alone))

    def calibrated(self, mix: Mix) -> Annotation:
        """A draft with calibrated activations and float weights."""
        annotation = self._choices.annotate(mix)
        self._ranges.calibrate(annotation)
        return annotation

    def rough(self, mix: Mix) -> QuantPlan:
        """A draft with weights rounded to nearest."""
        return self.borrowing(mix, {})

    def borrowing(self, mix: Mix, weights: Mapping[str, LayerWeights]) -> QuantPlan:
        """A draft with the weights of another plan, wherever those have the right type."""
        annotation = self.calibrated(mix)
        plan = annotation.plan
        snap_grids(plan)
        for node, dtype in annotation.weight_types.items():
            layer = weights.get(name_of(node))
            if layer is None or layer.dtype != dtype:
                if (node, dtype) not in self._nearest:
                    unplaced = QuantPlan(datapath=plan.datapath)
                    self._nearest[node, dtype] = round_to_nearest(node, dtype, unplaced, self._settings)
                layer = self._nearest[node, dtype]
            plan.weights[name_of(node)] = settle_bias(node, layer, plan, self._settings)
        return plan
