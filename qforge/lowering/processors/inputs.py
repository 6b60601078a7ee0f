"""An input's chain. In order: colour, layout, slicing, padding, scale, mean and std, type."""

import numpy as np

from qforge.config.schema import ColorSpace, DataType, InputProcessor, Layout
from qforge.core import events
from qforge.core.errors import UserError
from qforge.core.graph import TensorSpec
from qforge.core.messages import blaming
from qforge.data.preprocessing import changes_values, per_channel, tensor_layout
from qforge.lowering.processors.color import Shape, bayer_source, unconverted_color, yuv_source
from qforge.runtime.processors import Cast, Chain, Dequantize, Normalize, Pad, Step, Transpose, Trim

_DTYPES = {
    DataType.U8: "uint8",
    DataType.S8: "int8",
    DataType.U16: "uint16",
    DataType.S16: "int16",
    DataType.U32: "uint32",
    DataType.S32: "int32",
    DataType.FP16: "float16",
    DataType.FP32: "float32",
}
_PERM_TO = {Layout.NCHW: [0, 3, 1, 2], Layout.NHWC: [0, 2, 3, 1]}


def input_chain(processor: InputProcessor, spec: TensorSpec) -> Chain:
    layout = tensor_layout(processor, spec.shape)
    where = f"The input processor of {spec.name!r}"
    with blaming(where):
        pixels = _uncut_shape(processor, spec.shape)
        dtype = _source_dtype(processor, spec)
        shape, source_steps = _source(processor, pixels, layout)
        steps = [*source_steps, *_cuts(processor, dtype), *_dequantization(processor, dtype)]
    steps += _normalisation(processor, spec, layout)
    computed = any(isinstance(step, Dequantize | Normalize) for step in steps) or processor.src_format.is_yuv
    if (np.float32 if computed else dtype) != spec.dtype:
        steps.append(Cast(spec.dtype.name))
    channels = pixels[-1 if layout is Layout.NHWC else 1] if len(pixels) == 4 else None
    for warning in [*unconverted_color(processor, channels), *_idle_settings(processor, spec, dtype)]:
        events.warn(f"{where}: {warning}")
    return Chain(TensorSpec(spec.name, shape, dtype), tuple(steps))


def _uncut_shape(processor: InputProcessor, shape: Shape) -> Shape:
    """The shape that slicing and then padding turn into the model's."""
    padding, slicing = (
        _axis_totals(field, amounts, len(shape))
        for field, amounts in (("padding", processor.padding), ("slicing", processor.slicing))
    )
    if any(added >= size for added, size in zip(padding, shape, strict=True) if added):
        raise UserError(f"padding {processor.padding} leaves nothing to feed of the shape {list(shape)}.")
    return tuple(size - added + dropped for size, added, dropped in zip(shape, padding, slicing, strict=True))


def _axis_totals(field: str, amounts: list[int], rank: int) -> list[int]:
    if amounts and (len(amounts) != 2 * rank or min(amounts) < 0):
        raise UserError(
            f"{field} needs a begin and an end, 0 or more, for each of {rank} axes, not {amounts}."
        )
    return [sum(amounts[2 * axis : 2 * axis + 2]) for axis in range(rank)]


def _source_dtype(processor: InputProcessor, spec: TensorSpec) -> np.dtype:
    allowed = list(_DTYPES)
    if processor.src_format.is_yuv:
        allowed = [DataType.U8]
    elif processor.src_format is ColorSpace.RAW:
        allowed = [DataType.U8, DataType.U16]
    elif processor.src_dtype is None:
        return spec.dtype
    chosen = processor.src_dtype or DataType.U8
    if chosen not in allowed:
        raise UserError(f"src_dtype is {chosen}, but {processor.src_format} takes {' or '.join(allowed)}.")
    return np.dtype(_DTYPES[chosen])


def _source(processor: InputProcessor, pixels: Shape, layout: Layout) -> tuple[Shape, list[Step]]:
    """The shape that is fed, and the steps from it to `pixels`, which is in the model's `layout`."""
    source_format = processor.src_format
    if len(pixels) != 4:
        if source_format.is_yuv or source_format is ColorSpace.RAW:
            raise UserError(f"{source_format} needs an input of 4 axes, not of the shape {list(pixels)}.")
        return pixels, []
    # Pulsar2's default is NCHW; but where we inferred the model's layout, nothing was asked for.
    source_layout = processor.src_layout or (Layout.NCHW if processor.tensor_layout else layout)
    nhwc = _in_layout(pixels, layout, Layout.NHWC)
    convert: Step
    if source_format.is_yuv:
        convert, packed = yuv_source(processor, nhwc)
    elif source_format is ColorSpace.RAW and nhwc[3] != 1:  # a one-channel model takes the mosaic itself
        convert, packed = bayer_source(processor, nhwc)
    else:
        return _in_layout(pixels, layout, source_layout), _transposition(source_layout, layout)
    steps = [*_transposition(source_layout, Layout.NHWC), convert, *_transposition(Layout.NHWC, layout)]
    return _in_layout(packed, Layout.NHWC, source_layout), steps


def _in_layout(shape: Shape, old: Layout, new: Layout) -> Shape:
    return shape if old is new else tuple(shape[axis] for axis in _PERM_TO[new])


def _transposition(old: Layout, new: Layout) -> list[Step]:
    return [] if old is new else [Transpose(_PERM_TO[new])]


def _cuts(processor: InputProcessor, dtype: np.dtype) -> list[Step]:
    steps: list[Step] = [Trim(list(processor.slicing))] if any(processor.slicing) else []
    if any(processor.padding):
        _check_fits("padding_constant_value", processor.padding_constant_value, dtype)
        steps.append(Pad(list(processor.padding), processor.padding_constant_value))
    return steps


def _dequantization(processor: InputProcessor, dtype: np.dtype) -> list[Step]:
    if not processor.scale or dtype.kind not in "iu":
        return []
    if not np.finfo(np.float32).tiny <= np.float64(processor.scale) <= np.finfo(np.float32).max:
        raise UserError(f"scale cannot be {processor.scale}.")
    _check_fits("zeropoint", processor.zeropoint, dtype)
    return [Dequantize(processor.scale, processor.zeropoint)]


def _check_fits(field: str, value: int, dtype: np.dtype) -> None:
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
        raise UserError(f"{field} is {value}, which the input's type, {dtype}, cannot hold.")


def _normalisation(processor: InputProcessor, spec: TensorSpec, layout: Layout) -> list[Step]:
    if not changes_values(processor.mean, processor.std):
        return []
    rank = len(spec.shape)
    lone_image = rank == 3 and spec.shape[0] == max(len(processor.mean), len(processor.std)) > 1
    axis = rank - 1 if layout is Layout.NHWC else 0 if lone_image or rank < 2 else 1
    varies = any(len(set(values)) > 1 for values in (processor.mean, processor.std))
    channels = spec.shape[axis] if rank and varies else 1
    mean, std = per_channel(processor.mean, processor.std, channels, spec.name)
    return [Normalize(mean.tolist(), std.tolist(), axis)]


def _idle_settings(processor: InputProcessor, spec: TensorSpec, dtype: np.dtype) -> list[str]:
    warnings = []
    layouts = {processor.src_layout or Layout.NCHW, processor.tensor_layout or Layout.NCHW}
    if len(spec.shape) != 4 and len(layouts) > 1:
        warnings.append(f"the layout stays as it is, since the input has {len(spec.shape)} axes and not 4.")
    if processor.scale and dtype.kind not in "iu":
        warnings.append(f"scale and zeropoint have no effect, since the input is fed as {dtype}.")
    if processor.zeropoint and not processor.scale:
        warnings.append("zeropoint has no effect without a scale.")
    if processor.padding_constant_value and not any(processor.padding):
        warnings.append("padding_constant_value has no effect without padding.")
    return warnings
