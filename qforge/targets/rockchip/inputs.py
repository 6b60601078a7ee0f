"""How a board is fed each input. Its runtime takes every 4-D input as NHWC, and normalises it by channel."""

from dataclasses import dataclass

import numpy as np

from qforge.config.fields import changed_fields
from qforge.config.inputs import input_config, input_processor
from qforge.config.schema import BuildConfig, DataFormat, Layout
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.data.preprocessing import (
    changes_values,
    channel_order,
    image_channels,
    per_channel,
    tensor_layout,
)

TO_NHWC = (0, 2, 3, 1)

# Of an input processor's settings, those that describe the model, and what the runtime can be fed.
_OF_THE_MODEL = ("tensor_name", "tensor_format", "tensor_layout", "mean", "std")
_FED = {"src_format": ("RGB", "BGR", "GRAY", "RGBA"), "src_layout": ("NHWC",), "src_dtype": ("U8", "FP32")}


def refuse_other_processing(config: BuildConfig) -> None:
    """Refuses what the runtime cannot do, as the board file would then not match the config."""
    keys = [f"compiler.{key}" for key in changed_fields(config.compiler) if "batch" in key]
    keys += ["output_processors"] * bool(config.output_processors)
    for number, processor in enumerate(config.input_processors):
        keys += [
            f"input_processors[{number}].{key}"
            for key, value in changed_fields(processor).items()
            if key not in _OF_THE_MODEL and value not in _FED.get(key, ())
        ]
    if keys:
        raise UserError(
            f"{', '.join(keys)}: a Rockchip model takes NHWC of one shape, and applies only a mean and std. "
            "Remove this, and do that work in your application."
        )


@dataclass(frozen=True)
class BoardInput:
    spec: TensorSpec
    """The input as the user's model declares it."""
    shape: tuple[int, ...]
    """Its shape in the toolkit's copy of the model, where an input with a mean and std is always NCHW."""
    channels_last: bool
    """Whether the user's model takes it as NHWC instead."""
    mean: np.ndarray
    std: np.ndarray
    color: str = ""
    """The order of an image's channels; empty for other data."""

    @classmethod
    def of(cls, config: BuildConfig, spec: TensorSpec) -> "BoardInput":
        processor, data = input_processor(config, spec.name), input_config(config, spec.name)
        is_image = data and data.calibration_format == DataFormat.Image and image_channels(config, spec)
        shape, channels_last = spec.shape, False
        if is_image or changes_values(processor.mean, processor.std):
            if len(shape) not in (3, 4):
                raise UserError(
                    f"Rockchip's runtime has a mean and std only for images, and the input {spec.name!r} has "
                    f"the shape {list(shape)}. Normalise it in the model, or before you feed it."
                )
            channels_last = tensor_layout(processor, shape) is Layout.NHWC
            shape = (1, *shape)[-4:]
            shape = (shape[0], shape[3], *shape[1:3]) if channels_last else shape
        channels = shape[1] if len(shape) > 1 else 1
        color = (
            {1: "gray", 3: channel_order(processor), 4: f"{channel_order(processor)}A"} if is_image else {}
        )
        mean, std = per_channel(processor.mean, processor.std, channels, spec.name)
        return cls(spec, shape, channels_last, mean, std, str(color.get(channels, "")))

    @property
    def is_normalised(self) -> bool:
        return changes_values(self.mean.tolist(), self.std.tolist())

    @property
    def fed_shape(self) -> list[int]:
        return [self.shape[axis] for axis in TO_NHWC] if len(self.shape) == 4 else list(self.shape)

    def as_fed(self, values: np.ndarray) -> np.ndarray:
        """What the board must be given for the model to see `values`."""
        if len(self.shape) != 4:
            return values
        fed = (
            values.reshape(self.fed_shape)
            if self.channels_last
            else values.reshape(self.shape).transpose(TO_NHWC)
        )
        if fed.dtype.kind != "f":
            return fed
        fed = fed * self.std + self.mean
        pixels = np.rint(fed).clip(0, 255).astype(np.uint8)
        return pixels if self.color and np.allclose(fed, pixels, atol=0.1) else fed

    def __str__(self) -> str:
        kind = f"uint8 {self.color} pixels" if self.color else str(self.spec.dtype)
        order = " (NHWC)" * (len(self.shape) == 4)
        return f"{self.spec.name!r} as {kind} of shape {self.fed_shape}{order}"
