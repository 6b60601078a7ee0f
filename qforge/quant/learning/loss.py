"""The loss that a block is trained on, and by which its result is then kept or rolled back."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core.graph import channel_axis, has_weights, shape_of
from qforge.core.operands import is_float
from qforge.core.plan import Grid
from qforge.engine.network import Network, Tensors
from qforge.quant.block_runner import BlockRunner, Caches, is_signal
from qforge.quant.blocks import Block
from qforge.quant.flat_ends import EVERYTHING, span_in_plan
from qforge.quant.method import Method

_LEAST_IMPORTANCE = 1e-6  # so that a channel which the probes missed cannot drift freely


def channel_dimension(network: Network, name: str) -> int:
    """The channel axis, with the samples as axis 0. The last layer before the tensor shows its layout."""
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
        """The channel axis. Axis 0 is the samples."""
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
        """Each term with its weight. As in the papers, channels are summed and other axes averaged."""
        channels, pooled_weight = tensor.shape[self.axis], self.settings.finetune.pooled_weight
        weighted = tensor if self._gain is None else tensor * self._gain
        yield weighted, channels
        places = [n for n in range(1, tensor.ndim) if n != self.axis and tensor.shape[n] > 1]
        # Error that is constant over a sample survives pooling, so it counts extra, as in the solver.
        if places and pooled_weight:
            yield weighted.mean(places), channels * pooled_weight


class BlockLoss:
    """The sum of a loss over a block's float outputs, leaving out masks, infinities and flat ends."""

    def __init__(
        self,
        kind: type[Loss],
        settings: QuantConfig,
        runner: BlockRunner,
        block: Block,
        targets: Caches,
        importance: Tensors,
    ) -> None:
        network = runner.network
        self.outputs = [name for name in block.outputs if is_float(network.activations[name])]
        self.positions = 1
        """The most positions (pixels or tokens) that any output has in one sample."""
        self._losses: dict[str, Loss] = {}
        self._masked: dict[str, Grid | None] = {}
        self._spans = {name: span_in_plan(network.activations[name], runner.plan) for name in self.outputs}
        gains = _gains([importance.get(name) for name in self.outputs])
        for name, gain in zip(self.outputs, gains, strict=True):
            axis, shape = channel_dimension(network, name), (1, *shape_of(network.activations[name]))
            self.positions = max(self.positions, math.prod(shape) // shape[axis])
            self._losses[name] = kind(settings, axis, gain)
            if runner.holds_sentinels(block, targets, name):
                self._masked[name] = runner.plan.tensor_grid(name)

    def __call__(self, outputs: Tensors, targets: Tensors) -> Tensor:
        return _total(loss.compute(output, target) for loss, output, target in self._pairs(outputs, targets))

    def probe(self, outputs: Tensors) -> Tensor:
        """A random projection whose gradient g has E[g·gᵀ] equal to the squared error's curvature."""
        return _total(loss._probe(outputs[name]) for name, loss in self._losses.items())

    def against_squared_error(self, outputs: Tensors, targets: Tensors) -> Tensor:
        """This loss divided by the squared error.

        It converts the curvature from `probe` to this loss's units.
        """
        squared = _total(Loss.compute(*pair) for pair in self._pairs(outputs, targets))
        return torch.where(squared > 0, self(outputs, targets) / squared, 1.0)

    def _pairs(self, outputs: Tensors, targets: Tensors) -> Iterator[tuple[Loss, Tensor, Tensor]]:
        for name, loss in self._losses.items():
            output, target = outputs[name], targets[name]
            if name in self._masked:
                signal = is_signal(target, self._masked[name])
                output, target = torch.where(signal, output, 0.0), torch.where(signal, target, 0.0)
            if (span := self._spans[name]) != EVERYTHING:
                output, target = output.clamp(*span), target.clamp(*span)
            yield loss, output, target


def _gains(importances: list[Tensor | None]) -> list[Tensor | None]:
    """The factor on each channel of each output, with a mean square of 1 over the whole block."""
    known = [each.flatten() for each in importances if each is not None]
    mean = torch.cat(known).mean() if known else 1
    return [
        None if each is None else (each / mean).clamp(min=_LEAST_IMPORTANCE).sqrt() for each in importances
    ]


def _total(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum()
