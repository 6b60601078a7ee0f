"""The closed-form solver: the integer weights Q with the least E|y − Qx|² + λ|Q − W|².

x is the layer's input in the quantized model and y its output in the float model, so each layer also undoes
what it can of the error of those before it (as in Qronos, arXiv:2505.11695). Completing the square turns the
loss into (Q − T) H (Q − T)ᵀ with H = cov(x) + λ and T the real-valued optimum; `lattice` rounds T.
"""

import torch
from torch import Tensor

from qforge.engine.compiled.passes import by_rows
from qforge.engine.products import multiply
from qforge.methods.lattice import descend, round_with_feedback, slope_of
from qforge.methods.triangular import factorize, solve
from qforge.quant.layerwise.method import LayerMethod, LayerProblem, Rounding
from qforge.quant.method import register_method

_JUDGING_CHANNELS = 128  # enough to tell how much of a correction is noise
_CACHED_ELEMENTS, _FILLING_ELEMENTS = 1 << 18, 1 << 26  # how many to round at a time, on a CPU and on a GPU

_Bounds = tuple[Tensor, Tensor]


@register_method("Solver")
class Solver(LayerMethod):
    reads = "solver.*"
    starts_afresh = True

    def fit(self, problem: LayerProblem, current: Rounding) -> Rounding:
        constants = self.settings.solver
        order, damping, hessian, factor = self._factorize(problem)

        def ordered(matrix: Tensor) -> Tensor:
            return _rows_in(order, by_rows(matrix.mT))

        def restored(columns: Tensor) -> Tensor:
            return by_rows(_rows_in(order.argsort(), columns).mT)

        statistics, weight = problem.statistics, ordered(problem.weight)
        covariance, noise = ordered(statistics.error_covariance), ordered(statistics.sampling_noise)
        signal = solve(factor, covariance, upper=False)
        # A very wide layer is solved in slices of its inputs. Each sees the whole error, and must undo only
        # its share.
        share = _trust(signal, noise * constants.shrinkage**0.5, factor) / problem.matrix.slices
        target = weight + solve(factor.mT, signal * share, upper=True)

        inputs = problem.matrix.inputs
        thorough = problem.dtype.bits < constants.quick_bits or inputs <= constants.quick_search_inputs
        scales, zero_point = self._candidates(problem, target, constants.scale_candidates if thorough else 1)
        bounds = problem.bounds(zero_point)
        if not thorough:
            errors = scales
        elif inputs <= constants.search_inputs:
            errors = _errors_after_feedback(problem, target, factor, scales, bounds)
        else:
            errors = _rough_errors(problem, target, hessian, scales, bounds, constants.error_power)
        scale = scales.take_along_dim(errors.argmin(0, keepdim=True), 0)[0]

        steps, residual = round_with_feedback(target / problem.spread(scale)[:, None], factor, *bounds)
        sweeps, restores_gain = (
            constants.descent_sweeps * thorough,
            problem.feeds_activation and constants.restore_gain,
        )
        if sweeps or restores_gain:
            with_inputs = multiply(problem.weight, statistics.input_covariance)
        if sweeps:
            weighted = ordered(with_inputs) + damping[..., None] * weight + covariance * share
            scale = _polish(
                problem, steps, slope_of(residual, factor), scale, target, weighted, hessian, bounds, sweeps
            )
        steps, ideal = restored(steps), restored(target / problem.spread(scale)[:, None])
        if restores_gain:
            slope = _attenuation(problem, steps * problem.spread(scale)[..., None], with_inputs)
            scale = problem.towards(scale * slope**-constants.restore_gain, scale)
        ideal = ideal * problem.spread(scale)[..., None]
        return problem.with_corrected_bias(Rounding(steps, scale, zero_point, current.bias, ideal))

    def _factorize(self, problem: LayerProblem) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The inputs by rising variance (the last is rounded first), then λ, H and its Cholesky factor."""
        constants, statistics = self.settings.solver, problem.statistics
        order = statistics.input_covariance.diagonal(dim1=1, dim2=2).argsort(stable=True)
        hessian = _both_axes_in(order, statistics.input_covariance)
        scarcity = min(1.0, problem.matrix.width / statistics.count)
        damping = statistics.mean_variance * (constants.damping + constants.scarcity_damping * scarcity)
        # Constant inputs say nothing about their weights. Any positive damping keeps those weights at W.
        damping = torch.where(damping > 1e-20, damping, 1.0)
        added = torch.zeros_like(damping)
        for _ in range(8):
            hessian.diagonal(dim1=1, dim2=2).add_(damping)
            added += damping
            factor, failed = factorize(hessian)
            if not failed.any():
                return order, added, hessian, factor
            damping = damping * 10 * failed[:, None]
        raise FloatingPointError(f"{problem.name}: the input covariance is not positive definite")

    def _candidates(self, problem: LayerProblem, target: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The scales to try, as [candidates, scales], and the zero points that go with all of them."""
        constants, dtype = self.settings.solver, problem.dtype
        low = problem.collect(target.amin(1), torch.amin).clamp(max=0)
        high = problem.collect(target.amax(1), torch.amax).clamp(min=0)
        full = (torch.maximum(high, -low) if dtype.signed else high - low).clamp(min=1e-15) / dtype.qmax
        zero_point = torch.zeros_like(full) if dtype.signed else (-low / full).round()
        ratios = [1.0, *torch.linspace(constants.smallest_scale, constants.largest_scale, count - 1).tolist()]
        return problem.snap(
            torch.maximum(full * torch.tensor(ratios, device=full.device)[:, None], problem.least_scale)
        ), zero_point


def _rows_in(order: Tensor, matrices: Tensor) -> Tensor:
    if len(order) == 1:  # several times as fast
        return matrices.index_select(1, order[0])
    return matrices[torch.arange(len(order), device=order.device)[:, None], order]


def _both_axes_in(order: Tensor, matrices: Tensor) -> Tensor:
    """On a CPU, some rows at a time, as a second copy of a wide layer's matrix would be the build's peak."""
    result = torch.empty_like(matrices)
    rows = max(1, _CACHED_ELEMENTS // order.numel()) if matrices.is_cpu else order.shape[1]
    for some, part in zip(order.split(rows, 1), result.split(rows, 1), strict=True):
        torch.gather(_rows_in(some, matrices), 2, order[:, None].expand_as(part), out=part)
    return result


def _trust(signal: Tensor, noise: Tensor, factor: Tensor) -> Tensor:
    """The share of the weights' correction for earlier layers' error that is real, and not fitted noise.

    Most of the error from 8-bit activations is unpredictable, and a wide layer that tried to undo it would
    add to it.
    """
    some = slice(None, None, max(1, signal.shape[2] // _JUDGING_CHANNELS))
    chance = solve(factor, noise[..., some], upper=False)
    return (1 - (chance.norm() / signal[..., some].norm()).square()).nan_to_num(0.0).clamp(0, 1)


def _errors_after_feedback(
    problem: LayerProblem, target: Tensor, factor: Tensor, scales: Tensor, bounds: _Bounds
) -> Tensor:
    """The exact loss of each candidate scale after GPTQ's rounding. All are rounded in one call."""
    scale = problem.spread(scales).transpose(0, 1)
    in_steps = (target[:, :, None] / scale[:, None]).flatten(2)
    _, residual = round_with_feedback(in_steps, factor, *(bound.repeat(1, len(scales)) for bound in bounds))
    return problem.collect((residual.square_().sum(1).view(scale.shape) * scale.square()).transpose(0, 1))


def _rough_errors(
    problem: LayerProblem, target: Tensor, hessian: Tensor, scales: Tensor, bounds: _Bounds, power: float
) -> Tensor:
    """Nearest rounding's error, weighted by each input's variance. A higher power clips less."""
    scale, (lowest, highest) = problem.spread(scales)[:, :, None], (bound[:, None] for bound in bounds)
    variance = hessian.diagonal(dim1=1, dim2=2)[:, None].contiguous()
    rows = max(1, _CACHED_ELEMENTS // scale.numel() if target.is_cpu else _FILLING_ELEMENTS // scale.numel())
    relative = torch.zeros_like(scale)
    for weights, variances in zip(target.split(rows, 1), variance.split(rows, 2), strict=True):
        in_steps = weights / scale
        error = in_steps.round().clamp_(lowest, highest).sub_(in_steps)
        relative += variances @ (error.square_() if power == 2 else error.abs_().clamp_(min=1e-6).pow_(power))
    return problem.collect((relative.double() * scale.double() ** power)[:, :, 0])


def _attenuation(problem: LayerProblem, weight: Tensor, with_inputs: Tensor) -> Tensor:
    """For each scale, the slope of the quantized output against the float one.

    Least squares shrinks the weights of a noisy channel, so the Relu after it fires too seldom. Dividing by
    the slope's square root gives the channel its variance back.
    """
    statistics = problem.statistics
    with_output = with_inputs + statistics.error_covariance
    error_share = problem.matrix.by_problem(statistics.error_variance) / problem.matrix.slices
    variance = (problem.weight * (with_output + statistics.error_covariance)).sum(2) + error_share
    variance = problem.collect(variance)
    slope = problem.collect((weight * with_output).sum(2)) / variance
    # The slope means nothing for a channel that is constant, or whose signal is mostly lost.
    varies = variance > 1e-8 * problem.collect(
        (problem.weight @ statistics.input_mean[..., None]).square().sum(2)
    )
    return torch.where(varies & (slope > 0.5), slope.clamp(max=1), 1.0)


def _polish(
    problem: LayerProblem,
    steps: Tensor,
    slope: Tensor,
    scale: Tensor,
    target: Tensor,
    weighted: Tensor,
    hessian: Tensor,
    bounds: _Bounds,
    sweeps: int,
) -> Tensor:
    """Improves the codes in place by coordinate descent, refitting the scale after each sweep.

    `weighted` is H·target. Returns the new scale.
    """
    for remaining in reversed(range(sweeps)):
        before = problem.spread(scale)[:, None]
        descend(steps, slope, target / before, hessian, *bounds)
        along = (weighted * steps).sum(1)
        squared = along / before[:, 0] - (steps * slope.mT).sum(1)
        scale = problem.adopt(problem.collect(along) / problem.collect(squared), scale)
        if remaining:
            after = problem.spread(scale)[:, None]
            slope.addcmul_(weighted.mT, ((before - after) / before / after).mT)
    return scale
