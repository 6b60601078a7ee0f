"""One digest for any mix of plain data, arrays and dataclasses: equal only if their contents are."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from enum import Enum

import numpy as np


def fingerprint(*parts: object) -> str:
    """An object with an `identity` attribute is hashed by that attribute."""
    digest = hashlib.sha256()
    for piece in _pieces(parts):
        digest.update(b"%d:" % len(piece))
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: object) -> Iterator[bytes | memoryview]:
    yield type(value).__name__.encode()
    if value is None or isinstance(value, str | int | float | Enum | np.dtype | np.generic):
        yield ascii(value).encode()
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    else:
        for part in _parts(value):
            yield from _pieces(part)
        yield b""  # so that [[1], 2] is not [[1, 2]]


def _parts(value: object) -> Iterable[object]:
    if hasattr(value, "identity"):
        return [value.identity]
    if is_dataclass(value):
        return [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, Set):
        return sorted(value)
    if isinstance(value, Iterable):
        return value
    raise TypeError(f"{type(value).__name__} has no fingerprint")
