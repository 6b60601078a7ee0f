"""The hand-written gradients, against autograd on the papers' formulas."""

import numpy as np
import pytest
import torch

from qforge.engine.fake_quant import Arithmetic, LearnedQuantize, SoftRound, round_through, round_to_grid


@pytest.fixture(params=["cpu", "device"], autouse=True)
def each_branch(request):
    torch.manual_seed(0)
    if request.param == "device":
        request.getfixturevalue("device_branches")


def test_rounding_is_onnx_quantize_linear():
    scale = np.float32(0.3)
    x = np.arange(-40, 40, 0.5, dtype=np.float32) * scale
    expected = np.rint(x / scale).clip(-8, 23) * scale
    np.testing.assert_array_equal(round_to_grid(torch.from_numpy(x), float(scale), -8, 23), expected)


def test_gradients_are_those_of_lsq_plus():
    x, scale, lowest = (
        t.requires_grad_() for t in (torch.randn(500), torch.tensor(0.11), torch.tensor(-5.0))
    )
    ours = LearnedQuantize.apply(x, scale, lowest, 15, Arithmetic())
    codes = round_through(x / scale) - lowest
    clipped = torch.where((codes < 0) | (codes > 15), codes.clamp(0, 15).detach(), codes)
    theirs = (clipped + lowest) * scale
    grad = torch.randn(500)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (x, scale, lowest), grad) for y in (ours, theirs)), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize(("beta", "strength"), [(20, 0), (20, 0.5), (7.3, 2), (2, 1)])
def test_gradients_are_those_of_adaround_with_its_regulariser(beta, strength):
    logits, grad = (2 * torch.randn(500)).requires_grad_(), torch.randn(500)
    ours = SoftRound.apply(logits, torch.tensor(float(beta)), torch.tensor(float(strength)), Arithmetic())
    theirs = (logits.sigmoid() * (1.1 + 0.1) - 0.1).clamp(0, 1)
    loss = (theirs * grad).sum() + strength * (1 - (2 * theirs - 1).abs() ** beta).sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, logits, grad), torch.autograd.grad(loss, logits))
