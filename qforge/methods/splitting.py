"""Gives the outlying hidden channels of a transformer's MLP a small MLP of their own.

A few channels after a GELU are often ten times the rest, which leaves few codes for the rest. No factor
passes through the activation, so they cannot be balanced. But the channels do not meet until the last layer
sums them. So the MLP is the sum of two, each with its own grids and weight scales, and the same MACs in all.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qforge.core import events
from qforge.core.editing import Editor, Operand, remove_dead_code
from qforge.core.graph import constant_of, has_weights, input_at, shape_of
from qforge.core.messages import counted
from qforge.core.op_traits import ACTIVATIONS, ARITHMETIC
from qforge.core.walking import reachable
from qforge.methods.channel_statistics import Channels, measure_channels
from qforge.methods.depthwise_splitting import plan_splits, split_chain
from qforge.quant.equalize.added_nodes import Additions
from qforge.quant.graph_pass import GraphPass, GraphProblem
from qforge.quant.method import register_method

_OUTLIERS = 16  # NPUs work on blocks of channels, so fewer would be no quicker
_FEWEST_CHANNELS = 8 * _OUTLIERS
_LEAST_GAIN = 2.0
"""The factor by which the range of the other channels must shrink, to be worth the extra Add."""


@dataclass(frozen=True)
class _Mlp:
    hidden: list[ir.Node]
    """The first layers and the elementwise nodes after them, in execution order."""
    last: ir.Node

    @property
    def activations(self) -> ir.Value:
        return self.hidden[-1].outputs[0]


@register_method("Splitting")
class Splitting(GraphPass):
    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        mlps = [] if problem.keeps_shapes_free else list(_find_mlps(problem))
        measured = measure_channels(problem, {mlp.activations: -1 for mlp in mlps})
        chosen = [mlp for mlp in mlps if mlp.activations in measured and _gains(measured[mlp.activations])]
        # Where there are wider types, they remove the same noise from these for less time.
        chains = [] if problem.keeps_shapes_free or problem.may_widen else plan_splits(problem)
        if not (chosen or chains):
            return None
        events.detail(
            f"Splitting: split {counted(len(chosen), 'MLP')} and {counted(len(chains), 'convolution')}."
        )
        model = problem.copy()
        additions, edit = Additions(model), Editor(model)
        for mlp in chosen:
            _split(mlp, _outliers(measured[mlp.activations]), additions, edit)
        for chain in chains:
            split_chain(chain, additions, edit)
        remove_dead_code(model.graph)
        return additions.result()


def _find_mlps(problem: GraphProblem) -> Iterator[_Mlp]:
    """Only where the last layer reads narrow values and writes wide ones, so that the Add loses nothing."""
    order = {node: place for place, node in enumerate(problem.network.nodes)}

    def sources(node: ir.Node) -> list[ir.Node]:
        return [] if has_weights(node) else list(node.predecessors())

    for last in filter(_is_linear, problem.network.nodes):
        start, shape = last.predecessors(), shape_of(last.inputs[0])
        if not problem.input_bits(last) < 16 <= problem.tensor_bits(last.outputs[0]):
            continue
        if not start or shape[-1] < _FEWEST_CHANNELS or not _is_elementwise(start[0]):
            continue
        hidden = reachable(start, lambda node: sources(node) if _is_elementwise(node) else [])
        if all(
            (_is_linear(node) or _is_elementwise(node))
            and shape_of(result := node.outputs[0]) == shape
            and {*result.consumers()} <= {*hidden, last}
            and not result.is_graph_output()
            and not (_is_linear(node) and {*node.predecessors()} & {*hidden})
            for node in hidden
        ):
            yield _Mlp(sorted(hidden, key=order.__getitem__), last)


def _is_linear(node: ir.Node) -> bool:
    return node.op_type == "FullyConnected" and has_weights(node)


def _is_elementwise(node: ir.Node) -> bool:
    """Whether it treats all channels alike, and reads only what other nodes write."""
    sourceless = [value for value in node.inputs if value is not None and value.producer() is None]
    return node.op_type in ACTIVATIONS | ARITHMETIC | {"Erf", "Pow"} and all(
        value.const_value is not None and value.const_value.size == 1 for value in sourceless
    )


def _outliers(channels: Channels) -> np.ndarray:
    """A mask of the channels with the largest values."""
    return channels.peaks().argsort().argsort() >= len(channels.peaks()) - _OUTLIERS


def _gains(channels: Channels) -> bool:
    """Whether the outliers of each half of the samples are those of the other half too."""
    peaks = channels.peaks()
    left = [peaks[~_outliers(half)].max() for half in channels.halves]
    return bool(left and np.mean(left) * _LEAST_GAIN < peaks.max())


def _split(mlp: _Mlp, is_outlier: np.ndarray, additions: Additions, edit: Editor) -> None:
    twins: dict[ir.Value | None, Operand] = {}
    for node in map(additions.own, (*mlp.hidden, mlp.last)):
        inputs = [twins.get(value, value) for value in node.inputs]
        is_last = node.name == mlp.last.name
        for index in (1, 2) if has_weights(node) else ():
            if (data := constant_of(old := input_at(node, index))) is None:
                continue
            if is_last and index == 2:
                inputs[index] = np.zeros_like(data)
            else:
                inputs[index] = data.compress(is_outlier, int(is_last))
                node.replace_input_with(
                    index, edit.at(node).constant(data.compress(~is_outlier, int(is_last)), old)
                )
        result = node.outputs[0]
        twins[result] = twin = additions.after(node, "outliers", node.op_type, *inputs, part_of=node)
        if not is_last:
            result.shape = ir.Shape([*shape_of(result)[:-1], int((~is_outlier).sum())])
    second = twin.producer()
    assert second is not None
    additions.take_over(result, additions.after(second, "sum", "Add", result, twin, part_of=node))
