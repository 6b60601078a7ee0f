"""Lifts the weak channels of a tensor towards the strongest, so that they use more codes.

The readers' weights then become less even, except in a depthwise layer. So each way of balancing is priced by
the noise that the readers would make. It is fitted to half of the samples and priced on all, which charges
it for the values that it did not foresee. A tensor that gains little is left as it is.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qforge.core.editing import operand
from qforge.core.graph import channel_axis, has_weights, shape_of
from qforge.methods.channel_statistics import Channels, measure_channels
from qforge.methods.equalizers import only_raising
from qforge.quant.equalize.added_nodes import Additions
from qforge.quant.equalize.affine_blocks import find_affine_blocks
from qforge.quant.equalize.regions import Region
from qforge.quant.graph_pass import GraphPass, GraphProblem
from qforge.quant.method import register_method
from qforge.quant.tables import tied_layers

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_FLOORS = (0.0, 0.5, 0.9)
_LEAST_GAIN = 1.5
_WEIGHT_NOISE_LEFT = 0.25  # the share of nearest rounding's noise that the solver leaves
_PRICED_OUTPUTS = 64
_TINY = 1e-8


class _Recipe(NamedTuple):
    strength: float
    floor: float
    """The share of the channels, from the weakest, that are all lifted by the same factor."""
    centres: bool


@register_method("Balancing")
class Balancing(GraphPass):
    reads = "equalization.balance_strength equalization.max_gain"

    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        requantized = [] if problem.keeps_shapes_free else list(_requantized(problem))
        blocks = dict(find_affine_blocks(problem.network.model.graph))
        regions = [*problem.regions, *requantized, *blocks]
        read = {region: [value for node in region.readers if (value := node.inputs[0])] for region in regions}
        measured = measure_channels(
            problem, {v: region.tensors[v] for region in regions for v in read[region]}
        )
        factors = {}
        for region in regions:
            if not all(value in measured for value in read[region]):
                continue
            channels = Channels.joined([measured[value] for value in read[region]])
            readers = _Readers(region, problem, self)
            if recipe := self._choose(region, channels, readers):
                offsets, divisors = readers.fit(recipe, channels)
                if recipe.centres:
                    problem.shift(region, offsets)
                if not region.writers:  # a Mul divides them
                    # Multiples of 1/255 up to 1 are exact as 8-bit and as 16-bit codes.
                    factors[region] = np.ceil(255 * divisors.min() / divisors) / 255
                    divisors = 1 / factors[region]
                problem.divide(region, divisors)
        for region in filter(factors.__contains__, blocks):
            for node, index in blocks[region]:
                trailing = [1] * (len(shape_of(node.outputs[0])) - 2)
                problem.multiply(node, index, factors[region].reshape(-1, *trailing))
        if (model := problem.rescaled()) is None:
            return None
        additions = Additions(model)
        for region in filter(factors.__contains__, requantized):
            additions.feed(
                [(node, 0) for node in region.readers], "balanced", "Mul", factors[region].astype(np.float32)
            )
        return additions.result()

    def _choose(self, region: Region, channels: Channels, readers: "_Readers") -> _Recipe | None:
        given = self.settings.equalization.balance_strength
        strengths = _STRENGTHS if given is None else [given]
        recipes = [_Recipe(*each) for each in product(strengths, _FLOORS, {False, region.can_shift})]
        noise = {
            recipe: sum(readers.noise(*readers.fit(recipe, half), channels) for half in channels.halves) / 2
            for recipe in recipes
        }
        best = min(recipes, key=noise.__getitem__)
        as_it_is = readers.noise(np.zeros(region.channels), np.ones(region.channels), channels)
        return best if given is not None or 0 < noise[best] * _LEAST_GAIN < as_it_is else None


class _Readers:
    """The layers that read a region."""

    def __init__(self, region: Region, problem: GraphProblem, method: Balancing) -> None:
        self._settings = method.settings
        self._layers = []
        for node in region.readers:
            weights = problem.reader_weights(node)
            weights = weights[:, :, :: max(1, weights.shape[2] // _PRICED_OUTPUTS)]
            share = problem.reader_weights(node).shape[2] / weights.shape[2]
            activation = share * np.square(weights).sum((2, 3)).ravel() / 4 ** problem.input_bits(node)
            rounding = share * weights.shape[3] * _WEIGHT_NOISE_LEFT / 4 ** (problem.weight_bits(node) - 1)
            self._layers.append((np.abs(weights).max(3), activation, rounding))
        self._ranges = np.max([_relative_ranges(magnitudes) for magnitudes, *_ in self._layers], 0)

    def fit(self, recipe: _Recipe, channels: Channels) -> tuple[np.ndarray, np.ndarray]:
        """The offset to subtract from each channel, and what to divide it by after that."""
        offsets = channels.mean * recipe.centres
        peaks = channels.peaks(offsets)
        floored = peaks.clip(max(np.quantile(peaks, recipe.floor), _TINY))
        divisors = floored**recipe.strength / self._ranges.clip(1e-3) ** (1 - recipe.strength)
        return offsets, only_raising(divisors, floored, self._settings.equalization.max_gain)

    def noise(self, offsets: np.ndarray, divisors: np.ndarray, channels: Channels) -> float:
        """What rounding their inputs and their weights adds to the variance of their outputs, times 12."""
        low, high = ((end - offsets) / divisors for end in (channels.low, channels.high))
        span, total = max(high.max(), 0) - min(low.min(), 0), 0.0
        for magnitudes, activation, rounding in self._layers:
            groups = len(magnitudes)
            peaks = (magnitudes * divisors.astype(np.float32).reshape(groups, -1, 1)).max(1)
            peaks = peaks if self._settings.per_channel else np.full_like(peaks, peaks.max())
            variances = (channels.variance / divisors**2).reshape(groups, -1).sum(1)
            total += span**2 * (activation @ divisors**2) + rounding * (np.square(peaks).sum(1) @ variances)
        return total


def _requantized(problem: GraphProblem) -> Iterator[Region]:
    """Tensors that are written wide and narrowed for the layers that read them, as after BERT's norms.

    No writer can balance them, as a sum reads them too. But a Mul can, in the place of the narrowing.
    """
    covered = {value for region in problem.regions for value in region.tensors}
    tied = tied_layers(problem.network.model.graph)
    for value in problem.network.activations.values():
        readers = [
            node
            for node in value.consumers()
            if has_weights(node) and channel_axis(node) == -1 and node not in tied
            if len(operand(node, 1).consumers()) == 1  # a shared weight is to be stored once
            if problem.input_bits(node) < problem.tensor_bits(value) <= 16
        ]
        if readers and value not in covered:
            yield Region(shape_of(value)[-1], {value: -1}, readers=readers)


def _relative_ranges(magnitudes: np.ndarray) -> np.ndarray:
    """How near each input channel's weights come to their output channels' largest, as a root mean square."""
    relative = magnitudes / magnitudes.max(1, keepdims=True).clip(_TINY)
    return np.sqrt(np.square(relative).mean(2)).reshape(-1)
