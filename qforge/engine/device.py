"""Choosing the device, and the precision of its matrix products."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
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
    device = torch.device("cuda", index)
    try:  # the count comes from NVML, which also sees GPUs that this torch cannot use
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_device(index)  # Triton kernels and CUDA graphs use the current device
            torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"quant.device: torch {torch.__version__}, for CUDA {torch.version.cuda}, cannot use {name}: "
            f"{str(error).strip().splitlines()[0].rstrip('.')}. Update the NVIDIA driver, install a torch "
            "that is built for this driver and GPU, or set quant.device=cpu."
        ) from error
    return device


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy on the device. The host does not wait for the device's earlier work, as it would by default."""
    return torch.tensor(array).to(device, non_blocking=True)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Sets whether CUDA may use TF32, whose error is that of 11-bit codes. The CPU gets full FP32.

    Torch has an older and a newer set of switches, and reading the older raises if the two disagree.
    Its own exporter reads them, so both sets are changed, and both are put back.
    """
    backends: Any = torch.backends
    on_cuda = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches = [*on_cuda, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    before = [switch.fp32_precision for switch in switches]
    older_matmul, older_cudnn = "highest", True
    with suppress(RuntimeError):
        older_matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        older_cudnn = backends.cudnn.allow_tf32
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = allowed
    for switch in switches:
        switch.fp32_precision = "tf32" if allowed and switch in on_cuda else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older_matmul)
        backends.cudnn.allow_tf32 = older_cudnn
        for switch, precision in zip(switches, before, strict=True):
            # If it followed torch's global switch before, this makes it do so again.
            switch.fp32_precision = "none"
            if switch.fp32_precision != precision:
                switch.fp32_precision = precision
