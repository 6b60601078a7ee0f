"""What a block is trained to make small, and is then judged by."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from qforge.core.graph import channel_axis, has_weights, shape_of
from qforge.engine.network import Network, Tensors


def channel_dimension(network: Network, name: str) -> int:
    """Counting the sample axis. The last layer before the tensor tells images from sequences."""
    node = network.activations[name].producer()
    while node is not None and not has_weights(node):
        node = next(iter(node.predecessors()), None)
    rank = len(network.activations[name].shape or ())
    return 2 if rank > 1 and node is not None and channel_axis(node) == 1 else rank


class Objective:
    """Squared error with the papers' reduction: summed over channels, averaged over everything else."""

    def __init__(
        self, network: Network, outputs: Iterable[str], importance: Tensors, pooled_weight: float
    ) -> None:
        self._channels = {name: channel_dimension(network, name) for name in outputs}
        self._gains = {name: weights.sqrt() for name, weights in importance.items() if name in self._channels}
        self._pooled_weight = pooled_weight
        shapes = {name: (1, *shape_of(network.activations[name])) for name in self._channels}
        self.positions = max(
            (math.prod(shapes[name]) // shapes[name][axis] for name, axis in self._channels.items()),
            default=1,
        )
        """In one sample of the largest output."""

    def __call__(self, outputs: Tensors, targets: Tensors) -> Tensor:
        errors = {name: outputs[name] - target for name, target in targets.items()}
        return torch.stack([weight * term.square().mean() for term, weight in self._terms(errors)]).sum()

    def probe(self, outputs: Tensors) -> Tensor:
        """A random projection whose gradient g has E[g·gᵀ] equal to the objective's curvature."""
        return torch.stack(
            [
                (term * torch.randn_like(term)).sum() * (2 * weight / term.numel()) ** 0.5
                for term, weight in self._terms(outputs)
            ]
        ).sum()

    def _terms(self, tensors: Tensors) -> Iterable[tuple[Tensor, float]]:
        for name, tensor in tensors.items():
            axis = self._channels[name]
            weighted = tensor * self._gains[name] if name in self._gains else tensor
            yield weighted, tensor.shape[axis]
            places = [n for n in range(1, tensor.ndim) if n != axis and tensor.shape[n] > 1]
            if places and self._pooled_weight:  # as in the solver: pooling does not average this part out
                yield weighted.mean(places), tensor.shape[axis] * self._pooled_weight
