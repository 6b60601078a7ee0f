"""Makes the torch network compute what a plan says, so that it equals the exported Q/DQ model."""

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.core.graph import name_of
from qforge.core.op_traits import MOVES_DATA
from qforge.core.plan import LARGEST_HALF, Edge, LayerWeights, QuantPlan
from qforge.engine.device import upload
from qforge.engine.fake_quant import round_to_grid
from qforge.engine.network import Hooks, Network, in_conv_order


class FakeQuantized(Hooks):
    """Reads the plan on every call, so it follows a plan that is still being made."""

    def __init__(self, network: Network, plan: QuantPlan) -> None:
        self.plan = plan
        self._network = network
        self._dequantized: dict[ir.Node, tuple[LayerWeights, tuple[Tensor, Tensor]]] = {}

    def round(self, group: str, tensor: Tensor) -> Tensor:
        grid = self.plan.groups[group]
        lowest, highest = grid.dtype.qmin - grid.zero_point, grid.dtype.qmax - grid.zero_point
        return round_to_grid(tensor, grid.scale, lowest, highest)

    def read(self, node: ir.Node, index: int, tensor: Tensor) -> Tensor:
        edge = Edge(name_of(node), index)
        if edge in self.plan.half_edges:
            return through_half(tensor)
        requantizes = self.plan.requantizes(edge, name_of(node.inputs[index]))
        return self.round(self.plan.edges[edge], tensor) if requantizes else tensor

    def write(self, name: str, tensor: Tensor) -> Tensor:
        group = self.plan.tensors.get(name)
        if group is None:
            return through_half(tensor) if name in self.plan.half_tensors else tensor
        node = self._network.activations[name].producer()
        if node and node.op_type in MOVES_DATA:
            read = {self.plan.edges.get(Edge(name_of(node), n)) for n in range(len(node.inputs))}
            if read - {None} == {group}:
                return tensor
        return self.round(group, tensor)

    def weights(self, node: ir.Node) -> tuple[Tensor, Tensor] | None:
        layer = self.plan.weights.get(name_of(node))
        if layer is None:
            return None
        if node not in self._dequantized or self._dequantized[node][0] is not layer:
            device = self._network.device
            self._dequantized[node] = layer, (dequantized(layer, device), upload(layer.bias, device))
        return self._dequantized[node][1]


def dequantized(layer: LayerWeights, device: torch.device) -> Tensor:
    """`layer.dequantize()`, computed on the device."""
    along_axis = [-1 if axis == layer.axis else 1 for axis in range(layer.codes.ndim)]
    weight = in_conv_order(torch.tensor(layer.codes)).to(device, non_blocking=True).float()
    if layer.zero_point.any():
        weight -= upload(layer.zero_point.astype(np.float32), device).view(along_axis)
    return weight.mul_(upload(layer.scale, device).view(along_axis))


def through_half(tensor: Tensor) -> Tensor:
    """`round_to_half` in torch. The gradient bypasses the cast, in which a small one would underflow."""
    inside = tensor.clamp(-LARGEST_HALF, LARGEST_HALF)
    rounded = inside.detach().half().float()
    return inside + (rounded - inside.detach()) if inside.requires_grad else rounded
