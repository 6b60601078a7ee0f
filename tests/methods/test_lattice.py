from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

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
