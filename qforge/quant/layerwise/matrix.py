"""One matrix view of Conv, ConvTranspose and FullyConnected: outputs = weights @ patches."""

import math

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from qforge.core.graph import attribute, shape_of


class LayerMatrix:
    """Weights as [problems, channels, width], a batch of independent least-squares problems.

    There is one problem for each group, or several where a group has more than `max_inputs` inputs.
    """

    def __init__(self, node: ir.Node, max_inputs: int | None = None) -> None:
        self._node = node
        self._shape = shape_of(node.inputs[1])
        self._transposed = node.op_type == "ConvTranspose"
        self._kernel = self._shape[2:]
        self.groups: int = attribute(node, "group", 1)
        self.channels = self._shape[1] if self._transposed else self._shape[0] // self.groups
        self.inputs = math.prod(self._shape) // (self.groups * self.channels)
        self.slices = math.ceil(self.inputs / (max_inputs or self.inputs))
        self.width = math.ceil(self.inputs / self.slices)
        self.positions = math.prod(shape_of(node.outputs[0])) // (self.groups * self.channels)
        """The patches in one sample."""
        self._shares: Tensor | None = None

    def from_weight(self, weight: Tensor) -> Tensor:
        taps = math.prod(self._kernel)
        if self._transposed:
            rows = weight.reshape(self.groups, -1, self.channels, taps).permute(0, 2, 3, 1)
        else:
            rows = weight.reshape(self.groups, self.channels, -1, taps).mT
        return self._sliced(rows.flatten(2))

    def to_weight(self, matrix: Tensor) -> Tensor:
        rows = matrix.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(2)[..., : self.inputs]
        rows = rows.unflatten(2, (math.prod(self._kernel), -1))
        return (rows.permute(0, 3, 1, 2) if self._transposed else rows.mT).reshape(self._shape)

    def by_group(self, values: Tensor) -> Tensor:
        """Adds up each group's slices along the first axis."""
        return values if self.slices == 1 else values.unflatten(0, (self.groups, -1)).sum(1)

    def by_problem(self, values: Tensor) -> Tensor:
        """Repeats each group's values for each of its slices."""
        return values if self.slices == 1 else values.repeat_interleave(self.slices, 0)

    def outputs_at(self, y: Tensor, positions: Tensor) -> Tensor:
        """[groups, positions, channels] of a batch of the layer's output."""
        return self._rows(y).index_select(0, positions).unflatten(1, (self.groups, -1)).transpose(0, 1)

    def patches_at(self, x: Tensor, positions: Tensor) -> Tensor:
        """[problems, positions, width]: only these patches are ever unfolded."""
        rows, inside = self._taps(positions)
        patches = self._rows(x).index_select(0, rows.flatten()).view(*rows.shape, self.groups, -1)
        if not inside.all():
            patches *= inside[..., None, None]
        return self._sliced(patches.permute(2, 0, 1, 3).flatten(2)).contiguous()

    def mean_outputs(self, y: Tensor) -> Tensor:
        """[groups, samples, channels]: each sample's mean over all its positions."""
        return self._rows(y).view(len(y), self.positions, self.groups, -1).mean(1).transpose(0, 1)

    def mean_patches(self, x: Tensor) -> Tensor:
        """[problems, samples, width]: each sample's mean patch, without unfolding any."""
        rows = self._rows(x).unflatten(0, (len(x), -1))
        if self._shares is None:
            read, inside = self._taps(torch.arange(self.positions, device=x.device))
            self._shares = x.new_zeros(rows.shape[1], read.shape[1]).scatter_add_(0, read, inside.float()).T
            self._shares /= self.positions
        means = (self._shares.expand(len(rows), -1, -1).bmm(rows)).unflatten(2, (self.groups, -1))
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
        rank = len(self._kernel)
        sizes_in, sizes_out = (shape_of(v)[2:][:rank] for v in (self._node.inputs[0], self._node.outputs[0]))
        strides, dilations = (attribute(self._node, name, [1] * rank) for name in ("strides", "dilations"))
        pads = attribute(self._node, "pads", [0] * rank)
        rows = positions[:, None] // math.prod(sizes_out)
        inside = torch.ones_like(rows, dtype=torch.bool)
        for axis in range(rank):
            out = positions[:, None] // math.prod(sizes_out[axis + 1 :]) % sizes_out[axis]
            reach = torch.arange(self._kernel[axis], device=positions.device) * dilations[axis] - pads[axis]
            if self._transposed:
                at = torch.where((out - reach) % strides[axis] == 0, (out - reach) // strides[axis], -1)
            else:
                at = out * strides[axis] + reach
            nearest = at.clamp(0, sizes_in[axis] - 1)
            rows = (rows[:, :, None] * sizes_in[axis] + nearest[:, None]).flatten(1)
            inside = (inside[:, :, None] & (at == nearest)[:, None]).flatten(1)
        return rows, inside


def draw_positions(total: int, wanted: int) -> Tensor:
    """One from each of `wanted` equal stretches: spread evenly, and in memory order."""
    if wanted >= total:
        return torch.arange(total)
    places = (torch.arange(wanted) + torch.rand(wanted, dtype=torch.float64)) * (total / wanted)
    return places.long().clamp_(max=total - 1)
