"""Integer vectors q that make (q − t)ᵀ H (q − t) small, for many targets t and many H at once.

Targets are [problems, width, vectors], in units of the scale; bounds are [problems, vectors]. Rounding and
descent both visit one coordinate at a time. A change is applied at once only within its panel, a run of
neighbouring coordinates, and reaches the rest through one matrix product. One kernel does a whole panel,
compiled by LLVM on the CPU and by Triton on CUDA.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qforge.core import events
from qforge.engine.compiled.kernel import Kernel
from qforge.engine.compiled.language import Array, Code
from qforge.engine.compiled.passes import by_rows
from qforge.engine.products import multiply

PANEL, _CPU_PANEL = 256, 64
_VECTORS = 128  # how many a thread rounds together, so that their panel stays in its L1 cache
_DESCENDING = 48  # vectors per thread, so that their slopes stay in its cache while it reads H
_BAND = 768


class Panel(NamedTuple):
    """Some neighbouring coordinates. Rounding them, from the last to the first, updates the tensors."""

    pull: Tensor
    """`coupling` times `error`, over all coordinates. A row is kept up to date until it is rounded."""
    coupling: Tensor
    target: Tensor
    error: Tensor
    """`target` minus `steps`, the centred codes. It is zero for coordinates that have no code yet."""
    steps: Tensor
    lowest: Tensor
    highest: Tensor


def round_with_feedback(
    target: Tensor, factor: Tensor, lowest: Tensor, highest: Tensor
) -> tuple[Tensor, Tensor]:
    """GPTQ, as Babai's nearest plane: with H = factor·factorᵀ it needs no inverse.

    Goes from the last coordinate to the first, each making up for the errors of those before it. Returns the
    centred codes, and the residual factorᵀ·(t − q), whose squares add up to the loss.
    """
    steps, pulls = _sweep(
        target, target.new_zeros(target.shape), factor.mT, lowest, highest, is_triangular=True
    )
    return steps, torch.cat(pulls[::-1], 1)


def slope_of(residual: Tensor, factor: Tensor) -> Tensor:
    """(t − q)ᵀ H as [problems, vectors, width], without multiplying most of the factor's zeros."""
    stops = range(_BAND, factor.shape[1] + _BAND, _BAND)
    rows = by_rows(residual.mT)
    return torch.cat(
        [multiply(rows[..., :stop], factor[:, stop - _BAND : stop, :stop].mT) for stop in stops], 2
    )


def descend(
    steps: Tensor, slope: Tensor, target: Tensor, hessian: Tensor, lowest: Tensor, highest: Tensor
) -> None:
    """One sweep that moves each coordinate to its best integer given all the others, and updates `slope`."""
    if steps.is_cpu:
        parts = len(steps) * math.ceil(steps.shape[2] / _DESCENDING)
        _descend_some_vectors(parts, steps, slope, hessian, lowest.contiguous(), highest.contiguous())
    else:
        error = (target - steps).contiguous()  # the sweep keeps it up to date
        steps.copy_(_sweep(target, error, hessian, lowest, highest, is_triangular=False)[0])
        torch.bmm(error.mT, hessian, out=slope)


@Kernel
def _descend_some_vectors(
    code: Code, steps: Array, slope: Array, hessian: Array, lowest: Array, highest: Array
) -> None:
    """Few coordinates move, so adding a row of H for each is far less work than a panel's matrix product."""
    problems, width, vectors = steps.shape
    p, first = code.part % problems, code.part // problems * _DESCENDING
    for done in code.range(0, width):
        j = width - 1 - done
        for v in code.range(first, (first + _DESCENDING).clamp(highest=vectors)):
            best = (
                (steps[p, j, v] + slope[p, v, j] / hessian[p, j, j])
                .round()
                .clamp(lowest[p, v], highest[p, v])
            )
            moved = best - steps[p, j, v]
            with code.when(abs(moved) > 0):
                steps[p, j, v] = best
                for i in code.range(0, width):
                    slope[p, v, i] -= hessian[p, j, i] * moved


def _sweep(
    target: Tensor, error: Tensor, coupling: Tensor, lowest: Tensor, highest: Tensor, is_triangular: bool
) -> tuple[Tensor, list[Tensor]]:
    target, lowest, highest = target.contiguous(), lowest.contiguous(), highest.contiguous()
    steps, pulls, round_panel = torch.empty_like(target), [], _rounder(target.device)
    size = _CPU_PANEL if target.is_cpu else PANEL
    for stop in range(target.shape[1], 0, -size):
        rows, felt = slice(max(stop - size, 0), stop), slice(stop if is_triangular else 0, None)
        pulls.append(multiply(coupling[:, rows, felt], error[:, felt]))
        own = target[:, rows], error[:, rows], steps[:, rows]
        round_panel(Panel(pulls[-1], coupling[:, rows, rows], *own, lowest, highest))
    return steps, pulls


def round_in_torch(panel: Panel) -> None:
    """The plain version, against which the CPU and the Triton kernel are checked."""
    pull, coupling, target, error, steps, lowest, highest = panel
    for j in reversed(range(pull.shape[1])):
        best = target[:, j] - error[:, j] + pull[:, j] / coupling[:, j, j, None]
        steps[:, j] = best.round_().clamp_(lowest, highest)
        left = target[:, j] - steps[:, j]
        pull[:, : j + 1].addcmul_(coupling[:, : j + 1, j, None], (left - error[:, j])[:, None])
        error[:, j] = left


def round_on_cpu(panel: Panel) -> None:
    problems, _, vectors = panel.pull.shape
    _round_some_vectors(
        problems * math.ceil(vectors / _VECTORS), *panel._replace(coupling=panel.coupling[..., None])
    )


@Kernel
def _round_some_vectors(code: Code, *panel: Array) -> None:
    pull, coupling, target, error, steps, lowest, highest = panel
    problems, width, vectors = pull.shape
    p, first = code.part % problems, code.part // problems * _VECTORS
    count, moved = (vectors - first).clamp(highest=_VECTORS), code.scratch(_VECTORS, kind=pull.kind)
    for done in code.range(0, width):
        j = width - 1 - done
        for n in code.range(0, count):
            at = p, j, first + n
            best = target[at] - error[at] + pull[at] / coupling[p, j, j, 0]
            steps[at] = best.round().clamp(lowest[p, first + n], highest[p, first + n])
            left = target[at] - steps[at]
            moved[n], error[at] = left - error[at], left
        for i in code.range(0, j + 1):
            for n in code.range(0, count):
                pull[p, i, first + n] += coupling[p, i, j, 0] * moved[n]


@cache
def _rounder(device: torch.device) -> Callable[[Panel], None]:
    if device.type != "cuda":
        return round_on_cpu if device.type == "cpu" else round_in_torch
    try:
        from qforge.methods.lattice_triton import round_in_triton

        _check(round_in_triton, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compiler and the driver each raise their own kinds
        events.warn(f"The solver goes column by column, which is slow, as its Triton kernel failed: {error}")
        return round_in_torch
    return round_in_triton


def _check(round_panel: Callable[[Panel], None], device: torch.device) -> None:
    """Compares a kernel with plain torch. The data are multiples of 1/8, so every sum is exact."""
    eighths = (
        torch.randint(-60, 60, (4, 2, PANEL - 3, PANEL - 3), generator=torch.Generator().manual_seed(0)) / 8
    )
    eighths[1].diagonal(dim1=1, dim2=2).fill_(64)
    bound = torch.full((2, PANEL - 3), 7.0, device=device)
    given = [*eighths.to(device), torch.zeros_like(eighths[0], device=device), -bound, bound]
    ours, theirs = (Panel(*(tensor.clone() for tensor in given)) for _ in range(2))
    round_panel(ours)
    round_in_torch(theirs)
    if not (all(map(torch.equal, ours, theirs))):
        raise ArithmeticError("it disagrees with plain torch")
