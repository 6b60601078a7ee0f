"""What a config says about one input's pixels. Calibration and the run-time processors must agree on it."""

from collections.abc import Sequence

import numpy as np

from qforge.config.inputs import TensorSettings, input_config, input_processor
from qforge.config.schema import ColorSpace, InputProcessor, Layout
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.core.messages import counted
from qforge.data.decoded import DecodedOnce
from qforge.data.fitting import Fit
from qforge.data.images import MODES, ImageDecoder

CHANNELS = {ColorSpace.GRAY: 1, ColorSpace.RGB: 3, ColorSpace.BGR: 3, ColorSpace.RGBA: 4}


def channel_order(processor: InputProcessor) -> ColorSpace:
    """RGB or BGR. Nothing swaps them at run time, so AutoColorSpace means the order of `src_format`."""
    stated = processor.tensor_format
    order = processor.src_format if stated is ColorSpace.AutoColorSpace else stated
    return ColorSpace.BGR if order is ColorSpace.BGR else ColorSpace.RGB


def tensor_layout(processor: InputProcessor, shape: Sequence[int]) -> Layout:
    """Where it is unset, NCHW; unless the shape only makes sense as an image the other way."""
    if processor.tensor_layout is not None:
        return processor.tensor_layout
    only_nhwc = len(shape) in (3, 4) and shape[-1] in (1, 3) and min(shape[-3:-1]) > max(MODES)
    return Layout.NHWC if only_nhwc else Layout.NCHW


def changes_values(mean: Sequence[float], std: Sequence[float]) -> bool:
    return any(value != 0 for value in mean) or any(value != 1 for value in std)


def per_channel(
    mean: Sequence[float], std: Sequence[float], channels: int, tensor: str
) -> tuple[np.ndarray, np.ndarray]:
    """Mean and std with one FP32 value for each channel. A list of equal values fits any number."""
    arrays = []
    for field, values in (("mean", mean or [0.0]), ("std", std or [1.0])):
        if len(values) != channels and len(set(values)) > 1:
            raise UserError(
                f"The {field} of the input {tensor!r} has {len(values)} values, "
                f"but the input has {counted(channels, 'channel')}."
            )
        with np.errstate(over="ignore"):
            array = np.resize(np.array(values, np.float32), channels)
        if not np.isfinite(array).all() or (field == "std" and not array.all()):
            raise UserError(f"The {field} of the input {tensor!r} cannot be {list(values)}.")
        arrays.append(array)
    return arrays[0], arrays[1]


def image_channels(config: TensorSettings, spec: TensorSpec) -> int | None:
    """None if the input cannot take images."""
    layout = tensor_layout(input_processor(config, spec.name), spec.shape)
    channels = spec.shape[-1 if layout is Layout.NHWC else -3] if len(spec.shape) in (3, 4) else 0
    return channels if channels in MODES else None


def image_decoder(config: TensorSettings, spec: TensorSpec) -> DecodedOnce:
    processor = input_processor(config, spec.name)
    layout = tensor_layout(processor, spec.shape)
    channels = image_channels(config, spec)
    if channels is None:
        raise UserError(
            f"The input {spec.name!r} of shape {list(spec.shape)} cannot take images: as {layout} it "
            "does not have 1, 3 or 4 channels. Check tensor_layout, or give arrays as calibration data."
        )
    if CHANNELS.get(processor.tensor_format, channels) != channels:
        events.warn(
            f"The input {spec.name!r} has {counted(channels, 'channel')}, so its images are not "
            f"read as its tensor_format, {processor.tensor_format}, says."
        )
    mean, std = _image_normalisation(config, processor, channels)
    decoder = ImageDecoder(
        spec,
        channels_last=layout is Layout.NHWC,
        bgr=channel_order(processor) is ColorSpace.BGR,
        mean=mean,
        std=std,
        fit=Fit(
            config.calibration.fit or "stretch", config.calibration.crop_ratio, config.calibration.resize
        ),
    )
    return DecodedOnce(decoder)


def _image_normalisation(
    config: TensorSettings, processor: InputProcessor, channels: int
) -> tuple[np.ndarray, np.ndarray]:
    name = processor.tensor_name
    entry = input_config(config, name)
    if entry is not None and (entry.calibration_mean or entry.calibration_std):
        return per_channel(entry.calibration_mean, entry.calibration_std, channels, name)
    if entry is not None and changes_values(processor.mean, processor.std):
        events.warn(
            f"The input {name!r} has no calibration_mean or calibration_std, so its images are normalised "
            "with its input processor's mean and std, as at run time."
        )
    return per_channel(processor.mean, processor.std, channels, name)
