"""Methods that rewrite the float graph before any grid is placed, and leave its outputs as they were."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TypeVar

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.errors import CheckFailed
from qforge.core.graph import Samples, name_of
from qforge.core.messages import counted
from qforge.core.op_traits import DISCONTINUOUS
from qforge.core.plan import Edge
from qforge.core.scheme import Scheme
from qforge.engine.network import Network, Tensors, Watch
from qforge.quant.annotate import Annotation
from qforge.quant.equalize.added_nodes import before_graph_passes
from qforge.quant.equalize.regions import Region, find_regions
from qforge.quant.equalize.rescaler import Rescaler
from qforge.quant.method import Method, chosen_methods
from qforge.quant.placement import place_types
from qforge.quant.probing import ALL_OUTPUTS, OutputWeights, Probe, SeeNamedGradient

_CHECKED_SAMPLES = 2
_TOLERANCE = 1e-3
_ANY_TARGET = Scheme("generic")

_Result = TypeVar("_Result")


class GraphProblem(Rescaler):
    """The float model with its samples, and the means to move scale from layer to layer."""

    def __init__(
        self,
        network: Network,
        samples: Samples,
        method: str,
        types: Annotation,
        keeps_shapes_free: bool,
        may_widen: bool,
        probe: Callable[[], Probe],
    ) -> None:
        super().__init__(network.model)
        self.samples = samples
        self.network = network
        self.regions = list(find_regions(network.model.graph))
        self.keeps_shapes_free = keeps_shapes_free
        """Whether the build has other input shapes too. Only changes to weights and biases carry over."""
        self.may_widen = may_widen
        """Whether the search or the user can still give a weak tensor more bits."""
        self._method = method
        self._types = types
        self._probe = probe

    def rescaled(self) -> ir.Model | None:
        """The model after every `divide` and `mix`; None if there was none."""
        events.detail(
            f"{self._method}: changed the channels in {counted(len(self.changed_regions), 'region')}."
        )
        return self.result() if self.changed_regions else None

    def copy(self) -> ir.Model:
        """A model to edit in any other way."""
        return self.network.model.clone()

    def input_bits(self, layer: ir.Node) -> float:
        """The width at which the layer reads, before any is widened by measurement. Float is infinite."""
        grid = self._types.plan.edge_grid(Edge(name_of(layer), 0))
        return grid.dtype.bits if grid else math.inf

    def weight_bits(self, layer: ir.Node) -> float:
        dtype = self._types.weight_types.get(layer)
        return dtype.bits if dtype else math.inf

    def tensor_bits(self, value: ir.Value) -> float:
        """The same, for the width at which a tensor is written."""
        grid = self._types.plan.tensor_grid(name_of(value))
        return grid.dtype.bits if grid else math.inf

    def show_gradients(self, names: Collection[str], see: SeeNamedGradient, count: int) -> None:
        """Shows `see` each batch of these tensors in `count` samples, with the gradient of the outputs."""
        self._probe().show(names, see, count)

    def measure(self, statistic: Callable[[Tensor], Tensor]) -> dict[Region, np.ndarray]:
        """For each region, `statistic` of every batch of every tensor that its readers read, stacked.

        `statistic` gets the values as [rows, channels].
        """
        read = {
            value: region for region in self.regions for node in region.readers if (value := node.inputs[0])
        }
        axes = {value: region.tensors[value] for value, region in read.items()}
        results: dict[Region, list[Tensor]] = defaultdict(list)
        for value, parts in self.observe(axes, lambda _, rows: statistic(rows.flatten(0, 1))).items():
            results[read[value]] += parts
        return {region: torch.stack(parts).cpu().numpy() for region, parts in results.items()}

    @torch.no_grad()
    def observe(
        self,
        axes: Mapping[ir.Value, int],
        statistic: Callable[[ir.Value, Tensor], _Result],
        most: int | None = None,
    ) -> dict[ir.Value, list[_Result]]:
        """For each tensor, `statistic` of every batch of the first `most` samples, or of all.

        `axes` gives the axis of each tensor's channels. `statistic` gets it as [samples, rows, channels].
        """
        network, watched = self.network, {name_of(value): value for value in axes}
        samples = self.samples if most is None else list(islice(self.samples, most))

        def run() -> dict[ir.Value, list[_Result]]:
            results = defaultdict(list)

            def see(name: str, tensor: Tensor) -> None:
                if (value := watched.get(name)) is not None:
                    last = tensor.movedim(axes[value] % (tensor.ndim - 1) + 1, -1)
                    results[value].append(statistic(value, last.reshape(len(last), -1, last.shape[-1])))

            for batch in network.tracked_batches(samples, "Measuring channels"):
                network.forward(batch, Watch(see), keep=())
            return dict(results)

        return network.retrying(run) if axes else {}


class GraphPass(Method):
    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        """`problem.rescaled()`, an edited `problem.copy()`, or None to leave the model as it is."""
        raise NotImplementedError


def equalize(
    network: Network,
    samples: Samples,
    settings: QuantConfig,
    scheme: Scheme = _ANY_TARGET,
    keeps_shapes_free: bool = False,
    weights: OutputWeights = ALL_OUTPUTS,
) -> Network:
    """The network after each of the build's graph passes; itself if they change nothing."""
    # A build that is given the `layer_configs` that a search wrote must end up with the same graph.
    broad = [
        e
        for e in before_graph_passes(settings).layer_configs
        if "DEFAULT" in (*e.start_tensor_names, *e.end_tensor_names)
    ]
    has_wider = max(scheme.activation_bits) > settings.activation_bits and not scheme.dictates_types
    may_widen = has_wider and bool(settings.protect or settings.enable_auto or settings.layer_configs)
    outputs = network.outputs
    expected: list[Tensors] = []
    for method in chosen_methods(settings, GraphPass):
        with events.muted():  # the preflight has already warned about the user's entries
            types = place_types(network.model.graph, replace(settings, layer_configs=broad), scheme)
        probe = partial(Probe, network, samples, settings, weights)
        problem = GraphProblem(network, samples, method.name, types, keeps_shapes_free, may_widen, probe)
        if (model := method(settings).rewrite(problem)) is not None:
            expected = expected or _results(network, samples)
            choices, network = _choices(network), Network(model, network.device)
            found = _results(network, samples)
            for before, after in zip(expected, found, strict=True):
                changed = [name for name in outputs if not _same(before[name], after.get(name))]
                if changed and not any(_has_tipped(node, before, after) for node in choices):
                    raise CheckFailed(f"{method.name} changed the float model's output {changed[0]!r}.")
            expected = found
    return network


@torch.no_grad()
def _results(network: Network, samples: Samples) -> list[Tensors]:
    """For each of a few samples, the outputs and the tensors around each choice."""
    around = [value.name for node in _choices(network) for value in (*node.inputs, *node.outputs) if value]
    kept = [*network.outputs, *(name for name in around if name and name in network.activations)]
    batches = (batch for sample in islice(samples, _CHECKED_SAMPLES) for batch in network.batches([sample]))
    return [network.forward(batch, keep=kept) for batch in batches]


def _choices(network: Network) -> list[ir.Node]:
    return [node for node in network.nodes if node.op_type in DISCONTINUOUS]


def _has_tipped(choice: ir.Node, before: Tensors, after: Tensors) -> bool:
    """Whether the last bits of its inputs broke a tie the other way, as they may in a TopK."""
    inputs, results = (
        [name_of(value) for value in side if value and value.name in before.keys() & after.keys()]
        for side in (choice.inputs, choice.outputs)
    )
    read = [name for name in inputs if before[name].is_floating_point()]
    exact = results[-1:]  # a TopK's indices come last
    return (
        bool(read)
        and all(_same(before[name], after[name]) for name in read)
        and not all(torch.equal(before[name], after[name]) for name in exact)
    )


def _same(expected: Tensor, actual: Tensor | None) -> bool:
    """Skips integer outputs, as a change in the last bit may flip an ArgMax, and the infinities of a mask."""
    if actual is None or actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return True
    infinite = ~expected.isfinite()  # indexing by a mask would take ten times the tensor's memory
    error = (actual - expected).masked_fill_(infinite, 0).norm()
    return bool(error <= _TOLERANCE * expected.masked_fill(infinite, 0).norm())
