"""The closed-form solver: the integer weights Q with the least E|y − Qx|² + λ|Q − W|².

x comes from the quantized stream and y from the float one, so each layer also undoes what it can of
the error of those before it (as in Qronos, arXiv:2505.11695). Completing the square turns the loss
into (Q − T) H (Q − T)ᵀ with H = cov(x) + λ and T the real-valued optimum; `lattice` rounds T.
"""

import torch
from torch import Tensor

from qforge.methods.lattice import descend, round_with_feedback
from qforge.quant.layerwise.method import LayerMethod, LayerProblem, Rounding
from qforge.quant.method import register_method

_Grid = tuple[Tensor, Tensor]  # scales and zero points


@register_method("Solver")
class Solver(LayerMethod):
    reads = "solver.*"
    starts_afresh = True

    def fit(self, problem: LayerProblem, current: Rounding) -> Rounding:
        constants = self.settings.solver
        order, hessian, factor = self._factorize(problem)

        def ordered(matrix: Tensor) -> Tensor:
            return _rows_in(order, matrix.mT)

        def restored(columns: Tensor) -> Tensor:
            return _rows_in(order.argsort(), columns).mT

        covariance, noise = map(
            ordered, (problem.statistics.error_covariance, problem.statistics.sampling_noise)
        )
        # Every slice of a very wide layer sees the whole error, and must undo only its share.
        correction = _correction(covariance, noise * constants.shrinkage**0.5, factor) / problem.matrix.slices
        target = ordered(problem.weight) + correction

        inputs = problem.matrix.inputs
        thorough = problem.dtype.bits < constants.quick_bits or inputs <= constants.quick_search_inputs
        candidates = self._candidates(problem, target, constants.scale_candidates if thorough else 1)
        if thorough and inputs <= constants.search_inputs:
            errors = _errors_after_feedback(problem, target, factor, candidates)
        else:
            errors = [
                _rough_error(problem, target, hessian, grid, constants.error_power) for grid in candidates
            ]
        best = torch.stack(errors).argmin(0, keepdim=True)
        scale, zero_point = (
            torch.stack(part).take_along_dim(best, 0)[0] for part in zip(*candidates, strict=True)
        )

        bounds = problem.bounds(zero_point)
        steps = round_with_feedback(target / problem.spread(scale)[:, None], factor, *bounds)
        for _ in range(constants.descent_sweeps if thorough else 0):
            steps = descend(steps, target / problem.spread(scale)[:, None], hessian, *bounds)
            scale = _refit(problem, steps, target, hessian, scale)
        steps, ideal = restored(steps), restored(target / problem.spread(scale)[:, None])
        if problem.feeds_activation and constants.restore_gain:
            slope = _attenuation(problem, steps * problem.spread(scale)[..., None])
            scale = problem.towards(scale * slope**-constants.restore_gain, scale)
        ideal = ideal * problem.spread(scale)[..., None]
        return problem.with_corrected_bias(Rounding(steps, scale, zero_point, current.bias, ideal))

    def _factorize(self, problem: LayerProblem) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs by rising variance (the last is rounded first), then H and its Cholesky factor."""
        constants, statistics = self.settings.solver, problem.statistics
        variance, order = statistics.input_covariance.diagonal(dim1=1, dim2=2).sort(stable=True)
        hessian = _rows_in(order, statistics.input_covariance)
        hessian = hessian.gather(2, order[:, None].expand_as(hessian))
        scarcity = min(1.0, problem.matrix.width / statistics.count)
        damping = variance.mean(1, keepdim=True) * (constants.damping + constants.scarcity_damping * scarcity)
        # Inputs that never varied say nothing about the weights: any pull keeps those at W.
        damping = torch.where(damping > 1e-20, damping, 1.0)
        for _ in range(8):
            hessian.diagonal(dim1=1, dim2=2).add_(damping)
            factor, failed = torch.linalg.cholesky_ex(hessian)
            if not failed.any():
                return order, hessian, factor
            damping = damping * 10 * (failed > 0)[:, None]
        raise FloatingPointError(f"{problem.name}: the input covariance is not positive definite")

    def _candidates(self, problem: LayerProblem, target: Tensor, count: int) -> list[_Grid]:
        constants, dtype = self.settings.solver, problem.dtype
        low = problem.collect(target.amin(1), torch.amin).clamp(max=0)
        high = problem.collect(target.amax(1), torch.amax).clamp(min=0)
        full = (torch.maximum(high, -low) if dtype.signed else high - low).clamp(min=1e-15) / dtype.qmax
        zero_point = torch.zeros_like(full) if dtype.signed else (-low / full).round()
        ratios = [1.0, *torch.linspace(constants.smallest_scale, constants.largest_scale, count - 1).tolist()]
        return [
            (problem.snap(torch.maximum(full * ratio, problem.least_scale)), zero_point) for ratio in ratios
        ]


def _rows_in(order: Tensor, matrices: Tensor) -> Tensor:
    return matrices[torch.arange(len(order), device=order.device)[:, None], order]


def _correction(covariance: Tensor, noise: Tensor, factor: Tensor) -> Tensor:
    """The change of weights that undoes inherited error, less the share of it that is only fitted noise.

    Most of what 8-bit activations add cannot be predicted, and a wide layer that tried would add to it.
    """
    signal, chance = (
        torch.linalg.solve_triangular(factor, side, upper=False) for side in (covariance, noise)
    )
    trust = (1 - chance.square().sum() / signal.square().sum()).nan_to_num(0.0).clamp(0, 1)
    return torch.linalg.solve_triangular(factor.mT, signal * trust, upper=True)


def _errors_after_feedback(
    problem: LayerProblem, target: Tensor, factor: Tensor, candidates: list[_Grid]
) -> list[Tensor]:
    """The true loss of every candidate, all rounded side by side."""
    scale = torch.cat([problem.spread(scale) for scale, _ in candidates], 1)
    bounds = (
        torch.cat(side, 1) for side in zip(*(problem.bounds(zero) for _, zero in candidates), strict=True)
    )
    in_steps = target.repeat(1, 1, len(candidates)) / scale[:, None]
    error = factor.mT @ (round_with_feedback(in_steps, factor, *bounds) - in_steps)
    return [
        problem.collect(part) for part in (error.square().sum(1) * scale.square()).chunk(len(candidates), 1)
    ]


def _rough_error(problem: LayerProblem, target: Tensor, hessian: Tensor, grid: _Grid, power: float) -> Tensor:
    """Nearest rounding's error, weighted by each input's variance. A higher power clips less."""
    scale = problem.spread(grid[0])[:, None]
    error = (
        (problem.round(target.mT, *grid).mT - target / scale)
        .abs_()
        .clamp_(min=1e-6)
        .log_()
        .mul_(power)
        .exp_()
    )
    relative = hessian.diagonal(dim1=1, dim2=2)[:, None] @ error
    return problem.collect((relative.double() * scale.double() ** power)[:, 0])


def _attenuation(problem: LayerProblem, weight: Tensor) -> Tensor:
    """For each scale, the slope of the quantized output against the float one.

    Least squares answers noise by shrinking, and a shrunken channel under-fires the Relu after it.
    Dividing by the slope's square root gives the channel its variance back.
    """
    statistics = problem.statistics
    with_output = problem.weight @ statistics.input_covariance + statistics.error_covariance
    error_share = problem.matrix.by_problem(statistics.error_variance) / problem.matrix.slices
    variance = (problem.weight * (with_output + statistics.error_covariance)).sum(2) + error_share
    variance = problem.collect(variance)
    slope = problem.collect((weight * with_output).sum(2)) / variance
    # A channel that never varied, or whose signal is mostly lost, has no slope worth the name.
    varies = variance > 1e-8 * problem.collect(
        (problem.weight @ statistics.input_mean[..., None]).square().sum(2)
    )
    return torch.where(varies & (slope > 0.5), slope.clamp(max=1), 1.0)


def _refit(problem: LayerProblem, steps: Tensor, target: Tensor, hessian: Tensor, scale: Tensor) -> Tensor:
    """The least-squares scale for fixed steps."""
    weighted = hessian @ steps
    fitted = problem.collect((weighted * target).sum(1)) / problem.collect((weighted * steps).sum(1))
    return problem.adopt(fitted, scale)
