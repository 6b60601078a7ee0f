"""Refusing tensors that cannot fit in memory, and going through large ones without copying them."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qforge.core.errors import UserError

_COPIES = 4  # a build holds the float and the quantized tensor, each for at least two samples
_PIECE = 1 << 17
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_memory() -> int:
    """In bytes."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # the file says `max` if there is no limit
        return min(installed, int(_CONTAINER_LIMIT.read_bytes()))
    return installed


def refuse_oversized(tensors: Iterable[ir.Value]) -> None:
    """Checks before allocating, since Linux overcommits memory and later kills the process silently."""
    memory = host_memory()
    for tensor in tensors:
        if tensor.shape is not None and tensor.shape.is_static():
            shape = list(tensor.shape.numpy())
            if (size := 4 * math.prod(shape)) * _COPIES > memory:
                raise UserError(
                    f"The tensor {tensor.name!r} of shape {shape} takes {size / 1e9:,.1f} GB. A build needs "
                    f"{_COPIES} times that, and this machine has {memory / 1e9:.1f} GB. Check input_shapes."
                )


def in_pieces(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Matching flat pieces of two arrays of one size. Only the shape decides them, so sums repeat exactly."""
    second = second.reshape(first.shape)
    if first.size <= _PIECE:
        yield first.ravel(), second.ravel()
    elif rows := _PIECE // (first.size // len(first)):
        for start in range(0, len(first), rows):
            yield first[start : start + rows].ravel(), second[start : start + rows].ravel()
    else:
        for pair in zip(first, second, strict=True):
            yield from in_pieces(*pair)
