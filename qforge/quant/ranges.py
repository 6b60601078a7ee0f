"""Gives every sharing group its scale, from one pass of the float model that holds no activations."""

from collections import defaultdict

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core.errors import UserError
from qforge.core.graph import Samples, attribute, name_of, npu_outputs
from qforge.core.op_traits import BOUNDED, CLAMPS, GLOBAL_MEANS
from qforge.core.operands import sole_reader
from qforge.engine.identity import NetworkIdentity
from qforge.engine.network import Network, Watch
from qforge.quant.annotate import Annotation
from qforge.quant.observers import Observer, SharedObservations, grid_for, observer_class

_MASKED = -5000.0  # the frontend leaves every mask sentinel below this, and no real logit goes there


def unclipped_groups(graph: ir.Graph, annotation: Annotation) -> set[str]:
    """Groups that keep min/max under any method: ends, constants, probabilities, logits, pooled maps."""
    groups = {annotation.plan.tensors.get(name_of(end), "") for end in (*graph.inputs, *npu_outputs(graph))}
    for group, sources in annotation.sources.items():
        for value in sources:
            producer = value.producer()
            if (
                value.const_value is not None
                or (producer and producer.op_type in BOUNDED)
                or _softmax_of(value)
                or _is_averaged(value)
            ):
                groups.add(group)
    return groups - {""}


def _is_averaged(value: ir.Value) -> bool:
    """Whether all of it goes into a global mean, which averages rounding out, but not clipping."""
    while reader := sole_reader(value):
        if reader.op_type not in CLAMPS | {"Add"}:
            return reader.op_type in GLOBAL_MEANS
        value = reader.outputs[0]
    return False


def calibrate_ranges(
    network: Network, annotation: Annotation, samples: Samples, settings: QuantConfig
) -> None:
    groups = annotation.plan.groups
    for group, observer in observe(network, annotation, samples, settings).items():
        groups[group] = grid_for(*observer.range(groups[group].dtype), groups[group].dtype)


def observe(
    network: Network, annotation: Annotation, samples: Samples, settings: QuantConfig
) -> dict[str, Observer]:
    """For each key of `annotation.sources`, an observer that has seen them on all the samples."""
    return network.retrying(lambda: _observe(network, annotation, samples, settings))


def _observe(
    network: Network, annotation: Annotation, samples: Samples, settings: QuantConfig
) -> dict[str, Observer]:
    method = observer_class(settings.calibration_method)
    unclipped = unclipped_groups(network.model.graph, annotation)
    observers = {
        group: (Observer if group in unclipped else method)(settings) for group in annotation.sources
    }
    tensors = {group: [*map(name_of, sources)] for group, sources in annotation.sources.items()}
    depth = settings.observer.softmax_depth
    shared = SharedObservations(NetworkIdentity(network), samples, depth)
    if unseen := {group: each for group, each in observers.items() if not shared.fill(each, tensors[group])}:
        _show(network, annotation, samples, unseen, depth)
        for group, observer in unseen.items():
            shared.keep(observer, tensors[group])
    return observers


@torch.no_grad()
def _show(
    network: Network, annotation: Annotation, samples: Samples, observers: dict[str, Observer], depth: float
) -> None:
    watching = defaultdict(list)
    for group, observer in observers.items():
        for value in annotation.sources[group]:
            watching[name_of(value)].append((value, observer))

    def see(name: str, tensor: Tensor) -> None:
        for value, observer in watching.get(name, ()):
            try:
                observer.observe(_what_matters(value, tensor, depth))
            except FloatingPointError:
                producer = value.producer()
                source = f" (from node {producer.name!r})" if producer else ""
                raise UserError(
                    f"Tensor {name!r}{source} holds NaN or infinity during calibration, so it has no range."
                    " Check the data's mean and std, or cut the model before it with output_names."
                ) from None

    for name, [(value, _), *_] in watching.items():
        if value.const_value is not None:
            see(name, network.constant(value))
    for batch in network.tracked_batches(samples, "Calibrating"):
        network.forward(batch, Watch(see), keep=())


def _softmax_of(value: ir.Value) -> ir.Node | None:
    reader = sole_reader(value)
    return reader if reader and reader.op_type == "Softmax" and value.const_value is None else None


def _what_matters(value: ir.Value, tensor: Tensor, depth: float) -> Tensor:
    """Softmax sends whatever lies far below its row's largest to zero, so masks may simply saturate."""
    softmax = _softmax_of(value)
    if softmax is None:
        return tensor
    axis = attribute(softmax, "axis", -1)
    largest = tensor.amax(axis + (axis >= 0), keepdim=True)
    return torch.where(largest < _MASKED, 0.0, tensor.maximum(largest - depth))
