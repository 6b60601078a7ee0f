import pytest
import torch


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def fused(device, monkeypatch):
    """The Triton kernels: compiled where there is a GPU, and in Triton's interpreter where there is none."""
    triton = pytest.importorskip("triton")
    from qforge.engine import fused_quant

    if device.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        for module in (fused_quant, triton.language):  # `jit` reads that variable, and it has run already
            for name, kernel in list(vars(module).items()):
                if isinstance(kernel, triton.JITFunction):
                    monkeypatch.setattr(module, name, triton.jit(kernel.fn))
    return fused_quant.FusedArithmetic()


@pytest.fixture
def device_branches(monkeypatch):
    """Sends CPU tensors down the branches that are written for a GPU."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
