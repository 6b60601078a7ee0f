"""The errors by layer that every build reports, from one cheap pass of both models side by side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qforge.analysis.distribution import Draw
from qforge.analysis.layers import LayerError, empty_errors, find_layers, run_alone
from qforge.core import events
from qforge.core.graph import Sample, name_of, shape_of
from qforge.core.plan import QuantPlan
from qforge.engine.network import Network, Tensors
from qforge.quant.fake_quantized import FakeQuantized

OWN_ERROR_SAMPLES = 1
DRAWN_PER_SAMPLE = 2048
_LARGE_MODEL = 1_000_000  # values computed for one sample
_SAMPLES_OF_A_LARGE_MODEL = 2


@dataclass(frozen=True)
class Survey:
    samples: int
    accumulated: list[LayerError]
    """Each layer's error, including that of all the layers before it."""
    own: list[LayerError]
    """Each layer's error when it reads the float model's tensors, on the first `OWN_ERROR_SAMPLES`."""
    draws: dict[str, Draw]
    """A random sample of the values of each tensor of the float model."""


@torch.no_grad()
def survey_layers(network: Network, plan: QuantPlan, samples: Sequence[Sample]) -> Survey:
    if not samples:
        return Survey(0, [], [], {})
    if sum(math.prod(shape_of(value)) for value in network.activations.values()) > _LARGE_MODEL:
        samples = samples[:_SAMPLES_OF_A_LARGE_MODEL]
    walk = _Walk(network, plan)
    with events.progress("Comparing layers", len(samples)) as advance:
        for number, sample in enumerate(samples):
            walk.add(sample, also_alone=number < OWN_ERROR_SAMPLES)
            advance(1)
    return Survey(len(samples), list(walk.accumulated.values()), list(walk.own.values()), walk.draws)


class _Walk:
    """Both models advance a layer at a time, so only the tensors that are still needed are held."""

    def __init__(self, network: Network, plan: QuantPlan) -> None:
        self._network, self._hooks = network, FakeQuantized(network, plan)
        self._layers = find_layers(network.nodes, plan)
        self._last_reader = {name: layer for layer in self._layers for name in layer.inputs}
        self.accumulated, self.own = empty_errors(self._layers, plan), empty_errors(self._layers, plan)
        self.draws: dict[str, Draw] = {}

    def add(self, sample: Sample, also_alone: bool) -> None:
        network, hooks = self._network, self._hooks
        [exact] = network.batches([sample])
        quantized = {name: hooks.write(name, tensor) for name, tensor in exact.items()}
        self._draw(exact, [*exact])
        for layer in self._layers:
            written = [*map(name_of, layer.outputs)]
            done = [name for name in {*layer.inputs, *written} if self._last_reader.get(name, layer) is layer]
            exact |= network.run(layer.nodes, {name: exact[name] for name in layer.inputs}, written)
            self._draw(exact, written)
            if also_alone:
                _compare(self.own, exact, run_alone(network, hooks, layer, exact))
            outputs = {name: exact[name] for name in written}
            exact = {name: tensor for name, tensor in exact.items() if name not in done}
            quantized |= network.run(layer.nodes, {n: quantized[n] for n in layer.inputs}, written, hooks)
            _compare(self.accumulated, outputs, {name: quantized[name] for name in written})
            quantized = {name: tensor for name, tensor in quantized.items() if name not in done}

    def _draw(self, exact: Tensors, names: list[str]) -> None:
        for name in names:
            if exact[name].is_floating_point() and (draw := Draw.of(_flat(exact[name]), DRAWN_PER_SAMPLE)):
                self.draws[name] = self.draws[name] + draw if name in self.draws else draw


def _compare(errors: dict[str, LayerError], exact: Tensors, found: Tensors) -> None:
    for name, tensor in found.items():
        errors[name].add(_flat(exact[name]), _flat(tensor))


def _flat(batch_of_one: Tensor) -> np.ndarray:
    """Images are held channels-last, and reading them in that order saves a copy."""
    tensor = batch_of_one[0]
    return (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).flatten().cpu().numpy()
