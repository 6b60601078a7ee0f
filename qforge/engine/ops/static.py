"""What a kernel fixes when it is built: shapes, attributes, shape-like inputs and index tables."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from qforge.core.graph import attribute, constant_of, input_at
from qforge.engine.ops.registry import Unsupported


def static_shape(value: ir.Value | None) -> tuple[int, ...]:
    assert value is not None
    if value.shape is None or not value.shape.is_static():
        raise Unsupported(f"the shape of {value.name!r} depends on data")
    return tuple(value.shape.numpy())


def constant_input(node: ir.Node, index: int, name: str) -> list[Any] | None:
    """The values of an input that must be constant, flattened. None if it is omitted or empty."""
    value = input_at(node, index)
    if value is None:
        return None
    data = constant_of(value)
    if data is None:
        raise Unsupported(f"its input `{name}` ({value.name!r}) is not a constant")
    return data.reshape(-1).tolist() or None


def scalar_of(value: ir.Value | None) -> Any:
    """The number that a one-element constant holds; None for anything else."""
    data = constant_of(value)
    return data.item() if data is not None and data.size == 1 else None


def choice(node: ir.Node, name: str, default: Any, allowed: Collection[Any]) -> Any:
    """An attribute's value, refused by name unless it is one of `allowed`."""
    value = attribute(node, name, default)
    if value not in allowed:
        raise Unsupported(f"{name}={value} is not among {', '.join(map(str, allowed))}")
    return value


def per_axis(node: ir.Node, name: str, default: int, rank: int) -> tuple[int, ...]:
    return tuple(attribute(node, name) or [default] * rank)


def explicit_pads(node: ir.Node, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The padding before and after each spatial axis of a convolution or pool."""
    choice(node, "auto_pad", "NOTSET", ("NOTSET", "VALID"))
    pads = per_axis(node, "pads", 0, 2 * rank)
    return pads[:rank], pads[rank:]


class Table:
    """An array made when the kernel is built, and copied to each device only once."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self._copies: dict[tuple[torch.device, torch.dtype | None], torch.Tensor] = {}

    def beside(self, x: torch.Tensor) -> torch.Tensor:
        """On the device of `x`; a table of floats also takes its type."""
        key = (x.device, x.dtype if self._array.dtype.kind == "f" else None)
        if key not in self._copies:
            with torch.inference_mode(False):  # a later call may need to save it for a backward pass
                table = torch.tensor(self._array.copy(), dtype=key[1])
                self._copies[key] = table.to(x.device, non_blocking=True)
        return self._copies[key]
