"""The errors by layer that every build reports, from one cheap pass of both models side by side."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qforge.analysis.distribution import Draw
from qforge.analysis.layers import Layer, LayerError, empty_errors, find_layers, run_alone
from qforge.core import events
from qforge.core.graph import Sample, name_of, shape_of
from qforge.core.plan import QuantPlan
from qforge.engine.network import Network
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


class _Versions(NamedTuple):
    name: str
    exact: Tensor
    quantized: Tensor
    alone: Tensor | None


@torch.no_grad()
def survey_layers(network: Network, plan: QuantPlan, samples: Sequence[Sample]) -> Survey:
    if not samples:
        return Survey(0, [], [], {})
    if sum(math.prod(shape_of(value)) for value in network.activations.values()) > _LARGE_MODEL:
        samples = samples[:_SAMPLES_OF_A_LARGE_MODEL]
    layers, hooks = find_layers(network.nodes, plan), FakeQuantized(network, plan)
    accumulated, own = empty_errors(layers, plan), empty_errors(layers, plan)
    draws: dict[str, Draw] = {}
    with events.progress("Comparing layers", len(samples)) as advance:
        for number, sample in enumerate(samples):
            for name, exact, quantized, alone in _walk(
                network, hooks, layers, sample, number < OWN_ERROR_SAMPLES
            ):
                values = _flat(exact)
                if name in accumulated:
                    accumulated[name].add(values, _flat(quantized))
                if alone is not None:
                    own[name].add(values, _flat(alone))
                if values.dtype.kind == "f" and (draw := Draw.of(values, DRAWN_PER_SAMPLE)):
                    draws[name] = draws[name] + draw if name in draws else draw
            advance(1)
    return Survey(len(samples), list(accumulated.values()), list(own.values()), draws)


def _walk(
    network: Network, hooks: FakeQuantized, layers: Sequence[Layer], sample: Sample, also_alone: bool
) -> Iterator[_Versions]:
    """Both models advance a layer at a time, so only the tensors that are still needed are held."""
    [exact] = network.batches([sample])
    quantized = {name: hooks.write(name, tensor) for name, tensor in exact.items()}
    yield from (_Versions(name, exact[name], quantized[name], None) for name in quantized)
    last_reader = {name: layer for layer in layers for name in layer.inputs}
    for layer in layers:
        written = [*map(name_of, layer.outputs)]
        alone = run_alone(network, hooks, layer, exact) if also_alone else {}
        exact |= network.run(layer.nodes, {name: exact[name] for name in layer.inputs}, written)
        quantized |= network.run(
            layer.nodes, {name: quantized[name] for name in layer.inputs}, written, hooks
        )
        yield from (_Versions(name, exact[name], quantized[name], alone.get(name)) for name in written)
        for name in {*layer.inputs, *written}:
            if last_reader.get(name, layer) is layer:
                del exact[name], quantized[name]


def _flat(batch_of_one: Tensor) -> np.ndarray:
    """Images are held channels-last, and reading them in that order saves a copy."""
    tensor = batch_of_one[0]
    return (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).flatten().cpu().numpy()
