"""Plans for many mixes at the price of one: ranges are observed once, and weights are fitted once."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.core.graph import Samples, name_of
from qforge.core.operands import data_inputs
from qforge.core.plan import Grid, IntType, LayerWeights, QuantPlan
from qforge.engine.network import Network
from qforge.quant.annotate import Annotation
from qforge.quant.auto.choices import Choices, Mix
from qforge.quant.observers import grid_for
from qforge.quant.ranges import observe
from qforge.quant.reconstruct import Reconstruction
from qforge.quant.weights import round_to_nearest, settle_bias


class Drafts:
    def __init__(
        self,
        network: Network,
        choices: Choices,
        samples: Samples,
        settings: QuantConfig,
        seed: int,
        work_folder: Path,
    ) -> None:
        self._network, self._choices, self._samples = network, choices, samples
        self._settings, self._seed, self._work_folder = settings, seed, work_folder
        # In any mix, a group covers either a whole sharing class or the one tensor that a node requantizes.
        floor = choices.floor
        names = {tuple(sources): name for name, sources in reversed(floor.sources.items())}
        for node in choices.options:
            for value in data_inputs(node).values():
                names.setdefault((value,), f"{value.name} alone")
        every_group = replace(floor, sources={name: list(sources) for sources, name in names.items()})
        observers = observe(network, every_group, samples, settings)
        self._observers = {sources: observers[name] for sources, name in names.items()}
        self._grids: dict[tuple[tuple[ir.Value, ...], IntType], Grid] = {}
        self._nearest: dict[tuple[ir.Node, IntType], LayerWeights] = {}
        self._fitted: tuple[Mix, dict[str, LayerWeights]] | None = None

    def rough(self, mix: Mix) -> QuantPlan:
        """With weights rounded to nearest."""
        return self._rounded(mix).plan

    def fitted(self, mix: Mix) -> QuantPlan:
        """With weights from the configured methods, which saw the widest activations.

        That errs on the safe side: fitted to this very mix, they would undo some of its noise too.
        """
        wide = {
            node: widths._replace(weight=mix[node].weight) for node, widths in self._choices.widest.items()
        }
        if self._fitted is None or self._fitted[0] != wide:
            annotation = self._rounded(wide)
            reconstruction = Reconstruction(self._network, annotation, self._settings, self._seed)
            reconstruction.run(self._samples, self._work_folder)
            self._fitted = wide, annotation.plan.weights
        annotation = self._calibrated(mix)
        plan, weights = annotation.plan, self._fitted[1]
        for node in annotation.weight_types:
            plan.weights[name_of(node)] = settle_bias(node, weights[name_of(node)], plan, self._settings)
        return plan

    def _rounded(self, mix: Mix) -> Annotation:
        annotation = self._calibrated(mix)
        for node, dtype in annotation.weight_types.items():
            if (node, dtype) not in self._nearest:
                self._nearest[node, dtype] = round_to_nearest(node, dtype, QuantPlan(), self._settings)
            layer = settle_bias(node, self._nearest[node, dtype], annotation.plan, self._settings)
            annotation.plan.weights[name_of(node)] = layer
        return annotation

    def _calibrated(self, mix: Mix) -> Annotation:
        annotation = self._choices.annotate(mix)
        groups = annotation.plan.groups
        for name, sources in annotation.sources.items():
            key = values, dtype = tuple(sources), groups[name].dtype
            if key not in self._grids:
                self._grids[key] = grid_for(*self._observers[values].range(dtype), dtype)
            groups[name] = self._grids[key]
        return annotation
