"""Rewrites that keep the float outputs: rotation, and three ways to pick a divisor for each channel."""

import math
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.errors import CheckFailed
from qforge.core.graph import Samples, has_weights, name_of
from qforge.engine.network import Network, Watch
from qforge.quant.equalize.regions import Region, find_regions
from qforge.quant.equalize.rescaler import Rescaler
from qforge.quant.equalize.rotation import rotate

_TINY = 1e-8
_CHECKED_SAMPLES = 2
_TOLERANCE = 1e-3

Peaks = dict[str, np.ndarray]
"""The largest magnitude in each channel of a tensor."""


def equalize(network: Network, samples: Samples, settings: QuantConfig) -> Network:
    """The network after each equaliser that is switched on; itself if they change nothing."""
    for name, enabled, rewrite in (
        ("Cross-layer equalisation", settings.enable_equalization, _equalize_weights),
        ("Rotation", settings.enable_rotation, _rotate),
        ("SmoothQuant", settings.enable_smooth_quant, _smooth),
        ("Channel balancing", settings.enable_balancing, _balance),
    ):
        if enabled:
            rescaler = Rescaler(network.model)
            count = rewrite(list(find_regions(network.model.graph)), rescaler, network, samples, settings)
            events.note(f"{name}: changed the channels of {count} tensor groups.")
            if count:
                rewritten = Network(rescaler.result(), network.device)
                _check_same_outputs(name, network, rewritten, samples)
                network = rewritten
    return network


def _equalize_weights(
    regions: list[Region], rescaler: Rescaler, network: Network, samples: Samples, settings: QuantConfig
) -> int:
    """arXiv:1906.04721. Gives each channel the same weight range on both sides."""
    regions = [region for region in regions if all(map(has_weights, region.writers))]
    limit = settings.equalization.max_gain
    totals = [np.ones(region.channels) for region in regions]
    for _ in range(settings.equalization.sweeps):
        for region, total in zip(regions, totals, strict=True):
            made, read = rescaler.writer_ranges(region), rescaler.reader_ranges(region)
            wanted = np.where(np.minimum(made, read) > _TINY, np.sqrt(made / read.clip(_TINY)), 1)
            divisors = (total * wanted).clip(1 / limit, limit) / total
            rescaler.divide(region, divisors)
            total *= divisors
    return len(regions)


def _rotate(
    regions: list[Region], rescaler: Rescaler, network: Network, samples: Samples, settings: QuantConfig
) -> int:
    return sum(rotate(region, rescaler, settings) for region in regions if region.is_linear)


def _smooth(
    regions: list[Region], rescaler: Rescaler, network: Network, samples: Samples, settings: QuantConfig
) -> int:
    """arXiv:2211.10438, on the share of regions that the threshold gives, worst outliers first."""
    peaks = _channel_peaks(network, samples, regions)
    read = [(region, _read_peaks(region, peaks)) for region in regions]
    read.sort(key=lambda pair: np.median(pair[1]) / max(pair[1].max(), _TINY))
    chosen = read[: math.ceil(settings.smooth_quant_threshold * len(read))]
    strength = settings.smooth_quant_strength
    for region, peak in chosen:
        divisors = peak.clip(1e-5) ** strength / rescaler.reader_ranges(region).clip(1e-5) ** (1 - strength)
        rescaler.divide(region, _only_raising(divisors, peak, settings.equalization.max_gain))
    return len(chosen)


def _balance(
    regions: list[Region], rescaler: Rescaler, network: Network, samples: Samples, settings: QuantConfig
) -> int:
    """Lifts the weak channels of every region towards the strongest, so that they get more of the grid.

    A reader with one input channel for each scale (depthwise) pays nothing for that. Any other reader's
    weights become less even, so the two ranges meet part of the way.
    """
    constants = settings.equalization
    peaks = _channel_peaks(network, samples, regions)
    for region in regions:
        peak = _read_peaks(region, peaks)
        ranges = [_relative_ranges(weights) for weights in map(rescaler.reader_weights, region.readers)]
        free = settings.per_channel and all(
            rescaler.reader_weights(node).shape[1] == 1 for node in region.readers
        )
        strength = 1.0 if free else constants.balance_strength
        divisors = peak.clip(_TINY) ** strength / np.max(ranges, 0).clip(1e-3) ** (1 - strength)
        rescaler.divide(region, _only_raising(divisors, peak, constants.max_gain))
    return len(regions)


def _relative_ranges(weights: np.ndarray) -> np.ndarray:
    """How near each input channel's weights come to their output channels' largest, as a root mean square."""
    magnitudes = np.abs(weights).max(3)
    relative = magnitudes / magnitudes.max(1, keepdims=True).clip(_TINY)
    return np.sqrt(np.square(relative).mean(2)).reshape(-1)


def _only_raising(divisors: np.ndarray, peak: np.ndarray, max_gain: float) -> np.ndarray:
    """The same proportions, sized so that the tensor's range stays. Silent channels are left alone."""
    alive = peak > _TINY
    if not alive.any():
        return np.ones_like(peak)
    divisors = divisors * (peak / divisors).max() / peak.max()
    return np.where(alive, divisors.clip(1 / max_gain, max_gain), 1)


def _read_peaks(region: Region, peaks: Peaks) -> np.ndarray:
    return np.max([peaks[name_of(reader.inputs[0])] for reader in region.readers], 0)


@torch.no_grad()
def _channel_peaks(network: Network, samples: Samples, regions: list[Region]) -> Peaks:
    axes = {
        name_of(value): region.tensors[value]
        for region in regions
        for reader in region.readers
        if (value := reader.inputs[0]) is not None
    }
    peaks: dict[str, Tensor] = {}

    def see(name: str, tensor: Tensor) -> None:
        if name in axes:
            rows = tensor.movedim(axes[name] + 1, -1).flatten(0, -2)
            peak = torch.maximum(rows.amax(0), -rows.amin(0))
            peaks[name] = torch.maximum(peaks.get(name, peak), peak)

    def measure() -> None:
        for batch in network.tracked_batches(samples, "Measuring channels"):
            network.forward(batch, Watch(see), keep=())

    if axes:
        network.retrying(measure)
    return {name: peak.cpu().numpy() for name, peak in peaks.items()}


@torch.no_grad()
def _check_same_outputs(rewrite: str, before: Network, after: Network, samples: Samples) -> None:
    for batch in before.batches(islice(samples, _CHECKED_SAMPLES)):
        expected, actual = before.forward(batch), after.forward(batch)
        for name, tensor in expected.items():
            if tensor.is_floating_point() and (actual[name] - tensor).norm() > _TOLERANCE * tensor.norm():
                raise CheckFailed(f"{rewrite} changed the float model's output {name!r}.")
