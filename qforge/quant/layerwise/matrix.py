"""One matrix view of Conv, ConvTranspose and FullyConnected: outputs = weights @ patches."""

import math

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from qforge.core.graph import attribute, shape_of


class LayerMatrix:
    """Weights as [problems, channels, width], a batch of independent least-squares problems.

    There is one problem for each group of a convolution, or several where a group has more than `max_inputs`
    inputs.
    """

    def __init__(self, node: ir.Node, max_inputs: int | None = None) -> None:
        self._node = node
        self._shape = shape_of(node.inputs[1])
        self._transposed = node.op_type == "ConvTranspose"
        self._kernel = self._shape[2:]
        self.taps = math.prod(self._kernel)
        self.groups: int = attribute(node, "group", 1)
        self.channels = self._shape[1] if self._transposed else self._shape[0] // self.groups
        self.inputs = math.prod(self._shape) // (self.groups * self.channels)
        self.slices = math.ceil(self.inputs / (max_inputs or self.inputs))
        self.width = math.ceil(self.inputs / self.slices)
        self.positions = math.prod(shape_of(node.outputs[0])) // (self.groups * self.channels)
        """How many patches one sample has."""
        self._shares: list[Tensor] = []

    def from_weight(self, weight: Tensor) -> Tensor:
        if self._transposed:
            rows = weight.reshape(self.groups, -1, self.channels, self.taps).permute(0, 2, 3, 1)
        else:
            rows = weight.reshape(self.groups, self.channels, -1, self.taps).mT
        return self._sliced(rows.flatten(2))

    def to_weight(self, matrix: Tensor) -> Tensor:
        rows = matrix.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(2)[..., : self.inputs]
        rows = rows.unflatten(2, (self.taps, -1))
        return (rows.permute(0, 3, 1, 2) if self._transposed else rows.mT).reshape(self._shape)

    def by_group(self, values: Tensor) -> Tensor:
        """Adds up each group's slices along the first axis."""
        return values if self.slices == 1 else values.unflatten(0, (self.groups, -1)).sum(1)

    def by_problem(self, values: Tensor) -> Tensor:
        """Repeats each group's values for each of its slices."""
        return values if self.slices == 1 else values.repeat_interleave(self.slices, 0)

    def outputs_at(self, y: Tensor, positions: Tensor) -> Tensor:
        """[groups, positions, channels] of a batch of the layer's output."""
        rows = self._rows(y).index_select(0, positions.to(y.device))
        return rows.unflatten(1, (self.groups, -1)).transpose(0, 1)

    def patches_at(self, x: Tensor, positions: Tensor) -> Tensor:
        """[problems, positions, width]: only these patches are ever unfolded. `positions` are on the host."""
        rows, inside = self._taps(positions)
        patches = (
            self._rows(x).index_select(0, rows.flatten().to(x.device)).view(*rows.shape, self.groups, -1)
        )
        if not inside.all():
            patches *= inside[..., None, None].to(patches)
        return self._sliced(patches.permute(2, 0, 1, 3).flatten(2)).contiguous()

    def mean_outputs(self, y: Tensor) -> Tensor:
        """[groups, samples, channels]: each sample's mean over all its positions."""
        return self._rows(y).view(len(y), self.positions, self.groups, -1).mean(1).transpose(0, 1)

    def mean_patches(self, x: Tensor) -> Tensor:
        """[problems, samples, width]: each sample's mean patch, without unfolding any."""
        sizes, channels = self._sizes(self._node.inputs[0]), x.shape[2 if self._kernel else -1]
        if not self._shares:  # along each axis, the share of each pixel in each tap's mean
            for axis, size in enumerate(self._sizes(self._node.outputs[0])):
                read, inside = self._along(axis, torch.arange(size))
                shares = torch.zeros(sizes[axis], read.shape[1]).scatter_add_(0, read, inside / size)
                self._shares.append(shares.T.contiguous().to(x.device))
        means = self._rows(x).reshape(len(x), -1, math.prod(sizes) * channels)
        means = means.mean(1) if means.shape[1] > 1 else means[:, 0]
        for axis, shares in enumerate(self._shares):
            means = means.reshape(-1, sizes[axis], math.prod(sizes[axis + 1 :]) * channels)
            means = shares.expand(len(means), -1, -1).bmm(means)
        means = means.reshape(len(x), self.taps, self.groups, -1)
        return self._sliced(means.permute(2, 0, 1, 3).flatten(2)).contiguous()

    def _rows(self, tensor: Tensor) -> Tensor:
        """A row of channels for each place in each image."""
        return (tensor.movedim(2, -1) if self._kernel else tensor).flatten(0, -2)

    def _sliced(self, rows: Tensor) -> Tensor:
        if self.slices == 1:
            return rows
        rows = pad(rows, (0, self.slices * self.width - self.inputs))
        return rows.unflatten(2, (self.slices, -1)).transpose(1, 2).flatten(0, 1)

    def _taps(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """For each output position and kernel tap: the input row, and whether it is not padding."""
        sizes_in, sizes_out = self._sizes(self._node.inputs[0]), self._sizes(self._node.outputs[0])
        rows = positions[:, None] // math.prod(sizes_out)
        inside = torch.ones_like(rows, dtype=torch.bool)
        for axis, size in enumerate(sizes_out):
            places = positions // math.prod(sizes_out[axis + 1 :]) % size
            read, is_inside = (table[places] for table in self._along(axis, torch.arange(size)))
            rows = (rows[:, :, None] * sizes_in[axis] + read[:, None]).flatten(1)
            inside = (inside[:, :, None] & is_inside[:, None]).flatten(1)
        return rows, inside

    def _along(self, axis: int, places: Tensor) -> tuple[Tensor, Tensor]:
        """As `_taps`, for places along one axis of the output."""
        stride, dilation, padding = (
            attribute(self._node, name, [default] * len(self._kernel))[axis]
            for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
        )
        out, reach = places[:, None], torch.arange(self._kernel[axis]) * dilation - padding
        if self._transposed:
            at = torch.where((out - reach) % stride == 0, (out - reach) // stride, -1)
        else:
            at = out * stride + reach
        nearest = at.clamp(0, self._sizes(self._node.inputs[0])[axis] - 1)
        return nearest, at == nearest

    def _sizes(self, value: ir.Value | None) -> tuple[int, ...]:
        return tuple(shape_of(value)[2:][: len(self._kernel)])


def draw_positions(total: int, wanted: int) -> Tensor:
    """One random position from each of `wanted` equal intervals: evenly spread, and in memory order."""
    if wanted >= total:
        return torch.arange(total)
    places = (torch.arange(wanted) + torch.rand(wanted, dtype=torch.float64)) * (total / wanted)
    return places.long().clamp_(max=total - 1)
