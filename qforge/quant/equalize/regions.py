"""Finds the sets of tensors whose channels can be rescaled, or even mixed, without changing the model."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from qforge.core.graph import (
    attribute,
    channel_axis,
    constant_of,
    has_weights,
    input_at,
    npu_nodes,
    on_cpu,
    shape_of,
)
from qforge.core.op_traits import (
    COMMUTES_WITH_SCALING,
    ELEMENTWISE,
    GLOBAL_MEANS,
    LINEAR,
    RESHAPES,
    ROW_NORMS,
    SUMS,
)
from qforge.quant.tables import tied_layers


@dataclass(eq=False)
class Region:
    """Connected tensors in which every writer can divide a channel, and every reader multiply it back."""

    channels: int
    tensors: dict[ir.Value, int] = field(default_factory=dict)
    """Each with the axis of its channels."""
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)

    @property
    def is_linear(self) -> bool:
        """Whether mixing the channels cancels out too."""
        layers = [*self.writers, *self.readers]
        passed = [node for value in self.tensors if (node := value.producer()) and node not in self.writers]
        return all(has_weights(node) and attribute(node, "group", 1) == 1 for node in layers) and all(
            node.op_type in LINEAR for node in passed
        )

    @property
    def can_shift(self) -> bool:
        """Whether the readers' biases can give back what the one writer's bias takes from a channel."""
        passed = [node for value in self.tensors if (node := value.producer()) and node not in self.writers]
        return (
            len(self.writers) == 1
            and self.writers[0].op_type != "RMSNormalization"
            and all(node.op_type in RESHAPES | GLOBAL_MEANS for node in passed)
            and all(map(sees_no_padding, self.readers))
        )


def sees_no_padding(layer: ir.Node) -> bool:
    """Whether a constant that is added to its input changes all its outputs alike."""
    return layer.op_type != "ConvTranspose" and not any(attribute(layer, "pads", ()))


def find_regions(graph: ir.Graph) -> Iterator[Region]:
    """Skips any region that would change a layer tied to an embedding table, which is stored once."""
    seen: set[ir.Value] = set()
    tied = tied_layers(graph).keys()
    for node in npu_nodes(graph):
        start = node.outputs[0]
        if (axis := _written_axis(node)) is not None and start not in seen:
            region = Region(shape_of(start)[axis], {start: axis})
            closed = _grow(region)
            seen.update(region.tensors)
            if closed and region.readers and tied.isdisjoint((*region.writers, *region.readers)):
                yield region


def _written_axis(node: ir.Node) -> int | None:
    """The channel axis of a node that can scale each of its output channels through its constants."""
    rank = len(shape_of(node.outputs[0]))
    if has_weights(node):
        return channel_axis(node) % rank
    if node.op_type in ROW_NORMS:
        per_channel = shape_of(node.outputs[0])[-1:]
        if all(
            v is None or (v.const_value is not None and shape_of(v) == per_channel) for v in node.inputs[1:]
        ):
            return rank - 1
    return None


def _grow(region: Region) -> bool:
    """Follows the channels up and down the graph. False if they reach a node that rescaling would change."""
    frontier = list(region.tensors)
    for value in frontier:
        axis, producer = region.tensors[value], value.producer()
        if producer is None or value.is_graph_output() or shape_of(value)[axis] != region.channels:
            return False
        passing = []
        if _written_axis(producer) == axis:
            region.writers.append(producer)
        else:
            passing.append(producer)
        for reader, index in value.uses():
            if on_cpu(reader):
                return False
            if has_weights(reader) and index == 0 and channel_axis(reader) % len(shape_of(value)) == axis:
                region.readers.append(reader)
            else:
                passing.append(reader)
        for node in passing:
            joined = _joined(node, axis)
            if value not in joined:
                return False
            frontier += [other for other in dict.fromkeys(joined) if other not in region.tensors]
            region.tensors.update(dict.fromkeys(joined, axis))
    return True


def _joined(node: ir.Node, axis: int) -> list[ir.Value]:
    """The inputs and output that a positive scale along `axis` passes between; none if it does not."""
    inputs, output = [value for value in node.inputs if value is not None], node.outputs[0]
    if not inputs or len(node.outputs) > 1:
        return []
    before, after = shape_of(inputs[0]), shape_of(output)
    if node.op_type in SUMS:
        return [*inputs, output] if all(len(shape_of(value)) == len(after) for value in inputs) else []
    if node.op_type == "ReduceMean":
        axes = constant_of(input_at(node, 1))
        passes = axes is not None and bool((axes % len(before) > axis).all()) and axes.size > 0
    elif node.op_type in RESHAPES:  # in memory order, each element stays in its channel
        passes = before[: axis + 1] == after[: axis + 1]
    else:  # pooling and resizing mix values along every axis but an image's channels
        apart = node.op_type in ELEMENTWISE or (axis == 1 and not attribute(node, "extrapolation_value", 0))
        passes = apart and node.op_type in COMMUTES_WITH_SCALING
    return [inputs[0], output] if passes else []
