"""Choosing the device, and the precision of its matrix products."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qforge.core.errors import UserError


def open_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not match:
        raise UserError(f"quant.device: {name!r} is neither 'cpu' nor 'cuda:N'.")
    index, present = int(match[1] or 0), torch.cuda.device_count()
    if index >= present:
        choices = ", ".join(["cpu", *(f"cuda:{n}" for n in range(present))])
        raise UserError(f"quant.device: {name} is absent; torch {torch.__version__} finds only: {choices}.")
    torch.cuda.set_device(index)  # Triton kernels and CUDA graphs use the current device
    return torch.device("cuda", index)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """cuDNN uses TF32 unless told otherwise, and its error is as large as that of 11-bit codes."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
