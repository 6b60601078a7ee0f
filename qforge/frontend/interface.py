"""The model's ends: the shapes of its inputs, and which tensors are its outputs."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from qforge.config.schema import DEFAULT
from qforge.core.editing import remove_dead_code
from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import name_of
from qforge.core.inference import forget_shapes, is_known
from qforge.core.messages import require_known
from qforge.core.origins import original_names
from qforge.core.walking import reachable


def fix_input_shapes(graph: ir.Graph, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Makes every input static, and drops the declared shapes that may no longer hold."""
    inputs = {name_of(value): value for value in graph.inputs}
    for name, value in inputs.items():
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            raise UserError(f"The model's input {name!r} is not a tensor of numbers.")
    symbols: dict[str, int] = {}
    overridden = False
    for name, shape in shapes.items():
        if name not in inputs:
            raise UserError(
                f"input_shapes names {name!r}, but the model's inputs are {', '.join(map(repr, inputs))}."
                + did_you_mean(name, inputs)
            )
        declared = inputs[name].shape
        if declared is not None and len(declared) != len(shape):
            raise UserError(f"input_shapes gives {name!r} {len(shape)} axes, but its shape is {declared}.")
        for old, new in zip(declared or (), shape, strict=False):
            if isinstance(old, ir.SymbolicDim) and old.value:
                symbols[old.value] = new
            overridden |= _is_fixed(old) and old != new
        inputs[name].shape = ir.Shape(shape)
    _require_static_inputs(graph)

    forget_shapes(graph)
    for node in graph:  # for an op that we do not know, the declared shape is all there is
        for value in () if is_known(node) else node.outputs:
            if value.shape is not None:
                dims = [size if _is_fixed(size) else symbols.get(str(size)) for size in value.shape]
                value.shape = None if overridden else ir.Shape(dims)


def tensors_by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {name_of(value): value for node in graph for value in node.outputs if value.name}


def nodes_between(graph: ir.Graph, starts: Sequence[str], ends: Sequence[str], where: str) -> list[ir.Node]:
    """The nodes between the named tensors. No name, or DEFAULT, means the model's inputs or outputs."""
    tensors = {name_of(value): value for value in graph.inputs} | tensors_by_name(graph)
    for name in (*starts, *ends):
        require_known(name, {DEFAULT, *tensors}, f"{where}: frontend/optimized.onnx has no tensor")

    def named(names: Sequence[str], default: Iterable[ir.Value]) -> Iterable[ir.Value]:
        return default if not names or DEFAULT in names else map(tensors.__getitem__, names)

    first = [node for value in named(starts, graph.inputs) for node in value.consumers()]
    last = filter(None, (value.producer() for value in named(ends, graph.outputs)))
    between = {*reachable(first, ir.Node.successors)} & {*reachable(last, ir.Node.predecessors)}
    return [node for node in graph if node in between]


def cut_at(graph: ir.Graph, output_names: Sequence[str]) -> None:
    """Makes these tensors the outputs, and drops what they do not need."""
    tensors = tensors_by_name(graph)
    for name in output_names:
        if name not in tensors:
            outputs = [
                name_of(value) for node in graph if name in original_names(node) for value in node.outputs
            ]
            hint = (
                f" It is a node, whose output is {outputs[-1]!r}." if outputs else did_you_mean(name, tensors)
            )
            raise UserError(f"output_names: no node of the model produces a tensor {name!r}.{hint}")
    graph.outputs[:] = [tensors[name] for name in dict.fromkeys(output_names)]
    remove_dead_code(graph)


def prepare_cut(graph: ir.Graph, output_names: Sequence[str]) -> None:
    """Ends the model at `output_names` before any rewriting, as we may not support the nodes after them.

    If a name is one that only rewriting creates, it just keeps the others from being fused away.
    """
    tensors = tensors_by_name(graph)
    present = [name for name in output_names if name in tensors]
    if len(present) == len(output_names):
        cut_at(graph, output_names)
    else:
        graph.outputs[:] = list(dict.fromkeys([*graph.outputs, *(tensors[name] for name in present)]))


def _is_fixed(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, int) and size >= 0  # Paddle writes -1 for an open size


def _require_static_inputs(graph: ir.Graph) -> None:
    open_inputs = [v for v in graph.inputs if v.shape is None or not all(map(_is_fixed, v.shape))]
    if open_inputs:
        listed = ", ".join(f"{value.name} {value.shape or '(no shape)'}" for value in open_inputs)
        line = ";".join(
            f"{value.name}:{_example(value.shape)}" for value in graph.inputs if value.shape != []
        )
        raise UserError(
            f"An NPU needs fixed shapes, and these inputs have open ones: {listed}. "
            f"Give the sizes that you will run, for example: 'input_shapes={line}'"
        )


def _example(shape: ir.Shape | None) -> str:
    """The shape with plausible sizes filled in: a batch of one, of images or of sequences."""
    if shape is None:
        return "1x3x224x224"
    guesses = [1, 3, 224, 224] if len(shape) == 4 else [1] + [128] * len(shape)
    return "x".join(
        str(size if _is_fixed(size) else guess) for size, guess in zip(shape, guesses, strict=False)
    )
