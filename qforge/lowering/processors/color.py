"""The colour side of an input processor: YUV and Bayer sources, and the conversions that never happen."""

import math

from qforge.config.schema import ColorSpace, CSCMode, InputProcessor
from qforge.core.errors import UserError
from qforge.core.messages import counted
from qforge.data.preprocessing import CHANNELS, channel_order
from qforge.runtime.processors import Demosaic, YuvToColor

Shape = tuple[int, ...]

# BT.601. Rows are R, G and B; columns are Y, U, V and the bias.
_COLOR_ROWS: dict[CSCMode, list[tuple[float, ...]]] = {
    CSCMode.LimitedRange: [
        (1.164, 0, 1.596, -222.912),
        (1.164, -0.392, -0.813, 135.616),
        (1.164, 2.017, 0, -276.8),
    ],
    CSCMode.FullRange: [
        (1, 0, 1.402, -179.456),
        (1, -0.344136, -0.714136, 135.458816),
        (1, 1.772, 0, -226.816),
    ],
}
_GREY_ROW = {CSCMode.LimitedRange: (1.164, 0, 0, -18.624), CSCMode.FullRange: (1, 0, 0, 0)}


def yuv_source(processor: InputProcessor, pixels: Shape) -> tuple[YuvToColor, Shape]:
    """The step that gives NHWC `pixels`, and the shape that it is fed."""
    batch, height, width, channels = pixels
    planar = processor.src_format in (ColorSpace.YUV420SP, ColorSpace.YVU420SP)
    if width % 2 or (planar and height % 2):
        raise UserError(
            f"{processor.src_format} needs an even width{' and height' * planar}, but the image is "
            f"{width} wide and {height} high. Use padding or slicing to feed an even size."
        )
    step = YuvToColor(processor.src_format.value, _matrix(processor, channels))
    return step, (batch, height * 3 // 2, width, 1) if planar else (batch, height, width, 2)


def bayer_source(processor: InputProcessor, pixels: Shape) -> tuple[Demosaic, Shape]:
    """The step that gives NHWC `pixels`, and the shape that it is fed."""
    batch, height, width, channels = pixels
    if channels != 3 or min(height, width) < 3:
        raise UserError(
            f"RAW gives 3 channels of 3x3 or more, but the model takes {channels} of {height}x{width}."
        )
    return Demosaic(bgr=channel_order(processor) is ColorSpace.BGR), (batch, height, width, 1)


def unconverted_color(processor: InputProcessor, channels: int | None) -> list[str]:
    """Warnings for each colour setting that changes nothing. `channels` is None if it is no image."""
    source, wanted = processor.src_format, processor.tensor_format
    warnings = []
    if {source, wanted} == {ColorSpace.RGB, ColorSpace.BGR}:
        warnings.append(
            f"src_format is {source} and tensor_format is {wanted}, but, as in Pulsar2, the channels are "
            f"never swapped. Feed {wanted} at run time."
        )
    elif channels is not None and CHANNELS.get(source, channels) != channels:
        warnings.append(
            f"src_format is {source}, but only YUV and RAW are converted. Feed the model's own "
            f"{counted(channels, 'channel')} at run time."
        )
    if processor.csc_mode is not CSCMode.NoCSC and not source.is_yuv:
        warnings.append(f"csc_mode has no effect, since src_format is {source} and not YUV.")
    elif processor.csc_mat and processor.csc_mode is not CSCMode.Matrix:
        warnings.append(f"csc_mat has no effect, since csc_mode is {processor.csc_mode} and not Matrix.")
    return warnings


def _matrix(processor: InputProcessor, channels: int) -> list[float]:
    mode = processor.csc_mode
    if mode is CSCMode.NoCSC:
        raise UserError(f"{processor.src_format} needs a csc_mode: LimitedRange, FullRange or Matrix.")
    if channels == 1 and mode is not CSCMode.Matrix:
        return list(_GREY_ROW[mode])
    if channels != 3:
        raise UserError(f"csc_mode {mode} gives 3 channels, but the model takes {channels}.")
    if mode is CSCMode.Matrix:
        if len(processor.csc_mat) != 12 or not all(map(math.isfinite, processor.csc_mat)):
            raise UserError(f"csc_mode Matrix needs 12 finite numbers in csc_mat, not {processor.csc_mat}.")
        return list(processor.csc_mat)
    rows = _COLOR_ROWS[mode][:: -1 if channel_order(processor) is ColorSpace.BGR else 1]
    return [value for row in rows for value in row]
