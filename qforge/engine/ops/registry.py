"""The table from op type to kernel builder."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from qforge.core.errors import UserError

Kernel = Callable[..., Any]
"""From a tensor (or None) per node input to a tensor, or to a tuple of them."""
Builder = Callable[[ir.Node], Kernel]

TORCH_TYPES = {
    ir.DataType.BOOL: torch.bool,
    ir.DataType.INT8: torch.int8,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT64: torch.int64,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.UINT16: torch.uint16,
    ir.DataType.UINT32: torch.uint32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
}
_STORAGE_ONLY_TYPES = (torch.uint16, torch.uint32)  # torch converts them, but has no arithmetic on them

_builders: dict[tuple[str, str], Builder] = {}


class Unsupported(UserError):
    """Raised by a builder for a form of its op that it cannot run. Names the attribute or input."""


def register_op(op_type: str, domain: str = "") -> Callable[[Builder], Builder]:
    """Decorates a function from a node to its kernel. Replaces any earlier builder of that op.

    The builder also runs when a model is only checked, so it should be quick.
    """

    def register(builder: Builder) -> Builder:
        _builders[domain, op_type] = builder
        return builder

    return register


def register_function(op_type: str, kernel: Kernel, domain: str = "") -> None:
    """For an op whose kernel is the same for every node."""
    register_op(op_type, domain)(lambda node: kernel)


def supported_ops() -> list[str]:
    """Sorted op types. Those outside ONNX's own domain read `domain::Type`."""
    return sorted(_qualified(*key) for key in _builders)


def why_unsupported(node: ir.Node) -> str | None:
    try:
        _build(node)
    except Unsupported as reason:
        return str(reason)
    return None


def kernel_for(node: ir.Node) -> Kernel:
    try:
        return _build(node)
    except Unsupported as reason:
        raise Unsupported(f"Node {node.name!r} ({node.op_type}) cannot be run: {reason}.") from None


def _build(node: ir.Node) -> Kernel:
    builder = _builders.get((node.domain, node.op_type))
    if builder is None:
        raise Unsupported(f"the operator {_qualified(node.domain, node.op_type)} has no kernel")
    for value in (*node.inputs, *node.outputs):
        if value is None or value.type is None:
            continue
        if not isinstance(value.type, ir.TensorType):
            raise Unsupported(f"{value.name!r} is not a tensor")
        if value.type.dtype not in TORCH_TYPES:
            raise Unsupported(f"{value.name!r} has the type {value.type.dtype.name}")
    kernel = builder(node)
    if any(_torch_type(value) in _STORAGE_ONLY_TYPES for value in node.inputs):
        return _computed_in_int64(kernel, [_torch_type(value) for value in node.outputs])
    return kernel


def _computed_in_int64(kernel: Kernel, output_types: list[torch.dtype | None]) -> Kernel:
    def widen(x: torch.Tensor | None) -> torch.Tensor | None:
        return x.long() if x is not None and x.dtype in _STORAGE_ONLY_TYPES else x

    def narrow(y: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
        return y.to(dtype) if dtype in _STORAGE_ONLY_TYPES else y

    def widened(*inputs: torch.Tensor | None) -> Any:
        result = kernel(*map(widen, inputs))
        if isinstance(result, tuple):
            return tuple(map(narrow, result, output_types))
        return narrow(result, output_types[0])

    return widened


def _torch_type(value: ir.Value | None) -> torch.dtype | None:
    return None if value is None or value.dtype is None else TORCH_TYPES[value.dtype]


def _qualified(domain: str, op_type: str) -> str:
    return f"{domain}::{op_type}" if domain else op_type
