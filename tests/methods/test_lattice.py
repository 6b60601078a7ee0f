import os
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from qforge.methods import lattice
from qforge.methods.lattice import descend, round_with_feedback, slope_of

WIDTHS = [1, 5, 64, 150]


def problems(width, vectors=3, most=7):
    """Two of them, in float64, so that no tie falls another way than in the reference."""
    rng = np.random.default_rng(width)
    x = rng.normal(size=(2, width, 2 * width + 2)) + rng.normal(size=(2, 1, 2 * width + 2))
    target = rng.normal(size=(2, width, vectors)) * most / 2
    bounds = (np.full((2, vectors), float(bound)) for bound in (-most - 1, most))
    return map(torch.tensor, (target, x @ x.swapaxes(1, 2), *bounds))


def loss(steps, target, hessian):
    return ((hessian @ (steps - target)) * (steps - target)).sum(1)


def descended(steps, target, hessian, *bounds):
    steps, slope = steps.clone(), (target - steps).mT @ hessian
    descend(steps, slope, target, hessian, *bounds)
    assert_close(slope, (target - steps).mT @ hessian)
    return steps


def gptq(weights, hessian, lowest, highest):
    """As in arXiv:2210.17323, one column at a time."""
    weights, upper = weights.copy(), np.linalg.cholesky(np.linalg.inv(hessian)).T
    for j in range(len(weights)):
        rounded = np.rint(weights[j]).clip(lowest, highest)
        weights[j + 1 :] -= np.outer(upper[j, j + 1 :] / upper[j, j], weights[j] - rounded)
        weights[j] = rounded
    return weights


@pytest.mark.parametrize("width", [*WIDTHS, 800])
def test_feedback_is_the_papers_gptq_from_the_last_column(width):
    target, hessian, *bounds = problems(width)
    factor = torch.linalg.cholesky(hessian)
    steps, residual = round_with_feedback(target, factor, *bounds)
    assert_close(residual.square().sum(1), loss(steps, target, hessian))
    assert_close(slope_of(residual, factor), (target - steps).mT @ hessian)
    for ours, weights, h in zip(steps.numpy(), target.numpy(), hessian.numpy(), strict=True):
        np.testing.assert_array_equal(ours[::-1], gptq(weights[::-1], h[::-1, ::-1], -8, 7))


@pytest.mark.parametrize("is_cpu", [True, False], ids=["by rows", "by panels"])
@pytest.mark.parametrize("width", WIDTHS)
def test_a_sweep_gives_each_coordinate_the_best_of_all_its_codes(width, is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    target, hessian, *bounds = problems(width, most=3)
    start = target.round().clamp(-4, 3)
    expected, codes = start.clone(), torch.arange(-4.0, 4).double()
    for j in reversed(range(width)):
        trials = expected.repeat(8, 1, 1, 1)
        trials[:, :, j] = codes[:, None, None]
        expected[:, j] = codes[((hessian @ (trials - target)) * (trials - target)).sum(2).argmin(0)]
    assert torch.equal(descended(start, target, hessian, *bounds), expected)


def test_together_they_come_near_the_best_of_all_vectors():
    target, hessian, *bounds = problems(5, vectors=40, most=1)
    every = torch.tensor(list(product(range(-2, 2), repeat=5))).double()
    errors = every[:, None, :, None] - target
    least = ((hessian @ errors) * errors).sum(2).amin(0)
    fed_back, _ = round_with_feedback(target, torch.linalg.cholesky(hessian), *bounds)
    polished = descended(fed_back, target, hessian, *bounds)
    nearest, first, second = (
        loss(s, target, hessian) for s in (target.round().clamp(-2, 1), fed_back, polished)
    )
    assert (least <= second + 1e-9).all()
    assert (second <= first + 1e-9).all()
    assert (second - least).sum() < (nearest - least).sum() / 2


@pytest.fixture(params=["llvm", "triton"])
def kernel(request, monkeypatch):
    """A panel's kernel and its device. Without a GPU, Triton's runs in its interpreter."""
    if request.param == "llvm":
        return lattice.round_on_cpu, torch.device("cpu")
    triton = pytest.importorskip("triton")
    from qforge.methods import lattice_triton

    if torch.cuda.is_available():
        return lattice_triton.round_in_triton, torch.device("cuda:0")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    for module in (lattice_triton, triton.language):  # `jit` reads that variable, and it has run already
        for name, function in list(vars(module).items()):
            if isinstance(function, triton.JITFunction):
                monkeypatch.setattr(module, name, triton.jit(function.fn))
    return lattice_triton.round_in_triton, torch.device("cpu")


@pytest.mark.parametrize(("width", "vectors"), [(1, 1), (9, 19), (70, 3)])
def test_each_kernel_rounds_as_plain_torch_does(kernel, width, vectors, monkeypatch):
    round_panel, device = kernel
    target, hessian, *bounds = (each.float().to(device) for each in problems(width, vectors))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(lattice, "PANEL", 50)
    results = []
    for rounder in (round_panel, lattice.round_in_torch):
        monkeypatch.setattr(lattice, "_rounder", lambda _, rounder=rounder: rounder)
        steps, residual = round_with_feedback(target, torch.linalg.cholesky(hessian), *bounds)
        polished, slope = steps.clone(), torch.empty_like(target.mT).contiguous()
        descend(polished, slope, target, hessian, *bounds)
        results.append((steps, polished, residual))
    assert_close(*results, rtol=1e-4, atol=1e-3)


def test_the_self_check_passes_a_right_kernel():
    lattice._check(lattice.round_on_cpu, torch.device("cpu"))


def test_the_self_check_catches_a_kernel_without_feedback():
    def nearest(panel):
        panel.steps.copy_(panel.target.round().clamp(-7, 7))

    with pytest.raises(ArithmeticError):
        lattice._check(nearest, torch.device("cpu"))


_COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from qforge.methods.lattice_triton import _round_panel as kernel

types = {name: "*fp32" if name.endswith("_ptr") else "i32" for name in kernel.arg_names}
code = triton.compile(ASTSource(kernel, types), GPUTarget("cuda", 90, 32)).asm
assert code["cubin"]
print(code["ptx"])
"""


def test_the_triton_kernel_compiles_for_an_h100_with_its_rounding_intact(tmp_path):
    """In a process of its own, as the interpreter patches Triton's language."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", _COMPILE], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(word in result.stdout for word in ("div.rn.f32", "0f4B400000", "0fCB400000"))
    assert "atom." not in result.stdout and ".f64" not in result.stdout
