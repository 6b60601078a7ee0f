"""Runs any part of the canonical graph on a batch of samples.

Every activation carries a leading sample axis in front of its ONNX shape, and kernels are mapped
over it with `torch.vmap`. So a model with batch 1 baked into its Reshapes is batched all the same.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.core import events
from qforge.core.graph import (
    FUSED_DOMAIN,
    Sample,
    Samples,
    channel_axis,
    constant_of,
    has_weights,
    input_at,
    name_of,
    npu_nodes,
    npu_outputs,
    on_cpu,
    shape_of,
)
from qforge.core.op_traits import ELEMENTWISE, POOLS
from qforge.engine.ops import kernel_for, why_unsupported
from qforge.engine.prefetch import one_ahead

Tensors = dict[str, Tensor]
Result = TypeVar("Result")

# Elements in a batch's largest tensor: what stays in a CPU's cache, and what fills a GPU.
_BATCH_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}
_LARGEST_BATCH = 256


class Hooks:
    """Where a caller may watch or change a run. These defaults give the float model."""

    def read(self, node: ir.Node, index: int, tensor: Tensor) -> Tensor:
        return tensor

    def weights(self, node: ir.Node) -> tuple[Tensor, Tensor] | None:
        """A weight and bias to use in place of the layer's own."""
        return None

    def write(self, name: str, tensor: Tensor) -> Tensor:
        return tensor


class Watch(Hooks):
    """Runs the float model and shows `see` each tensor."""

    def __init__(self, see: Callable[[str, Tensor], object]) -> None:
        self._see = see

    def write(self, name: str, tensor: Tensor) -> Tensor:
        self._see(name, tensor)
        return tensor


FLOAT = Hooks()


def in_conv_order(weight: Tensor) -> Tensor:
    """Makes a weight channels-last like the activations, or torch would convert it on every call."""
    return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def _runnable(graph: ir.Graph) -> list[ir.Node]:
    nodes: dict[ir.Node, None] = {}
    for node in graph:
        is_static = all(
            value.shape is not None and value.shape.is_static() for value in node.outputs if value.name
        )
        is_fed = all(before in nodes for before in node.predecessors())
        if not on_cpu(node) or (is_static and is_fed and not why_unsupported(node)):
            nodes[node] = None
    return list(nodes)


def _broadcasts_over_samples(node: ir.Node) -> bool:
    """Whether its kernel can take a whole batch directly. `vmap` costs more than most such kernels."""
    if node.op_type not in ELEMENTWISE or node.domain not in ("", FUSED_DOMAIN):
        return False
    rank = len(shape_of(node.outputs[0]))
    return all(v is None or v.const_value is not None or len(shape_of(v)) == rank for v in node.inputs)


class Network:
    def __init__(self, model: ir.Model, device: torch.device, with_cpu_part: bool = False) -> None:
        """`with_cpu_part` also runs as much of the CPU's part as torch can."""
        self.model = model
        self.device = device
        self.nodes = _runnable(model.graph) if with_cpu_part else npu_nodes(model.graph)
        self.outputs = [name_of(value) for value in npu_outputs(model.graph)]
        self.activations = {
            name_of(value): value
            for value in (*model.graph.inputs, *(out for node in self.nodes for out in node.outputs))
            if value.name
        }
        self._sizes = {name: max(math.prod(shape_of(value)), 1) for name, value in self.activations.items()}
        self._largest = max(self._sizes.values())
        self.batch_size = max(1, min(_LARGEST_BATCH, _BATCH_ELEMENTS[device.type] // self._largest))
        self._ran_out_of_memory = False
        self._kernels = {node: kernel_for(node) for node in self.nodes}
        self._layers = {node for node in self.nodes if has_weights(node)}
        self._broadcasting = set(filter(_broadcasts_over_samples, self.nodes))
        self._weights = {name_of(node.inputs[1]) for node in self._layers}
        self._constants: Tensors = {}
        self._not_mappable: set[ir.Node] = set()

    def batch_size_for(self, tensors: Iterable[str]) -> int:
        """Small tensors get a larger batch, since a small one would spend its time reading weights."""
        if self._ran_out_of_memory:
            return self.batch_size
        return min(
            _LARGEST_BATCH, self.batch_size * self._largest // max(map(self._sizes.__getitem__, tensors))
        )

    def batches(self, samples: Iterable[Sample]) -> Iterator[Tensors]:
        """On a GPU, images are decoded, resized and cropped while it works on the batch before."""
        remaining = iter(samples)

        def stacked() -> Iterator[Sample]:
            while batch := list(islice(remaining, self.batch_size)):
                yield {name: np.stack([sample[name] for sample in batch]) for name in batch[0]}

        is_ready = self.device.type == "cpu" or isinstance(samples, list)
        for batch in stacked() if is_ready else one_ahead(stacked()):
            yield {name: torch.from_numpy(array).to(self.device) for name, array in batch.items()}

    def tracked_batches(self, samples: Samples, title: str) -> Iterator[Tensors]:
        """As `batches`, with a progress bar."""
        with events.progress(title, len(samples)) as advance:
            for batch in self.batches(samples):
                yield batch
                advance(len(next(iter(batch.values()))))

    def forward(self, batch: Tensors, hooks: Hooks = FLOAT, keep: Collection[str] | None = None) -> Tensors:
        """The whole network, from the model's inputs to its outputs or to the tensors in `keep`."""
        inputs = {name: hooks.write(name, tensor) for name, tensor in batch.items()}
        return self.run(self.nodes, inputs, self.outputs if keep is None else keep, hooks)

    def run(
        self, nodes: Sequence[ir.Node], inputs: Tensors, keep: Collection[str], hooks: Hooks = FLOAT
    ) -> Tensors:
        """Runs `nodes` in order, dropping each tensor after its last reader unless it is in `keep`."""
        live = dict(inputs)
        samples = len(next(iter(inputs.values()))) if inputs else 1
        last_reader = {value.name: node for node in nodes for value in node.inputs if value is not None}
        for node in nodes:
            results = self._evaluate(node, live, samples, hooks)
            for read in node.inputs:
                if read is not None and last_reader[read.name] is node and read.name not in keep:
                    live.pop(name_of(read), None)
            named = ((value.name, tensor) for value, tensor in zip(node.outputs, results, strict=False))
            live |= {name: hooks.write(name, tensor) for name, tensor in named if name}
            del results
        return {name: live[name] for name in keep}

    def constant(self, value: ir.Value) -> Tensor:
        name = name_of(value)
        if name not in self._constants:
            with warnings.catch_warnings(action="ignore"):  # read-only arrays are shared, never written
                tensor = torch.from_numpy(np.asarray(constant_of(value)))
            tensor = in_conv_order(tensor) if name in self._weights else tensor
            self._constants[name] = tensor.to(self.device, non_blocking=True)
        return self._constants[name]

    def layer_parameters(self, node: ir.Node) -> tuple[Tensor, Tensor]:
        """A layer's float weight and bias; zeros if it has no bias."""
        weight, bias = node.inputs[1], input_at(node, 2)
        assert weight is not None
        zeros = torch.zeros(shape_of(node.outputs[0])[channel_axis(node)], device=self.device)
        return self.constant(weight), zeros if bias is None else self.constant(bias)

    def retrying(self, work: Callable[[], Result], make_room: Callable[[], bool] = lambda: False) -> Result:
        """Does `work`, a whole pass over the samples, with smaller batches until they fit the device."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError as error:
                failure = error.with_traceback(None)  # the traceback would hold on to the tensors
            if make_room():
                continue
            if self.batch_size == 1 and self._ran_out_of_memory:
                raise failure
            self.batch_size, self._ran_out_of_memory = max(1, self.batch_size // 2), True
            torch.cuda.empty_cache()
            events.note(f"Out of memory on {self.device}: going on with batches of {self.batch_size}.")

    def _evaluate(self, node: ir.Node, live: Tensors, samples: int, hooks: Hooks) -> tuple[Tensor, ...]:
        def fetch(index: int) -> Tensor | None:
            value = input_at(node, index)
            if value is None:
                return None
            tensor = live[name_of(value)] if value.const_value is None else self.constant(value)
            return hooks.read(node, index, tensor)

        batched = [value is not None and value.const_value is None for value in node.inputs]
        if node in self._layers and batched[0]:
            weight, bias = hooks.weights(node) or (fetch(1), fetch(2))
            return (self._apply_layer(node, fetch(0), weight, bias),)
        if node.op_type in POOLS and not node.domain and len(node.outputs) == 1 and batched[0]:
            return (self._apply_layer(node, fetch(0)),)
        return self._map(node, [fetch(index) for index in range(len(node.inputs))], batched, samples)

    def _apply_layer(self, node: ir.Node, x: Tensor | None, *parameters: Tensor | None) -> Tensor:
        """Layers and pools take any batch size as they are, which is quicker than `vmap`."""
        assert x is not None
        kernel: Callable[..., Tensor] = self._kernels[node]  # type: ignore[assignment]
        if node.op_type == "FullyConnected":
            return kernel(x, *parameters)
        if x.ndim != 5:
            return kernel(x.flatten(0, 1), *parameters).unflatten(0, x.shape[:2])
        # Reshaped with the channels last, or an axis of length 1 would get a stride that hides that layout.
        images = (
            x.movedim(2, -1).contiguous().view(len(x) * x.shape[1], *x.shape[3:], x.shape[2]).movedim(-1, 1)
        )
        return kernel(images, *parameters).movedim(1, -1).unflatten(0, x.shape[:2]).movedim(-1, 2)

    def _map(
        self, node: ir.Node, arguments: list[Tensor | None], batched: list[bool], samples: int
    ) -> tuple[Tensor, ...]:
        def kernel(*inputs: Tensor | None) -> tuple[Tensor, ...]:
            result = self._kernels[node](*inputs)
            return (result,) if isinstance(result, Tensor) else tuple(result)

        if not any(batched):
            return tuple(result.expand(samples, *result.shape) for result in kernel(*arguments))
        if node in self._broadcasting:
            return kernel(*arguments)
        if node not in self._not_mappable:
            try:
                return torch.vmap(kernel, tuple(0 if has else None for has in batched))(*arguments)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # a real fault is raised again below
                self._not_mappable.add(node)
        results = [
            kernel(*(x[n] if has and x is not None else x for x, has in zip(arguments, batched, strict=True)))
            for n in range(samples)
        ]
        return tuple(torch.stack(parts) for parts in zip(*results, strict=True))
