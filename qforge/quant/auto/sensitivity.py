"""How much noise each node's rounding sends to the outputs, for all nodes from one backward pass.

To first order an error e reaches the outputs as J·e. For a probe v of random signs, backpropagation gives vᵀJ
at every tensor, and the mean of (vᵀJ·e)² is |J·e|². As e is the real rounding error, this also covers
clipping, and errors that are correlated between pixels and so do not average out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import Sample, Samples, name_of, shape_of
from qforge.core.plan import Edge
from qforge.engine.network import Hooks, Network, Tensors
from qforge.quant.auto.choices import Choices, Widths
from qforge.quant.auto.drafts import Drafts
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.similarity import Similarity

_BYTES_PER_ELEMENT = 12  # an FP32 activation, and about two more that autograd keeps for it
_LEAST_REPEATS, _SPREAD_SAMPLES = 2, 4
_LEAST_PASSES = 8  # a constant's gradient is summed over the batch, so a pass gives only one estimate


class Source(NamedTuple):
    """One thing that can be rounded. `part` is a field of `Widths`."""

    node: ir.Node
    part: str
    bits: int


Noise = dict[Source, float]
"""Relative to the outputs' variance. A node's widest option is left out: nothing could be done about it."""


def noise_of(node: ir.Node, widths: Widths, noise: Noise) -> float:
    return sum(noise.get(Source(node, part, bits), 0.0) for part, bits in widths._asdict().items())


def measure_noise(
    network: Network,
    choices: Choices,
    drafts: Drafts,
    samples: Samples,
    parts: list[str],
    settings: QuantConfig,
) -> Noise:
    """`parts` are the tensors at which noise counts, each against its own variance."""
    network = Network(network.model, network.device, with_cpu_part=True)  # where a detector's scores are made
    probed = [name for name in parts if name in network.activations] or network.outputs
    sources = dict.fromkeys(
        Source(node, part, bits)
        for node, options in choices.options.items()
        for part, widths in zip(Widths._fields, zip(*options, strict=True), strict=True)
        for bits in widths
        if bits < max(widths)
    )
    rounders = {
        bits: FakeQuantized(network, drafts.rough(_at_most(choices, bits)))
        for bits in sorted({source.bits for source in sources})
    }
    probes = settings.auto.probes
    # A streaming model's time steps are cheap and the first ones are all alike, so use them all.
    count = len(samples) if settings.state_pairs else min(len(samples), math.ceil(probes / _LEAST_REPEATS))
    repeats = math.ceil(probes / count)
    per_sample = sum(math.prod(shape_of(value)) for value in network.activations.values())
    fitting = int(settings.memory_budget_gb * 1e9 / 2 / (per_sample * _BYTES_PER_ELEMENT))
    most = max(1, min(fitting, count * repeats // _LEAST_PASSES))

    def measure() -> Noise:
        probing = _Probing(network, list(sources), rounders, choices.writers)
        spread = islice(samples, 0, None, max(1, count // _SPREAD_SAMPLES))
        energies = _energies(network, list(islice(spread, _SPREAD_SAMPLES)), [*probed, *choices.writers])
        remaining = islice(samples, count)
        with events.progress("Measuring sensitivity", count) as advance:
            while chunk := list(islice(remaining, min(most, network.batch_size))):
                [batch] = network.batches(chunk)
                probing.add(batch, probed, energies, repeats)
                advance(len(chunk))
        return {source: total / count for source, total in probing.totals.items()}

    return network.retrying(measure)


@torch.no_grad()
def _energies(network: Network, samples: list[Sample], names: list[str]) -> dict[str, float]:
    """For each float tensor, its squared length about its mean, in one sample."""
    similarities = {name: Similarity() for name in names}
    for batch in network.batches(samples):
        for name, y in network.forward(batch, keep=similarities).items():
            if y.is_floating_point():
                similarities[name].add(values := y.cpu().numpy(), values)
    return {name: each.spread / len(samples) for name, each in similarities.items()}


def _at_most(choices: Choices, bits: int) -> dict[ir.Node, Widths]:
    """The mix with every width as near to `bits` as possible, but no higher unless it starts higher."""
    return {
        node: max(
            o for o in options if all(w <= max(bits, low) for w, low in zip(o, options[0], strict=True))
        )
        for node, options in choices.options.items()
    }


class _Tap(torch.autograd.Function):
    """The identity, which shows `see` the tensor and its gradient. `anchor` gives constants one too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, see: Callable[[Tensor, Tensor], None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.see = see
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ctx.see(*ctx.saved_tensors, grad)
        return grad, grad.new_zeros(()), None


class _Probing(Hooks):
    """Runs the float model with a tap on everything that has a choice of width."""

    def __init__(
        self,
        network: Network,
        sources: list[Source],
        rounders: dict[int, FakeQuantized],
        writers: dict[str, ir.Node],
    ) -> None:
        self._network, self._rounders, self._writers = network, rounders, writers
        self._sources: dict[tuple[ir.Node, str], list[Source]] = defaultdict(list)
        for source in sources:
            self._sources[source.node, source.part].append(source)
        self._anchor = torch.zeros((), device=network.device, requires_grad=True)
        self._found: list[tuple[Source, Tensor]] = []
        self.totals: Noise = dict.fromkeys(sources, 0.0)

    @torch.enable_grad()
    def add(self, batch: Tensors, probed: list[str], energies: Mapping[str, float], repeats: int) -> None:
        outputs = self._network.forward(batch, self, [name for name, energy in energies.items() if energy])
        for name, node in self._writers.items():
            for source in self._sources[node, "output"] if name in outputs else ():
                error = self._error(source, name, outputs[name].detach())
                self.totals[source] += float(error.square().sum()) / energies[name]
        reached = {name: y for name, y in outputs.items() if name in probed and y.requires_grad}
        for left in reversed(range(repeats if reached else 0)):
            probes = [  # drawn on the host, so that they do not depend on the device
                (torch.randint(2, y.shape).to(y) * 2 - 1) / math.sqrt(energies[name])
                for name, y in reached.items()
            ]
            torch.autograd.grad(list(reached.values()), self._anchor, probes, retain_graph=bool(left))
            squares = torch.stack([square for _, square in self._found]).nan_to_num(1.0, 1.0).tolist()
            for (source, _), square in zip(self._found, squares, strict=True):
                self.totals[source] += square / repeats
            self._found.clear()

    def read(self, node: ir.Node, index: int, tensor: Tensor) -> Tensor:
        sources = self._sources[node, "input"]
        if sources and Edge(name_of(node), index) in self._rounders[sources[0].bits].plan.edges:
            return _Tap.apply(tensor, self._anchor, partial(self._see_input, node, index))
        return tensor

    def weights(self, node: ir.Node) -> tuple[Tensor, Tensor] | None:
        if not self._sources[node, "weight"]:
            return None
        weight, bias = self._network.layer_parameters(node)
        return _Tap.apply(weight, self._anchor, partial(self._see_weight, node)), bias

    def _see_input(self, node: ir.Node, index: int, x: Tensor, grad: Tensor) -> None:
        name = name_of(node.inputs[index])
        for source in self._sources[node, "input"]:
            effect = self._error(source, name, x, index).mul_(grad)
            # Summed without flattening, which would transpose a channels-last tensor.
            is_batch = name in self._network.activations
            by_sample = effect[..., None].sum(list(range(is_batch, effect.ndim + 1)))
            self._found.append((source, by_sample.square().sum()))

    def _see_weight(self, node: ir.Node, weight: Tensor, grad: Tensor) -> None:
        """Channels round independently, so squaring each on its own gives the same mean with less noise."""
        for source in self._sources[node, "weight"]:
            rounded = self._rounders[source.bits].plan.weights[name_of(node)].dequantize()
            error = torch.from_numpy(rounded).to(weight) - weight
            self._found.append((source, (error * grad).flatten(1).sum(1).square().sum()))

    def _error(self, source: Source, name: str, x: Tensor, index: int | None = None) -> Tensor:
        """The tensor's rounding error as it is written, or as the source's node reads it at `index`."""
        rounder = self._rounders[source.bits]
        group = rounder.plan.tensors.get(name)
        rounded = x if group is None else rounder.round(group, x)
        return (rounded if index is None else rounder.read(source.node, index, rounded)) - x
