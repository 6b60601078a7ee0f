"""The padded copy of an input, over which convolutions and pools slide without a test for the border."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qforge.lowering.primitives import Value, strides_of
from qforge.targets.generic.c.step import Pointer, Scalar, Step
from qforge.targets.generic.c.syntax import linear


@dataclass(frozen=True)
class Windows:
    """Tap k of the window at p reads `padded` at p · window_strides + k · tap_strides."""

    padded: Pointer
    channel_stride: int
    window_strides: list[int]
    tap_strides: list[int]

    def at(self, channel: str, position: Sequence[str], tap: Sequence[str]) -> Scalar:
        strides = [self.channel_stride, *self.window_strides, *self.tap_strides]
        return self.padded[linear([channel, *position, *tap], strides)]


def pad_channels(
    step: Step,
    op: Value,
    kernel: Sequence[int],
    first: str,
    channels: int,
    fill: Scalar,
    *,
    prepare: Callable[[Scalar], Scalar] = lambda x: x,
    channels_last: bool = False,
) -> Windows:
    """Copies `channels` planes of the input, from plane `first` on. See `runtime.products.windows`."""
    x, geometry = op.inputs[0], op.attributes
    strides, dilations, pads = (np.array(geometry[key]) for key in ("strides", "dilations", "pads"))
    spacing = np.array(geometry.get("spacing", [1] * len(kernel)))
    extents = (np.array(op.shape[2:]) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    starts = np.maximum(0, -(pads // spacing))
    counts = np.maximum(0, np.minimum(x.shape[2:], -((pads - extents) // spacing)) - starts)

    plane = math.prod(extents.tolist())
    channel_stride = 1 if channels_last else plane
    steps = np.array(strides_of(extents.tolist())) * (channels if channels_last else 1)
    padded = step.scratch("padded", channels * plane, fill.dtype)
    if (counts < extents).any():
        with step.loops(channels * plane) as (index,):
            step.store(padded, index, fill)

    source_plane, *source_steps = strides_of(x.shape[1:])
    axes = [(channels, source_plane, channel_stride)]
    axes += zip(counts.tolist(), source_steps, (steps * spacing).tolist(), strict=True)
    if channels_last:  # write in order
        axes = axes[1:] + axes[:1]
    with step.sweep(*zip(*axes, strict=True)) as (source, target):
        source = linear([first, source], [source_plane, 1], int(starts @ source_steps))
        target = linear([target], [1], int((pads + starts * spacing) @ steps))
        step.store(padded, target, prepare(step.read(x, "x")[source]))
    return Windows(padded, channel_stride, (steps * strides).tolist(), (steps * dilations).tolist())
