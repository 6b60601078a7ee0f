"""Gives every sharing group its scale, from one pass of the float model that stores no activations."""

import math
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core.errors import UserError
from qforge.core.graph import SENTINEL, Samples, attribute, name_of, npu_outputs
from qforge.core.op_traits import BOUNDED, CLAMPS, GLOBAL_MEANS, SHARES_GRID
from qforge.core.operands import sole_reader
from qforge.core.plan import Datapath, Grid, IntType
from qforge.engine.identity import NetworkIdentity
from qforge.engine.network import Network, Watch
from qforge.frontend.attention import MASK_MAGNITUDE
from qforge.quant.annotate import Annotation
from qforge.quant.flat_ends import Span, span_that_matters
from qforge.quant.observers import Observer, SharedObservations, grid_for, observer_class
from qforge.quant.probing import ALL_OUTPUTS, OutputWeights, Probe
from qforge.quant.protection import meanings

_MASKED = MASK_MAGNITUDE / 2  # no real logit goes this far below zero
_HEADROOM = 1.5

Sources = tuple[ir.Value, ...]
"""The tensors and constants whose values one grid must cover."""


def unclipped_groups(graph: ir.Graph, annotation: Annotation) -> set[str]:
    """The groups that keep their min/max range under any method, as their rare large values matter most."""
    groups = {annotation.plan.tensors.get(name_of(end), "") for end in (*graph.inputs, *npu_outputs(graph))}
    exact = meanings.whole_numbers(graph) | meanings.coordinates(graph) | meanings.infinities(graph)
    for group, sources in annotation.sources.items():
        for value in sources:
            if annotation.plan.has_only_a_range(name_of(value)):
                groups.add(group)
            if _is_bounded(value) or value in exact or _softmax_of(value) or _is_averaged(value):
                groups.add(group)
    return groups - {""}


def calibrate_ranges(
    network: Network,
    annotation: Annotation,
    samples: Samples,
    settings: QuantConfig,
    weights: OutputWeights = ALL_OUTPUTS,
) -> None:
    if not annotation.calibrated:
        Ranges(network, samples, settings, weights).calibrate(annotation)


class Ranges:
    """Observes each set of tensors once, however many annotations it is asked to calibrate."""

    def __init__(
        self, network: Network, samples: Samples, settings: QuantConfig, weights: OutputWeights = ALL_OUTPUTS
    ) -> None:
        self._network, self._samples, self._settings, self._weights = network, samples, settings, weights
        graph = network.model.graph
        self._whole = meanings.whole_numbers(graph)
        self._near_whole = self._whole | meanings.origins(meanings.rounded_to_whole(graph), SHARES_GRID)
        self._masked = {value for value in meanings.masked_logits(graph) if value.const_value is None}
        self._infinite = meanings.may_be_infinite(graph)
        self._observers: dict[Sources, Observer] = {}
        self._grids: dict[tuple[Sources, IntType, Span], Grid] = {}

    def calibrate(self, annotation: Annotation) -> None:
        self.observe(annotation)
        groups = annotation.plan.groups

        def scale_of(value: ir.Value) -> float:
            if (group := annotation.plan.tensors.get(name_of(value))) is None:
                return 0.0
            observer = self._observers[tuple(annotation.sources[group])]
            return grid_for(observer.low, observer.high, groups[group].dtype).scale

        for name, sources in annotation.sources.items():
            key = tuple(sources), groups[name].dtype, span_that_matters(sources, scale_of)
            if key not in self._grids:
                self._grids[key] = self._grid(*key, annotation.plan.datapath)
            groups[name] = self._grids[key]
        annotation.calibrated = True

    def observe(self, annotation: Annotation) -> None:
        """One pass over the samples, if any of `annotation.sources` has not been seen yet."""
        new = {n: tuple(each) for n, each in annotation.sources.items() if tuple(each) not in self._observers}
        if new:
            unclipped = unclipped_groups(self._network.model.graph, annotation)
            method = observer_class(self._settings.calibration_method)
            methods = dict.fromkeys(new.values(), method)
            methods |= {sources: Observer for name, sources in new.items() if name in unclipped}
            self._observers |= self._network.retrying(lambda: self._observe(methods))

    def _grid(self, sources: Sources, dtype: IntType, span: Span, datapath: Datapath) -> Grid:
        observer = self._observers[sources].within(*span)
        # At 16 bits, leaving room for larger values than calibration saw costs far less than clipping them.
        has_bits_to_spare = self._settings.protect and dtype.bits >= 16 and not datapath.snaps
        room = _HEADROOM if has_bits_to_spare and not all(map(_is_bounded, sources)) else 1
        low, high = observer.range(dtype)
        grid = grid_for(low * room, high * room, dtype)
        if self._near_whole.isdisjoint(sources) or grid.scale > room:  # too coarse for whole numbers
            return grid
        room = room if grid.scale < 1 else 1  # give up the headroom if it would skip whole numbers
        only_whole = self._whole.issuperset(sources)
        return _holding_whole_numbers(observer.low * room, observer.high * room, dtype, only_whole)

    def _observe(self, methods: Mapping[Sources, type[Observer]]) -> dict[Sources, Observer]:
        observers = {sources: method(self._settings) for sources, method in methods.items()}
        depth = self._settings.observer.softmax_depth
        shared = SharedObservations(NetworkIdentity(self._network), self._samples, depth)
        unseen = {key: each for key, each in observers.items() if not shared.fill(each, [*map(name_of, key)])}
        if unseen:
            self._show(unseen)
            for sources, observer in unseen.items():
                shared.keep(observer, [*map(name_of, sources)])
        if weighing := {sources: each for sources, each in observers.items() if each.weighs}:
            self._show_gradients(weighing)
        return observers

    def _show_gradients(self, observers: Mapping[Sources, Observer]) -> None:
        watching = defaultdict(list)
        for sources, observer in observers.items():
            for value in sources:
                watching[name_of(value)].append(observer)

        def see(name: str, tensor: Tensor, gradient: Tensor) -> None:
            for observer in watching[name]:
                observer.weigh(tensor, gradient)

        probe = Probe(self._network, self._samples, self._settings, self._weights)
        probe.show(watching, see, self._settings.observer.gradient_samples)

    @torch.no_grad()
    def _show(self, observers: Mapping[Sources, Observer]) -> None:
        network, watching = self._network, defaultdict(list)
        for sources, observer in observers.items():
            for value in sources:
                watching[name_of(value)].append((value, observer))

        def see(name: str, tensor: Tensor) -> None:
            for value, observer in watching.get(name, ()):
                try:
                    observer.observe(self._what_matters(value, tensor))
                except FloatingPointError:
                    producer = value.producer()
                    source = f" (from node {producer.name!r})" if producer else ""
                    raise UserError(
                        f"Tensor {name!r}{source} holds NaN or infinity during calibration, so it has no "
                        "range. Check the data's mean and std, or cut the model before it with output_names."
                    ) from None

        for name, [(value, _), *_] in watching.items():
            if value.const_value is not None:
                see(name, network.constant(value))
        for batch in network.tracked_batches(self._samples, "Calibrating"):
            network.forward(batch, Watch(see), keep=())

    def _what_matters(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """The values that the grid must hold. Masks and infinities only have to saturate."""
        # Softmax gives zero for values far below their row's largest, so those can be clipped.
        if softmax := _softmax_of(value):
            axis = attribute(softmax, "axis", -1)
            largest = tensor.amax(axis + (axis >= 0), keepdim=True)
            floor = largest - self._settings.observer.softmax_depth
            return torch.where(largest < -_MASKED, 0.0, tensor.maximum(floor))
        if value in self._masked:
            return _with_stand_ins(tensor, tensor < -_MASKED)
        return _with_stand_ins(tensor, tensor.abs() > SENTINEL) if value in self._infinite else tensor


def _with_stand_ins(tensor: Tensor, is_sentinel: Tensor) -> Tensor:
    """Replaces masks and infinities by a value well beyond the real ones, but not too large for a grid."""
    if not is_sentinel.any():
        return tensor
    peak = float(torch.where(is_sentinel, 0.0, tensor).abs().max())
    return torch.where(is_sentinel, tensor.sign() * (4 * peak + 64 if peak else MASK_MAGNITUDE), tensor)


def _holding_whole_numbers(low: float, high: float, dtype: IntType, only_whole: bool) -> Grid:
    """If the scale is a power of two, every whole number has a code. Spare codes go to both ends."""
    scale = 2.0 ** math.ceil(math.log2(grid_for(low, high, dtype).scale))
    scale = max(scale, 1.0) if only_whole else scale
    # Unsigned 8-bit values keep a zero point of 0.
    spare = (dtype.qmax - (high - low) / scale) * (dtype.bits > 8 or low < 0)
    return Grid(dtype, scale, 0 if dtype.signed else min(round(spare / 2 - low / scale), dtype.qmax))


def _is_bounded(value: ir.Value) -> bool:
    producer = value.producer()
    return value.const_value is not None or bool(producer and producer.op_type in BOUNDED)


def _is_averaged(value: ir.Value) -> bool:
    """Whether the tensor feeds only a global mean, which averages out rounding errors but not clipping."""
    while reader := sole_reader(value):
        if reader.op_type not in CLAMPS | {"Add"}:
            return reader.op_type in GLOBAL_MEANS
        value = reader.outputs[0]
    return False


def _softmax_of(value: ir.Value) -> ir.Node | None:
    reader = sole_reader(value)
    return reader if reader and reader.op_type == "Softmax" and value.const_value is None else None
