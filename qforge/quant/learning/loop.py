"""The block method that all learned methods share: it trains a weight rounding to match the float outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import channel_axis, name_of
from qforge.core.plan import QuantPlan
from qforge.engine.device import tf32
from qforge.engine.fast_path import accelerated, borrowed_randomness
from qforge.engine.network import Hooks, in_conv_order
from qforge.quant.block_method import BlockMethod, BlockProblem
from qforge.quant.block_runner import load
from qforge.quant.budget import MemoryBudget
from qforge.quant.learning.parameters import LearnedLayer
from qforge.quant.learning.rounding import WeightRounding
from qforge.quant.learning.stiffness import set_stiffness
from qforge.quant.learning.training import Batch, BlockModel, Training

_CURVE_POINTS = 20  # how often a block's training reports its loss; each report waits for the device
_LARGEST_LOG_GAIN = 20
_PROBES = 6
_LEAST_SHARE = 0.1  # of the error. Training removes only a small part of what the rounding adds.


class Learning(BlockMethod):
    def __init__(self, settings: QuantConfig, rounding: type[WeightRounding]) -> None:
        super().__init__(settings)
        self._rounding = rounding
        self.name = rounding.name

    def fit(self, problem: BlockProblem) -> QuantPlan | None:
        if not self._rounding.learns_grids and _rounding_hardly_matters(problem):
            return None
        network, batch_size = (
            problem.runner.network,
            min(self.settings.finetune_batch_size, problem.training),
        )
        if limit := self.settings.finetune.step_positions:
            batch_size = min(batch_size, math.ceil(limit / problem.loss.positions))
        tensors = [*problem.block.inputs, *problem.block.written]
        fitting = MemoryBudget(network, self.settings).samples_holding(tensors)
        if fitting < batch_size and network.device.type == "cpu":
            batch_size = fitting
            events.detail(f"{problem.name} trains on batches of {fitting}, to fit quant.memory_budget_gb.")
        while True:
            try:
                with borrowed_randomness():  # a retry gets the same random numbers
                    return self._train(problem, batch_size)
            except torch.OutOfMemoryError as error:
                failure = error.with_traceback(None)  # the traceback would hold on to the tensors
            if problem.runner.storage.leave_device():
                continue
            if batch_size == 1:
                raise failure
            batch_size //= 2
            network.batch_size = min(network.batch_size, batch_size)
            events.note(f"Out of memory: {problem.name} trains on batches of {batch_size}.")

    def _train(self, problem: BlockProblem, batch_size: int) -> QuantPlan | None:
        constants, iterations = self.settings.finetune, self.settings.finetune_epochs
        training = self.prepare(problem, batch_size)
        if not training.trains:
            return None
        tag = f"{self.name}/{problem.name.strip('/')}"
        with tf32(constants.tf32), events.progress(f"{self.name} {problem.name}", iterations) as advance:
            fast = constants.fast_path and problem.runner.network.device.type == "cuda"
            step = accelerated(training, iterations) if fast else training.step
            for numbers in torch.arange(iterations).chunk(_CURVE_POINTS):
                for number in numbers.tolist():
                    training.load(number)
                    step()
                    advance(1)
                loss = training.losses[numbers].mean().item()
                for curve, value in {"reconstruction": loss, **_curves(training.model)}.items():
                    events.scalar(f"{tag}/{curve}", value, number + 1)
                if not math.isfinite(loss):
                    break
                if numbers[0] < iterations // 2 <= number + 1 and self._is_in_vain(training.model, problem):
                    events.detail(f"{self.name} {problem.name}: stopped halfway, as it was not gaining.")
                    break
        return _hardened(training.model, problem.draft())

    @torch.no_grad()
    def _is_in_vain(self, model: BlockModel, problem: BlockProblem) -> bool:
        """Whether training looks set to end with a larger held-out error than it started with.

        The final error tends to be the geometric mean of the present errors with soft and with hard rounding.
        That is not so while a high rate keeps the weights noisy, so methods whose rate decays never stop
        early.
        """
        runner, names = problem.runner, problem.loss.outputs
        if self._rounding.rate_decays or problem.training == runner.samples:
            return False
        soft = 0.0
        with borrowed_randomness(), tf32(False):
            for rows in runner.batches(problem.block, problem.training):
                inputs, targets = (
                    load(problem.before.quantized, problem.block.inputs, rows),
                    load(problem.targets, names, rows),
                )
                soft += problem.loss(model(Batch(inputs, targets, {})), targets).item() * (
                    rows.stop - rows.start
                )
            start, hard = (
                problem.error(plan, held_out=True)
                for plan in (runner.plan, _hardened(model, problem.draft()))
            )
        return soft * hard > start**2

    def prepare(self, problem: BlockProblem, batch_size: int) -> Training:
        network, plan, block = problem.runner.network, problem.runner.plan, problem.block
        model = BlockModel(network, plan, block, self._roundings(problem, batch_size))
        model.drop_probability = self.settings.finetune.drop_probability * self._rounding.drops_activations

        epochs = math.ceil(self.settings.finetune_epochs / (problem.training // batch_size))
        order = torch.cat([_shuffled_batches(problem.training, batch_size) for _ in range(epochs)])
        order = order.to(network.device)
        mixed = [name for name in block.inputs if model.drop_probability and name in plan.tensors]

        def batch_for(iteration: int) -> Batch:
            rows = order[iteration]
            return Batch(
                load(problem.before.quantized, block.inputs, rows),
                load(problem.targets, problem.loss.outputs, rows),
                load(problem.before.float, mixed, rows),
            )

        if self.settings.finetune.relative_regularization:
            set_stiffness(model, [batch_for(probe % len(order)) for probe in range(_PROBES)], problem.loss)
        return Training(model, self._rounding, self.settings, problem, batch_for)

    @torch.no_grad()
    def _roundings(self, problem: BlockProblem, batch_size: int) -> dict[ir.Node, WeightRounding]:
        runner, ideals = problem.runner, problem.ideals
        first = slice(0, min(problem.training, max(runner.network.batch_size, batch_size)))
        outputs = tuple(name_of(node.outputs[0]) for node in ideals)
        exact = runner.run_float(problem.block, problem.before.float, first, also=outputs)
        # The solver's codes compensate for each other's errors, so training starts close to them. Codes from
        # nearest rounding do not, so it then starts from the float weights.
        leaning = self.settings.finetune.leaning if self.settings.init == "solve" else 1.0
        weights, roundings = sum(ideal.numel() for ideal in ideals.values()), {}
        for (node, ideal), output in zip(ideals.items(), outputs, strict=True):
            spread = _channel_spread(exact[output], node)
            layer = LearnedLayer(runner.plan.weights[name_of(node)], spread, ideal.numel() / weights)
            roundings[node] = self._rounding(self.settings, layer)
            layer.trained = roundings[node].start(layer.steps_towards(ideal, leaning))
        return roundings


@torch.no_grad()
def _rounding_hardly_matters(problem: BlockProblem) -> bool:
    """Whether the weights' rounding makes so little of the held-out error that no better one would show."""
    runner, block = problem.runner, problem.block
    if problem.training == runner.samples:
        return False
    rounded = {node: runner.fake_quantized.weights(node) for node in problem.ideals}
    ideal = {node: (in_conv_order(problem.ideals[node]), pair[1]) for node, pair in rounded.items() if pair}
    noise = 0.0
    for rows in runner.batches(block, problem.training):
        inputs = load(problem.before.quantized, block.inputs, rows)
        both = (
            runner.network.run(block.nodes, inputs, problem.loss.outputs, _Weights(w))
            for w in (rounded, ideal)
        )
        noise += problem.loss(*both).item() * (rows.stop - rows.start)
    return noise < _LEAST_SHARE * problem.error(runner.plan, held_out=True)


class _Weights(Hooks):
    """The float model with other weights."""

    def __init__(self, layers: Mapping[ir.Node, tuple[Tensor, Tensor] | None]) -> None:
        self._layers = layers

    def weights(self, node: ir.Node) -> tuple[Tensor, Tensor] | None:
        return self._layers.get(node)


@torch.no_grad()
def _hardened(model: BlockModel, plan: QuantPlan) -> QuantPlan:
    if _diverged(model):
        raise FloatingPointError
    plan.groups.update({group: grid.result() for group, grid in model.grids.items()})
    for node, rounding in model.roundings.items():
        if not (steps := rounding.hard_steps()).isfinite().all():
            raise FloatingPointError
        plan.weights[name_of(node)] = rounding.layer.result(steps)
    return plan


def _diverged(model: BlockModel) -> bool:
    """Whether any parameter is NaN, or too large for a plan to hold."""
    layers, grids = [rounding.layer for rounding in model.roundings.values()], model.grids.values()
    gains = [layer.log_gain for layer in layers] + [grid.log_gain for grid in grids]
    others = [
        *(t for layer in layers for t in (*layer.trained, layer.bias_shift)),
        *(g.offset for g in grids),
    ]
    return not (
        all((gain.abs() < _LARGEST_LOG_GAIN).all() for gain in gains)
        and all(t.isfinite().all() for t in others)
    )


def _channel_spread(output: Tensor, layer: ir.Node) -> Tensor:
    axis = channel_axis(layer)
    return output.movedim(axis + (axis >= 0), -1).flatten(0, -2).std(0, correction=0)


def _shuffled_batches(samples: int, batch_size: int) -> Tensor:
    return torch.randperm(samples)[: samples - samples % batch_size].view(-1, batch_size)


@torch.no_grad()
def _curves(model: BlockModel) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for rounding in model.roundings.values():
        for curve, value in rounding.curves(model.progress).items():
            totals[curve] += float(value)
    return totals
