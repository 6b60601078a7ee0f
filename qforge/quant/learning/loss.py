"""What a block is trained to make small, and is then judged by."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core.graph import channel_axis, has_weights, shape_of
from qforge.core.operands import is_float
from qforge.core.plan import Grid
from qforge.engine.network import Network, Tensors
from qforge.quant.blocks import Block
from qforge.quant.method import Method
from qforge.quant.streams import Stream, Streams, is_signal


def channel_dimension(network: Network, name: str) -> int:
    """Counting the sample axis. The last layer before the tensor tells images from sequences."""
    node = network.activations[name].producer()
    while node is not None and not has_weights(node):
        node = next(iter(node.predecessors()), None)
    rank = len(network.activations[name].shape or ())
    return 2 if rank > 1 and node is not None and channel_axis(node) == 1 else rank


class Loss(Method):
    """Squared error, and the base of every other loss. There is one for each of a block's outputs."""

    def __init__(self, settings: QuantConfig, axis: int, gain: Tensor | None) -> None:
        super().__init__(settings)
        self.axis = axis
        """Of the channels. Axis 0 counts the samples."""
        self._gain = gain

    def compute(self, output: Tensor, target: Tensor) -> Tensor:
        """A mean over the samples that is never negative, and zero where the two are equal."""
        return _total(weight * term.square().mean() for term, weight in self._terms(output - target))

    def _probe(self, output: Tensor) -> Tensor:
        return _total(
            (term * torch.randn_like(term)).sum() * (2 * weight / term.numel()) ** 0.5
            for term, weight in self._terms(output)
        )

    def _terms(self, tensor: Tensor) -> Iterator[tuple[Tensor, float]]:
        """With the papers' reduction: summed over channels, averaged over everything else."""
        channels, pooled_weight = tensor.shape[self.axis], self.settings.finetune.pooled_weight
        weighted = tensor if self._gain is None else tensor * self._gain
        yield weighted, channels
        places = [n for n in range(1, tensor.ndim) if n != self.axis and tensor.shape[n] > 1]
        if places and pooled_weight:  # as in the solver: pooling does not average this part out
            yield weighted.mean(places), channels * pooled_weight


class BlockLoss:
    """The sum of a loss over a block's float outputs, without the elements that are sentinels."""

    def __init__(
        self,
        kind: type[Loss],
        settings: QuantConfig,
        streams: Streams,
        block: Block,
        targets: Stream,
        importance: Tensors,
    ) -> None:
        network = streams.network
        self.outputs = [name for name in block.outputs if is_float(network.activations[name])]
        self.positions = 1
        """In one sample of the largest output."""
        self._losses: dict[str, Loss] = {}
        self._masked: dict[str, Grid | None] = {}
        for name in self.outputs:
            axis, shape = channel_dimension(network, name), (1, *shape_of(network.activations[name]))
            self.positions = max(self.positions, math.prod(shape) // shape[axis])
            self._losses[name] = kind(settings, axis, importance[name].sqrt() if name in importance else None)
            if streams.holds_sentinels(block, targets, name):
                self._masked[name] = streams.plan.tensor_grid(name)

    def __call__(self, outputs: Tensors, targets: Tensors) -> Tensor:
        return _total(loss.compute(output, target) for loss, output, target in self._pairs(outputs, targets))

    def probe(self, outputs: Tensors) -> Tensor:
        """A random projection whose gradient g has E[g·gᵀ] equal to the squared error's curvature."""
        return _total(loss._probe(outputs[name]) for name, loss in self._losses.items())

    def against_squared_error(self, outputs: Tensors, targets: Tensors) -> Tensor:
        """The ratio of the two, which carries that curvature over to a loss of any size."""
        squared = _total(Loss.compute(*pair) for pair in self._pairs(outputs, targets))
        return torch.where(squared > 0, self(outputs, targets) / squared, 1.0)

    def _pairs(self, outputs: Tensors, targets: Tensors) -> Iterator[tuple[Loss, Tensor, Tensor]]:
        for name, loss in self._losses.items():
            output, target = outputs[name], targets[name]
            if name in self._masked:
                signal = is_signal(target, self._masked[name])
                output, target = torch.where(signal, output, 0.0), torch.where(signal, target, 0.0)
            yield loss, output, target


def _total(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum()
