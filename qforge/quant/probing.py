"""How much an error inside the model matters to its outputs, for every tensor from one backward pass.

To first order an error e reaches the outputs as J·e. For a probe v of random signs, backpropagation gives the
gradient g = vᵀJ at every tensor, and the mean of (g·e)² is |J·e|². Each sign is scaled by a weight.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import Samples
from qforge.engine.network import Hooks, Network, Tensors
from qforge.quant.budget import MemoryBudget
from qforge.quant.similarity import Similarity
from qforge.tasks.parts import Part
from qforge.tasks.task import Task

_SPREAD_SAMPLES = 4

SeeGradient = Callable[[Tensor, Tensor], None]
"""Gets a tensor and its gradient."""
SeeNamedGradient = Callable[[str, Tensor, Tensor], None]


@dataclass(frozen=True)
class OutputWeights:
    """An error counts against the variance of its part of the outputs, unless the task knows better."""

    parts: Sequence[Part] = ()
    """With none, each output is one part."""
    task: Task | None = None

    @property
    def identity(self) -> object:
        return [part.tensor for part in self.parts], self.task and self.task.name


ALL_OUTPUTS = OutputWeights()


class Probe:
    def __init__(
        self, network: Network, samples: Samples, settings: QuantConfig, weights: OutputWeights = ALL_OUTPUTS
    ) -> None:
        self.network = Network(network.model, network.device, with_cpu_part=True)  # it decodes the boxes
        self.samples, self._task = samples, weights.task
        self._given = network
        self._anchor = torch.zeros((), device=network.device, requires_grad=True)
        # On the host, so that probes do not depend on the device.
        self._random = torch.Generator().manual_seed(0)
        computed = self.network.activations
        weighed = weights.task.weighs if weights.task else ()
        self._weighed = list(weighed) if all(name in computed for name in weighed) else []
        others = [p.tensor for p in weights.parts if p.tensor in computed and p.output not in self._weighed]
        judged = others if others or self._weighed else network.outputs
        self._by_variance = network.retrying(lambda: self.against_variance(judged))
        self.outputs = [*self._weighed, *self._by_variance]
        on_host = network.device.type == "cpu"  # a GPU's batch is halved if it does not fit
        self._fitting = (
            MemoryBudget(self.network, settings).samples_holding(computed) if on_host else math.inf
        )

    @torch.no_grad()
    def against_variance(self, names: Collection[str]) -> dict[str, float]:
        """For each tensor that is not constant: 1 / the norm of one sample, after subtracting the mean."""
        similarities = {name: Similarity() for name in names}
        few = list(_spread(self.samples, _SPREAD_SAMPLES)) if names else []
        for batch in self._given.batches(few):
            for name, y in self.network.forward(batch, keep=similarities).items():
                if y.is_floating_point():
                    similarities[name].add(values := y.cpu().numpy(), values)
        return {name: (len(few) / each.spread) ** 0.5 for name, each in similarities.items() if each.spread}

    def batches(self, count: int, title: str, largest: float = math.inf) -> Iterator[Tensors]:
        """`count` of the samples, in batches small enough for a backward pass."""
        remaining = _spread(self.samples, count)
        with events.progress(title, min(count, len(self.samples))) as advance:
            while chunk := list(islice(remaining, int(min(largest, self._fitting, self._given.batch_size)))):
                yield from self.network.batches(chunk)
                advance(len(chunk))

    def tap(self, tensor: Tensor, see: SeeGradient) -> Tensor:
        """The same tensor. `backward` shows it to `see`, with its gradient."""
        return _Tap.apply(tensor, self._anchor, see)

    def weights(self, outputs: Tensors) -> dict[str, Tensor | float]:
        """The factor on each output's error, given the float model's outputs."""
        factors: dict[str, Tensor | float] = dict(self._by_variance)
        if self._task and self._weighed:
            arrays = [outputs[name].detach().cpu().numpy() for name in self._weighed]
            rows = [dict(zip(self._weighed, row, strict=True)) for row in zip(*arrays, strict=True)]
            by_sample = [self._task.weights(row) for row in rows]
            for name in self._weighed:
                factors[name] = torch.from_numpy(np.stack([w[name] for w in by_sample])).to(outputs[name])
        return factors

    def backward(self, outputs: Tensors, repeats: int = 1) -> Iterator[None]:
        """Sends one probe after another back through the taps, and yields after each."""
        reached = {name: outputs[name] for name in self.outputs if outputs[name].requires_grad}
        weights = self.weights(outputs)
        for left in reversed(range(repeats if reached else 0)):
            probes = [self._signs(y) * weights[name] for name, y in reached.items()]
            torch.autograd.grad(list(reached.values()), self._anchor, probes, retain_graph=bool(left))
            yield

    @torch.enable_grad()
    def show(self, names: Collection[str], see: SeeNamedGradient, count: int) -> None:
        """Shows `see` each of these tensors of the float model and its gradient, for `count` samples."""
        for batch in self.batches(count, "Measuring gradients"):
            list(self.backward(self.network.forward(batch, _Tapping(self, names, see), self.outputs)))

    def _signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self._random, dtype=torch.int8).to(like) * 2 - 1


def _spread(samples: Samples, count: int) -> Iterator[dict[str, np.ndarray]]:
    return islice(islice(samples, 0, None, max(1, len(samples) // count)), count)


class _Tapping(Hooks):
    def __init__(self, probe: Probe, names: Collection[str], see: SeeNamedGradient) -> None:
        self._probe, self._names, self._see = probe, names, see

    def write(self, name: str, tensor: Tensor) -> Tensor:
        return self._probe.tap(tensor, partial(self._see, name)) if name in self._names else tensor


class _Tap(torch.autograd.Function):
    """The identity. `anchor` gives even a constant a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, see: SeeGradient) -> Tensor:
        ctx.save_for_backward(x)
        ctx.see = see
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ctx.see(*ctx.saved_tensors, grad)
        return grad, grad.new_zeros(()), None
