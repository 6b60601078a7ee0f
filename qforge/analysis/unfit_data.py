"""Detects data that would silently ruin a model: constant, or scaled differently than in training.

Pixels of 0..255 are right for some models, so the data alone cannot tell. The first layer's output can: on
data like that of training, it is of the order of 1.
"""

from itertools import islice

import numpy as np
import torch

from qforge.config.inputs import DataSettings, input_config, input_processor
from qforge.config.schema import Layout
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec, has_weights, input_specs, name_of
from qforge.data import SampleSet
from qforge.data.constant import refuse_constant
from qforge.data.images import ImageDecoder
from qforge.data.preprocessing import image_channels, tensor_layout
from qforge.engine.network import Network

# Spreads of the first layer's output. On photos, common models give 0.5 to 8, and over 30 if those that
# expect normalised pixels get raw ones.
_LARGE, _SMALL = 16.0, 0.02
_MEASURED_SAMPLES = 8
_USUAL = {
    "ImageNet classifiers": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
    "pixels of 0..1, as for most YOLOs": ([0.0], [255.0]),
    "pixels of -1..1": ([127.5], [127.5]),
}


def refuse_unfit_data(
    config: DataSettings, network: Network, calibration: SampleSet | None, evaluation: SampleSet | None
) -> None:
    if calibration:
        refuse_constant(calibration)
    if evaluation and config.eval.dataset:
        refuse_constant(evaluation)
    if (samples := calibration or evaluation) and config.calibration.check_scale:
        for spec in input_specs(network.model):
            is_fed = spec.name not in config.quant.state_pairs.values()
            if is_fed and spec.dtype.kind == "f" and len(spec.shape) == 4 and image_channels(config, spec):
                _check_scale(config, network, samples, spec)


def _check_scale(config: DataSettings, network: Network, samples: SampleSet, spec: TensorSpec) -> None:
    values = [sample[spec.name] for sample in islice(samples, _MEASURED_SAMPLES)]
    processor, pixels = input_processor(config, spec.name), np.concatenate(values)
    if not np.isfinite(pixels).all():
        return
    spread = float(pixels.std(dtype=np.float64))
    if not spread or _SMALL <= spread <= _LARGE or not (measured := _response(network, spec.name, values)):
        return
    layer, response = measured
    if not (response > _LARGE if spread > _LARGE else response < _SMALL):
        return
    found = (
        f"The data of {spec.name!r} is not on the scale that the model was trained on: it spans "
        f"{pixels.min():.3g} to {pixels.max():.3g}, and the output of the first layer, {layer!r}, has a "
        f"spread of {response:.3g} where about 1 is usual."
    )
    way_out = "If the scale is right after all, set calibration.check_scale=false."
    images = samples.image_decoder(spec.name)
    if images is None:
        found += " Arrays are used as they are, without mean and std: save them normalised as in training."
        if pixels.min() >= 0 and pixels.max() <= 255 and (pixels == np.rint(pixels)).all():
            raise UserError(f"{found} {way_out}")
    elif not (processor.mean or processor.std):
        channels_last = tensor_layout(processor, spec.shape) is Layout.NHWC
        lines = _candidates(
            config, network, spec, pixels if channels_last else np.moveaxis(pixels, 1, -1), images
        )
        raise UserError("\n".join([f"{found} Add the mean and std of its training:", *lines, way_out]))
    elif (images.std < 1).all() and (np.abs(images.mean) <= 1).all():
        line = _line(config, network, spec, images.mean * 255, images.std * 255)
        raise UserError(
            f"{found} Its mean and std are for pixels of 0..1, but they apply to pixels of 0..255. Use:\n"
            f"    {line}\n{way_out}"
        )
    else:
        found += " Check its mean and std, which apply to pixels of 0..255."
    events.warn(f"{found} {way_out}")


@torch.no_grad()
def _response(network: Network, name: str, values: list[np.ndarray]) -> tuple[str, float] | None:
    """The first layer, and how much its output varies with this input, after any preprocessing nodes."""
    known, path = {name}, []
    for node in network.nodes:
        if all(
            value is None or value.const_value is not None or value.name in known for value in node.inputs
        ):
            path.append(node)
            known.update(map(name_of, node.outputs))
            if has_weights(node):
                break
    else:
        return None
    output, squares = name_of(path[-1].outputs[0]), []
    for value in values:
        [batch] = network.batches([{name: value}])
        flat = {name: torch.full_like(batch[name], float(batch[name].mean()))}  # gives the bias alone
        varied, steady = (network.run(path, inputs, [output])[output] for inputs in (batch, flat))
        squares.append(float((varied - steady).square().mean()))
    return name_of(path[-1]), float(np.sqrt(np.mean(squares)))


def _candidates(
    config: DataSettings, network: Network, spec: TensorSpec, pixels: np.ndarray, images: ImageDecoder
) -> list[str]:
    """Settings of mean and std that would suit the model, the likeliest first."""
    channels = pixels.shape[-1]
    usual = {use: pair for use, pair in _USUAL.items() if len(pair[0]) in (1, channels)}
    choices = {
        use: [np.array(each)[:: -1 if images.bgr else 1] for each in pair] for use, pair in usual.items()
    }
    own = {"these images' own": [pixels.mean((0, 1, 2)), np.maximum(pixels.std((0, 1, 2)), 1)]}
    choices = choices | own if channels == 3 else own | choices
    return [
        f"    {_line(config, network, spec, np.resize(mean, channels), np.resize(std, channels))}  # {use}"
        for use, (mean, std) in choices.items()
    ]


def _line(config: DataSettings, network: Network, spec: TensorSpec, mean: np.ndarray, std: np.ndarray) -> str:
    means, stds = (f"[{','.join(f'{value:g}' for value in each)}]" for each in (mean, std))
    entry = input_config(config, spec.name)
    if len(network.model.graph.inputs) > 1 and entry and not config.calibration.dataset:
        return f"calibration_mean: {means}, calibration_std: {stds}"  # the shorthand would set every input's
    return f"calibration.mean={means} calibration.std={stds}"
