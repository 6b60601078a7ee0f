"""Compares each layer's output with the float model's: its own error, or with all earlier errors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.core import events
from qforge.core.graph import Sample, name_of
from qforge.core.memory import in_pieces
from qforge.core.op_traits import ABSORBS_CLAMP, CLAMPS
from qforge.core.operands import activations_read, sole_reader
from qforge.core.plan import Edge, QuantPlan
from qforge.engine.network import Network, Tensors
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.flat_ends import EVERYTHING, Span, span_in_plan
from qforge.quant.similarity import Similarity
from qforge.runtime import simulator
from qforge.runtime.program import Program


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    clamp: ir.Node | None = None
    """The Relu or Clip that is fused into it: the hardware writes nothing between the two."""

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.node, self.clamp] if self.clamp else [self.node]

    @property
    def inputs(self) -> list[str]:
        return activations_read(self.node)

    @property
    def outputs(self) -> list[ir.Value]:
        return [value for value in self.nodes[-1].outputs if value.uses() or value.is_graph_output()]


@dataclass(frozen=True)
class LayerError:
    layer: Layer
    output: ir.Value
    span: Span
    """Values beyond this span make no difference to the next layer, so clipping them is not an error."""
    similarity: Similarity = field(default_factory=Similarity)

    def add(self, exact: np.ndarray, found: np.ndarray) -> None:
        for pieces in in_pieces(exact, found):
            self.similarity.add(*(p if self.span == EVERYTHING else p.clip(*self.span) for p in pieces))


def empty_errors(layers: Sequence[Layer], plan: QuantPlan) -> dict[str, LayerError]:
    """One for each tensor that these layers write."""
    return {
        name_of(value): LayerError(layer, value, span_in_plan(value, plan))
        for layer in layers
        for value in layer.outputs
    }


def find_layers(nodes: Sequence[ir.Node], plan: QuantPlan) -> list[Layer]:
    on_npu = set(nodes)
    clamps = {
        node: reader
        for node in nodes
        if node.op_type in ABSORBS_CLAMP
        and name_of(node.outputs[0]) not in plan.tensors
        and (reader := sole_reader(node.outputs[0])) is not None
        and reader in on_npu
        and reader.op_type in CLAMPS
        and Edge(name_of(reader), 0) not in plan.edges
        and all(bound is None or bound.const_value is not None for bound in reader.inputs[1:])
    }
    fused = set(clamps.values())
    return [Layer(node, clamps.get(node)) for node in nodes if node not in fused]


@torch.no_grad()
def layer_errors(
    network: Network,
    plan: QuantPlan,
    layers: Sequence[Layer],
    samples: Sequence[Sample],
    *,
    alone: bool,
    program: Program | None = None,
) -> list[LayerError]:
    """`alone` feeds each layer the float model's tensors. A `program` is run in the simulator."""
    errors = empty_errors(layers, plan)
    run: Callable[[Sample, Tensors], Iterator[tuple[str, np.ndarray]]]
    if program is None:
        run = partial(_faked_alone if alone else _faked, network, FakeQuantized(network, plan), layers)
    else:
        errors = {name: error for name, error in errors.items() if name in program.tensors}
        run = partial(_simulated_alone if alone else _simulated, program, plan, list(errors))
    with events.progress("Comparing layers", len(samples)) as advance:
        for sample in samples:
            [batch] = network.batches([sample])
            exact = network.forward(batch, keep=network.activations if alone else errors)
            for name, found in run(sample, exact):
                errors[name].add(_array(exact[name]), found)
            advance(1)
    return list(errors.values())


def run_alone(network: Network, hooks: FakeQuantized, layer: Layer, exact: Tensors) -> Tensors:
    """The quantized layer's outputs when it reads the float model's tensors."""
    groups = hooks.plan.tensors
    inputs = {n: hooks.round(groups[n], exact[n]) if n in groups else exact[n] for n in layer.inputs}
    return network.run(layer.nodes, inputs, [*map(name_of, layer.outputs)], hooks)


def _faked(
    network: Network, hooks: FakeQuantized, layers: Sequence[Layer], sample: Sample, exact: Tensors
) -> Iterator[tuple[str, np.ndarray]]:
    [batch] = network.batches([sample])
    return ((name, _array(tensor)) for name, tensor in network.forward(batch, hooks, exact).items())


def _faked_alone(
    network: Network, hooks: FakeQuantized, layers: Sequence[Layer], sample: Sample, exact: Tensors
) -> Iterator[tuple[str, np.ndarray]]:
    for layer in layers:
        for name, tensor in run_alone(network, hooks, layer, exact).items():
            yield name, _array(tensor)


def _simulated(
    program: Program, plan: QuantPlan, names: list[str], sample: Sample, exact: Tensors
) -> Iterator[tuple[str, np.ndarray]]:
    results = simulator.run(program, sample, names)
    return ((name, results[name]) for name in names)


def _simulated_alone(
    program: Program, plan: QuantPlan, names: list[str], sample: Sample, exact: Tensors
) -> Iterator[tuple[str, np.ndarray]]:
    known = {str(port.tensor): sample[port.spec.name] for port in program.inputs}
    for name in names:
        grid, values = plan.tensor_grid(name), _array(exact[name])
        known[name] = grid.quantize(values) if grid else values
    for name in names:
        yield name, program.tensors[name].values_of(simulator.run_layer(program, name, known))


def _array(batch_of_one: Tensor) -> np.ndarray:
    return batch_of_one[0].cpu().numpy()
