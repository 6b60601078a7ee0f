"""Reading the canonical graph, the one form of a model that every stage after the frontend sees.

It is an `onnx_ir.Model` in which:

- the opset is `OPSET`, nodes are in execution order, and node and tensor names are unique;
- every tensor has a type and a static shape, and floats are FP32 (an FP16 model keeps a Cast at
  each end); only nodes marked `on_cpu` may have shapes that depend on data;
- constants are initializers, padding is explicit, and recurrent ops are unrolled;
- a layer with constant weights is a Conv, a ConvTranspose or a `FullyConnected(x, W[out, in], b)`
  of any rank; its bias, if it has one, is a constant of shape [out];
- ops that `OPSET` lacks (FullyConnected, Silu, RMSNormalization) are in `FUSED_DOMAIN`, each with
  a model-local function, so the graph runs in ONNX Runtime as it is.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from qforge.core.op_traits import LAYERS

OPSET = 21
FUSED_DOMAIN = "qforge"
Q, DQ = "QuantizeLinear", "DequantizeLinear"
SENTINEL = 1e30
"""Values beyond this count as infinite, such as the lowest float in an attention mask."""
_ON_CPU = "qforge.on_cpu"

Sample = dict[str, np.ndarray]
"""One feed: an array for each model input, in that input's exact shape and type."""


class Samples(Protocol):
    """Samples that can be iterated any number of times, always in the same order."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Sample]: ...


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, value: ir.Value) -> "TensorSpec":
        assert value.dtype is not None
        return cls(name_of(value), shape_of(value), value.dtype.numpy())


def input_specs(model: ir.Model) -> list[TensorSpec]:
    return [TensorSpec.of(value) for value in model.graph.inputs]


def name_of(item: ir.Node | ir.Value | None) -> str:
    assert item is not None and item.name
    return item.name


def shape_of(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None and value.shape is not None
    return tuple(value.shape.numpy())


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    """None for an optional input that was left out, in the middle or at the end."""
    return node.inputs[index] if index < len(node.inputs) else None


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    """The data of a constant, not to be written to; None for anything else."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def has_weights(node: ir.Node) -> bool:
    """Whether the node is a layer whose weights can be quantized ahead of time."""
    return node.op_type in LAYERS and all(
        value is None or value.const_value is not None for value in node.inputs[1:]
    )


def channel_axis(layer: ir.Node) -> int:
    """Where the channels are in a layer's input and output."""
    return -1 if layer.op_type == "FullyConnected" else 1


def on_cpu(node: ir.Node) -> bool:
    """Whether the node is in the float tail that runs on the host. If so, its readers are too."""
    return _ON_CPU in node.metadata_props


def move_to_cpu(graph: ir.Graph, nodes: Collection[ir.Node]) -> None:
    """Marks `nodes`, and everything downstream of them, as the host's."""
    for node in graph:
        if node in nodes or any(on_cpu(before) for before in node.predecessors()):
            node.metadata_props[_ON_CPU] = "true"


def npu_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if not on_cpu(node)]


def read_by_host(graph: ir.Graph) -> list[ir.Value]:
    """The tensors and constants that the CPU's part reads and does not compute itself."""
    read = [
        value
        for node in ir.traversal.RecursiveGraphIterator(graph)  # a Loop's body reads tensors too
        if on_cpu(node) or node.graph is not graph
        for value in node.inputs
        if value is not None and value.graph is graph
    ]
    return [value for value in dict.fromkeys(read) if not made_on_cpu(value)]


def made_on_cpu(value: ir.Value) -> bool:
    return (producer := value.producer()) is not None and on_cpu(producer)


def npu_outputs(graph: ir.Graph) -> list[ir.Value]:
    """Where the NPU's part ends: the model's outputs, or the tensors that a CPU tail reads."""
    ends = dict.fromkeys([*graph.outputs, *read_by_host(graph)])
    return [value for value in ends if value.producer() is not None and not made_on_cpu(value)]
