"""Randomness that depends on the seed and on what is being fitted, never on what ran before."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded(seed: int, name: str) -> Iterator[None]:
    """Seeds torch for the `with` block, and gives the caller's random state back afterwards."""
    in_use = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(in_use):
        number = zlib.crc32(f"{seed}/{name}".encode())
        torch.default_generator.manual_seed(number)
        if in_use:
            torch.cuda.manual_seed(number)
        yield
