"""Calibration images on another scale than the model was trained on.

Pixels of 0..255 are right for some models, so the first layer is the witness: on the data that it was
trained for, its output is of the order of 1.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import onnx_ir as ir
import torch

from qforge.analysis.build_data import BuildData
from qforge.analysis.diagnoses.diagnosis import Diagnosis
from qforge.config.inputs import input_config, input_processor
from qforge.config.schema import BuildConfig, Layout
from qforge.core.graph import Sample, has_weights, name_of, shape_of
from qforge.core.operands import is_float
from qforge.data.images import IMAGE_SUFFIXES, MODES
from qforge.data.preprocessing import per_channel, tensor_layout
from qforge.engine.network import Network

_LARGE, _SMALL = 20.0, 0.02  # spreads, of the input and of the first layer's output
_MEASURED_SAMPLES = 32


def find_wrong_normalization(network: Network, data: BuildData, config: BuildConfig) -> Iterator[Diagnosis]:
    for value in filter(is_float, network.model.graph.inputs):
        name, shape = name_of(value), shape_of(value)
        axis = -1 if tensor_layout(input_processor(config, name), shape) is Layout.NHWC else 1
        if len(shape) != 4 or shape[axis] not in MODES:
            continue
        pixels = _by_channel(data.few, name, axis)
        spread = float(pixels.std(1).mean())
        if not spread or _SMALL <= spread <= _LARGE or not (path := _path_to_first_layer(value)):
            continue
        response = _response(network, path, {name: data.few[0][name]})
        if not (response > _LARGE if spread > _LARGE else response < _SMALL):
            continue
        found = (
            f"The calibration data of {name!r} looks wrongly normalised: it spans {pixels.min():.3g} to "
            f"{pixels.max():.3g}, and the output of the first layer, {path[-1].name!r}, has a spread of "
            f"{response:.3g} where about 1 is usual. "
        )
        if data.calibration is None or not data.calibration.names[0].lower().endswith(IMAGE_SUFFIXES):
            yield Diagnosis("normalization", found + "Arrays are used as they are: save them as in training.")
            continue
        pixels = _by_channel(islice(data.feeds, _MEASURED_SAMPLES), name, axis)
        mean, std, advice = _better_normalization(config, name, pixels)
        if len(network.model.graph.inputs) > 1:  # the shorthand would set every input's
            yield Diagnosis("normalization", f"{found}{advice} Try calibration_mean {mean} and std {std}.")
        else:
            yield Diagnosis(
                "normalization", found + advice, {"calibration.mean": mean, "calibration.std": std}
            )


def _by_channel(samples: Iterable[Sample], name: str, axis: int) -> np.ndarray:
    channels_first = np.moveaxis(np.concatenate([sample[name] for sample in samples]), axis, 0)
    return channels_first.reshape(len(channels_first), -1)


def _path_to_first_layer(value: ir.Value) -> list[ir.Node]:
    """Through whatever the model does to its input alone, such as its own normalisation."""
    path: list[ir.Node] = []
    while not (path and has_weights(path[-1])):
        readers = [
            n
            for n in value.consumers()
            if all(v is value or v.const_value is not None for v in n.inputs if v)
        ]
        if not readers:
            return []
        path.append(next(filter(has_weights, readers), readers[0]))
        value = path[-1].outputs[0]
    return path


@torch.no_grad()
def _response(network: Network, path: list[ir.Node], feed: Sample) -> float:
    """How much the first layer's output varies, its bias aside."""
    if not set(path) <= set(network.nodes):
        return 1.0
    [batch] = network.batches([feed])
    output = name_of(path[-1].outputs[0])
    flat = {name: torch.full_like(tensor, float(tensor.mean())) for name, tensor in batch.items()}
    varied, steady = (network.run(path, inputs, [output])[output] for inputs in (batch, flat))
    return float((varied - steady).square().mean().sqrt())


def _better_normalization(
    config: BuildConfig, name: str, pixels: np.ndarray
) -> tuple[list[float], list[float], str]:
    entry, processor = input_config(config, name), input_processor(config, name)
    stated = (entry.calibration_mean, entry.calibration_std) if entry else ([], [])
    mean, std = per_channel(*(stated if any(stated) else (processor.mean, processor.std)), len(pixels), name)
    if (std < 1).all() and (np.abs(mean) <= 1).all():
        mean, std = mean * 255, std * 255
        advice = "Its mean and std are for pixels of 0..1, but they apply to pixels of 0..255."
    else:
        mean, std = mean + std * pixels.mean(1), np.maximum(std * pixels.std(1), 1)
        advice = (
            "Use the mean and std of training, on the 0..255 scale (0 and 255 for most detectors). "
            "These values only standardise your own images."
        )
    return [round(float(x), 3) for x in mean], [round(float(x), 3) for x in std], advice
