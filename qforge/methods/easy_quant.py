"""EasyQuant (arXiv:2006.16669): the scales that maximise each layer's cosine with its float output."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.methods import EasyQuantSettings
from qforge.core.graph import Samples, has_weights, name_of
from qforge.core.plan import Edge, QuantPlan
from qforge.engine.fake_quant import round_to_grid
from qforge.engine.network import Hooks, Network
from qforge.quant.layerwise.matrix import LayerMatrix, draw_positions
from qforge.quant.layerwise.method import LayerMethod, LayerProblem, Rounding
from qforge.quant.method import register_method
from qforge.quant.seeds import seeded


def _ratios(constants: EasyQuantSettings) -> list[float]:
    """The calibrated scale comes first, so it wins a tie."""
    return [
        1.0,
        *torch.linspace(constants.smallest_scale, constants.largest_scale, constants.candidates - 1).tolist(),
    ]


@register_method("EasyQuant")
class EasyQuant(LayerMethod):
    reads = "easy_quant.*"

    def refine_grids(
        self, network: Network, plan: QuantPlan, samples: Samples, fixed: Collection[str], seed: int
    ) -> None:
        """Rescales each group that layers read, once for all its readers, in one pass of the float model."""
        constants = self.settings.easy_quant

        @torch.no_grad()
        def measure() -> _Cosines:
            cosines = _Cosines(network, plan, fixed, constants, len(samples))
            with seeded(seed, "EasyQuant"):
                for batch in network.tracked_batches(samples, "EasyQuant"):
                    network.forward(batch, cosines, keep=())
            return cosines

        scores: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=network.device))
        for node, (yy, ye, ee) in network.retrying(measure).sums.items():
            group = plan.edges[Edge(name_of(node), 0)]
            cosine = ((yy + ye) / (yy * (yy + 2 * ye + ee)).sqrt()).nan_to_num(0.0)
            # Clipping can shrink the output without lowering its cosine, so the error must not grow either.
            scores[group] = scores[group] + cosine.masked_fill(ee > ee[0], -math.inf)
        for group, score in scores.items():
            grid = plan.groups[group]
            scale = torch.tensor(grid.scale * _ratios(constants)[int(score.argmax())], dtype=torch.float32)
            plan.groups[group] = replace(grid, scale=scale.item())

    def fit(self, problem: LayerProblem, current: Rounding) -> Rounding:
        """The cosine comes from the layer's statistics, so no candidate needs the layer to be run."""
        covariance = problem.statistics.input_covariance
        with_output = problem.weight @ covariance + problem.statistics.error_covariance
        scales = [
            problem.snap(torch.maximum(current.scale * r, problem.least_scale))
            for r in _ratios(self.settings.easy_quant)
        ]
        power = problem.collect((problem.weight * with_output).sum(2))
        undone = problem.collect((problem.weight * problem.statistics.error_covariance).sum(2))

        def distance(scale: Tensor) -> Tensor:
            """sin² of the angle, up to a constant. FP32 could not resolve the cosine itself near 1."""
            error = (
                problem.round(problem.weight, scale, current.zero_point) * problem.spread(scale)[..., None]
            )
            error -= problem.weight
            along = problem.collect((error * with_output).sum(2))
            spread = error @ covariance
            inherited = problem.collect((error * problem.statistics.error_covariance).sum(2))
            squared = problem.collect((error * spread).sum(2)) - 2 * inherited - undone
            return ((squared - along.square() / power) / (power + 2 * along + squared)).nan_to_num(0.0)

        best = torch.stack([distance(scale) for scale in scales]).argmin(0, keepdim=True)
        scale = torch.stack(scales).take_along_dim(best, 0)[0]
        steps = problem.round(problem.weight, scale, current.zero_point)
        # The centred cosine ignores a wrong gain or offset, so the scale and the bias are fitted afterwards.
        fitted = problem.collect((steps * with_output).sum(2)) / problem.collect(
            (steps * (steps @ covariance)).sum(2)
        )
        scale = problem.adopt(fitted, scale)
        return problem.with_corrected_bias(replace(current, steps=steps, scale=scale))


class _Cosines(Hooks):
    """Sums y·y, y·e and e·e for each layer and candidate: y is the float output, e the rounding's effect."""

    def __init__(
        self,
        network: Network,
        plan: QuantPlan,
        fixed: Collection[str],
        constants: EasyQuantSettings,
        samples: int,
    ) -> None:
        self.sums: dict[ir.Node, Tensor] = {}
        self._network = network
        self._plan = plan
        self._fixed = fixed
        self._ratios = _ratios(constants)
        self._columns_per_sample = constants.columns / samples

    def read(self, node: ir.Node, index: int, tensor: Tensor) -> Tensor:
        group = self._plan.edges.get(Edge(name_of(node), 0))
        if index or not has_weights(node) or group is None or group in self._fixed:
            return tensor
        grid, matrix = self._plan.groups[group], LayerMatrix(node)
        wanted = math.ceil(self._columns_per_sample * len(tensor))
        x = matrix.patches_at(tensor, draw_positions(matrix.positions * len(tensor), wanted))
        weight = matrix.from_weight(self._network.layer_parameters(node)[0]).mT
        y = x @ weight
        bounds = grid.dtype.qmin - grid.zero_point, grid.dtype.qmax - grid.zero_point
        errors = (round_to_grid(x, grid.scale * ratio, *bounds).sub_(x) @ weight for ratio in self._ratios)
        sums = torch.stack(
            [torch.stack([(a * b).sum() for a, b in ((y, y), (y, e), (e, e))]) for e in errors], 1
        )
        self.sums[node] = self.sums.get(node, 0) + sums.double()
        return tensor
