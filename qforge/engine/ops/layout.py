"""Padding and joining that keep channels_last strides.

torch keeps them for a plain batch, but under vmap it sees one axis more and falls back to row-major,
which would slow down every convolution that follows.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pad(x: Tensor, begins: Sequence[int], ends: Sequence[int], value: float = 0) -> Tensor:
    """Pads the last `len(begins)` axes. A negative amount crops."""
    pairs = [(0, 0)] * (x.ndim - len(begins)) + list(zip(begins, ends, strict=True))
    if not _is_channels_last(x):
        return F.pad(x, _from_last_axis(pairs), value=value)
    pairs.append(pairs.pop(1))
    return F.pad(x.movedim(1, -1), _from_last_axis(pairs), value=value).movedim(-1, 1)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    if axis != 1 or not all(map(_is_channels_last, parts)):
        return torch.cat(tuple(parts), axis)
    return torch.cat([part.movedim(1, -1) for part in parts], -1).movedim(-1, 1)


def _is_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.stride(1) == 1 and x.stride(3) != 1


def _from_last_axis(pairs: list[tuple[int, int]]) -> list[int]:
    return [amount for pair in reversed(pairs) for amount in pair]
