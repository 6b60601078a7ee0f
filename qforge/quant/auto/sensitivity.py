"""How much noise each node's rounding sends to the outputs, for all nodes from one backward pass.

The probe's gradient is multiplied by the real rounding error. So this also covers clipping, and errors
that are correlated between pixels and so do not average out.
"""

import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core.graph import name_of
from qforge.core.plan import Edge
from qforge.engine.network import Hooks, Tensors
from qforge.quant.auto.choices import Choices, Widths
from qforge.quant.auto.drafts import Drafts
from qforge.quant.fake_quantized import FakeQuantized, dequantized
from qforge.quant.probing import Probe

_LEAST_REPEATS = 2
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


def measure_noise(probe: Probe, choices: Choices, drafts: Drafts, settings: QuantConfig) -> Noise:
    network, samples = probe.network, probe.samples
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
    probing = _Probing(probe, list(sources), rounders, choices.writers)
    for batch in probe.batches(count, "Measuring sensitivity", max(1, count * repeats // _LEAST_PASSES)):
        probing.add(batch, repeats)
    return {source: total / count for source, total in probing.totals.items()}


def _at_most(choices: Choices, bits: int) -> dict[ir.Node, Widths]:
    """The mix with every width as near to `bits` as possible, but no higher unless it starts higher."""
    return {
        node: max(
            o for o in options if all(w <= max(bits, low) for w, low in zip(o, options[0], strict=True))
        )
        for node, options in choices.options.items()
    }


class _Probing(Hooks):
    """Runs the float model with a tap on everything that has a choice of width."""

    def __init__(
        self,
        probe: Probe,
        sources: list[Source],
        rounders: dict[int, FakeQuantized],
        writers: dict[str, ir.Node],
    ) -> None:
        self._probe, self._network, self._rounders, self._writers = probe, probe.network, rounders, writers
        self._sources: dict[tuple[ir.Node, str], list[Source]] = defaultdict(list)
        for source in sources:
            self._sources[source.node, source.part].append(source)
        self._by_variance = probe.against_variance(writers)
        self._found: list[tuple[Source, Tensor]] = []
        self.totals: Noise = dict.fromkeys(sources, 0.0)

    @torch.enable_grad()
    def add(self, batch: Tensors, repeats: int) -> None:
        outputs = self._network.forward(batch, self, {*self._probe.outputs, *self._by_variance})
        weights = self._by_variance | self._probe.weights(outputs)
        for name, node in self._writers.items():
            for source in self._sources[node, "output"] if name in weights else ():
                error = self._error(source, name, outputs[name].detach())
                self.totals[source] += float((error * weights[name]).square().sum())
        for _ in self._probe.backward(outputs, repeats):
            squares = torch.stack([square for _, square in self._found]).nan_to_num(1.0, 1.0).tolist()
            for (source, _), square in zip(self._found, squares, strict=True):
                self.totals[source] += square / repeats
            self._found.clear()

    def read(self, node: ir.Node, index: int, tensor: Tensor) -> Tensor:
        sources = self._sources[node, "input"]
        if sources and Edge(name_of(node), index) in self._rounders[sources[0].bits].plan.edges:
            return self._probe.tap(tensor, partial(self._see_input, node, index))
        return tensor

    def weights(self, node: ir.Node) -> tuple[Tensor, Tensor] | None:
        if not self._sources[node, "weight"]:
            return None
        weight, bias = self._network.layer_parameters(node)
        return self._probe.tap(weight, partial(self._see_weight, node)), bias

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
            rounded = dequantized(self._rounders[source.bits].plan.weights[name_of(node)], weight.device)
            self._found.append((source, rounded.sub_(weight).mul_(grad).flatten(1).sum(1).square().sum()))

    def _error(self, source: Source, name: str, x: Tensor, index: int | None = None) -> Tensor:
        """The tensor's rounding error as it is written, or as the source's node reads it at `index`."""
        rounder = self._rounders[source.bits]
        group = rounder.plan.tensors.get(name)
        rounded = x if group is None else rounder.round(group, x)
        return (rounded if index is None else rounder.read(source.node, index, rounded)) - x
