"""Ops that read a feature map at coordinates known only at run time."""

import itertools
from functools import reduce

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qforge.core.graph import attribute
from qforge.engine.ops.registry import Kernel, Unsupported, register_op
from qforge.engine.ops.static import Table, choice, static_shape

_GRID_MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}


@register_op("GridSample")
def grid_sample(node: ir.Node) -> Kernel:
    mode = _GRID_MODES[choice(node, "mode", "linear", _GRID_MODES)]
    padding = choice(node, "padding_mode", "zeros", ("zeros", "border", "reflection"))
    corners = bool(attribute(node, "align_corners", 0))
    rank = len(static_shape(node.inputs[0])) - 2
    if rank != 2 and (rank != 3 or mode == "bicubic"):
        raise Unsupported(f"mode={attribute(node, 'mode', 'linear')} has no kernel for {rank} spatial axes")
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, corners)


@register_op("AffineGrid")
def affine_grid(node: ir.Node) -> Kernel:
    """F.affine_grid is not used, as it fills its grid in place on every call."""
    sizes = static_shape(node.outputs[0])[1:-1]
    corners = attribute(node, "align_corners", 0)
    ticks = [np.linspace(-1, 1, n) * (1 if corners else (n - 1) / n) for n in sizes]
    points = Table(np.stack([*np.meshgrid(*ticks, indexing="ij")[::-1], np.ones(sizes)], axis=-1))
    return lambda theta, _: torch.einsum("...j,nij->n...i", points.beside(theta), theta)


@register_op("RoiAlign")
def roi_align(node: ir.Node) -> Kernel:
    """Our own, since torchvision's, which onnx2torch calls, has no batching rule and no max mode."""
    samples = attribute(node, "sampling_ratio", 0)
    if samples <= 0:
        raise Unsupported("with sampling_ratio=0 the number of samples depends on each box")
    average = choice(node, "mode", "avg", ("avg", "max")) == "avg"
    transform = choice(
        node, "coordinate_transformation_mode", "half_pixel", ("half_pixel", "output_half_pixel")
    )
    scale = attribute(node, "spatial_scale", 1.0)
    height, width = attribute(node, "output_height", 1), attribute(node, "output_width", 1)
    down, across = (Table((np.arange(n * samples) + 0.5) / (n * samples)) for n in (height, width))

    def taps(start: Tensor, end: Tensor, fractions: Table, size: int) -> list[tuple[Tensor, Tensor]]:
        """Along one axis, the two neighbours of each sample: (position, weight), both [box, sample]."""
        start, length = start * scale, (end - start) * scale
        start, length = (start - 0.5, length) if transform == "half_pixel" else (start, length.clamp(min=1))
        at = start + length * fractions.beside(start)
        inside = (at >= -1) & (at <= size)
        at = at.clamp(0, size - 1)
        below = at.long()
        beyond = at - below
        return [(below, (1 - beyond) * inside), ((below + 1).clamp(max=size - 1), beyond * inside)]

    def align(x: Tensor, boxes: Tensor, images: Tensor) -> Tensor:
        left, top, right, bottom = boxes.split(1, dim=1)
        corners = itertools.product(
            taps(top, bottom, down, x.shape[2]), taps(left, right, across, x.shape[3])
        )
        pixels = x.permute(0, 2, 3, 1)
        terms = (
            pixels[images[:, None, None], rows[:, :, None], columns[:, None]]
            * (row_weights[:, :, None] * column_weights[:, None])[..., None]
            for (rows, row_weights), (columns, column_weights) in corners
        )
        # ONNX's max mode takes the largest weighted neighbour, not the largest interpolated sample.
        sampled = reduce(torch.add if average else torch.maximum, terms).permute(0, 3, 1, 2)
        return F.avg_pool2d(sampled, samples) if average else F.max_pool2d(sampled, samples)

    return align
