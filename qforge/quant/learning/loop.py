"""Trains one block to reproduce its float output, and keeps the result only if it is better."""

import math
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import channel_axis, name_of
from qforge.core.operands import is_float
from qforge.core.plan import QuantPlan
from qforge.engine.device import tf32
from qforge.engine.fast_path import accelerated
from qforge.engine.network import Hooks, Tensors
from qforge.quant.blocks import Block
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.learning.objective import Objective
from qforge.quant.learning.parameters import LearnedLayer, RoundingLayer
from qforge.quant.learning.recipe import Recipe
from qforge.quant.learning.stiffness import set_stiffness
from qforge.quant.learning.training import Batch, BlockModel, Training
from qforge.quant.seeds import seeded
from qforge.quant.streams import Cut, Stream, Streams, load
from qforge.quant.weights import settle_bias

_CURVE_POINTS = 20  # times a block's training stops to report; each waits for the device
_LARGEST_LOG_GAIN = 20
_PROBES = 6


@dataclass(frozen=True)
class BlockTask:
    block: Block
    before: Cut
    targets: Stream
    ideals: dict[ir.Node, Tensor]
    """For each quantized layer, the real weights that its codes stand for."""
    free_groups: set[str]
    """The groups whose grids may still change."""
    importance: Tensors


class BlockLearner:
    def __init__(
        self, streams: Streams, task: BlockTask, settings: QuantConfig, seed: int, training: int
    ) -> None:
        self._streams = streams
        self._task = task
        self._settings = settings
        self._seed = seed
        self._training = training
        self._network = streams.network
        self._outputs = [name for name in task.block.outputs if is_float(self._network.activations[name])]
        self._objective = Objective(
            self._network, self._outputs, task.importance, settings.finetune.pooled_weight
        )

    def learn(self, recipe: Recipe) -> None:
        name, plan = self._task.block.name, self._streams.plan
        try:
            learned = self._train_within_memory(recipe) if self._outputs else None
        except FloatingPointError:
            events.note(f"{recipe.name} {name}: rolled back, as training diverged.")
            return
        if learned is None:
            events.note(f"{recipe.name} {name}: nothing to learn.")
            return
        judged = self._training < self._streams.samples
        before, after = (self._error_of(which, self._training if judged else 0) for which in (plan, learned))
        kept = after < before or (not judged and math.isfinite(after))
        gain = 10 * math.log10(max(before, 1e-30) / max(after, 1e-30)) if math.isfinite(after) else -math.inf
        events.note(
            f"{recipe.name} {name}: {'kept' if kept else 'rolled back'}, {gain:+.2f} dB"
            f" on {'held-out' if judged else 'training'} samples."
        )
        if kept:
            plan.groups.update(learned.groups)
            plan.weights.update(learned.weights)

    def _train_within_memory(self, recipe: Recipe) -> QuantPlan | None:
        batch_size = min(self._settings.finetune_batch_size, self._training)
        if limit := self._settings.finetune.step_positions:
            batch_size = min(batch_size, math.ceil(limit / self._objective.positions))
        while True:
            try:
                with seeded(self._seed, f"{recipe.name}/{self._task.block.name}"):
                    return self._train(recipe, batch_size)
            except torch.OutOfMemoryError as error:
                failure = error.with_traceback(None)  # the traceback would hold on to the tensors
            if self._streams.storage.leave_device():
                continue
            if batch_size == 1:
                raise failure
            batch_size //= 2
            self._network.batch_size = min(self._network.batch_size, batch_size)
            events.note(f"Out of memory: {self._task.block.name} trains on batches of {batch_size}.")

    def _train(self, recipe: Recipe, batch_size: int) -> QuantPlan | None:
        settings, steps = self._settings, self._settings.finetune_epochs
        training = self.prepare(recipe, batch_size)
        if not training.trains:
            return None
        tag = f"{recipe.name}/{self._task.block.name.strip('/')}"
        with (
            tf32(settings.finetune.tf32),
            events.progress(f"{recipe.name} {self._task.block.name}", steps) as advance,
        ):
            fast = settings.finetune.fast_path and self._network.device.type == "cuda"
            step = accelerated(training, steps) if fast else training.step
            for numbers in torch.arange(steps).chunk(_CURVE_POINTS):
                for number in numbers.tolist():
                    training.load(number)
                    step()
                    advance(1)
                loss = training.losses[numbers].mean().item()
                events.scalar(f"{tag}/reconstruction", loss, number + 1)
                if recipe.weights is RoundingLayer:
                    _report_roundings(training.model, tag, number + 1)
                if not math.isfinite(loss):
                    break
        return self._hardened(training.model)

    def prepare(self, recipe: Recipe, batch_size: int) -> Training:
        task, plan, constants = self._task, self._streams.plan, self._settings.finetune
        first = slice(0, min(self._training, max(self._network.batch_size, batch_size)))
        outputs = tuple(name_of(node.outputs[0]) for node in task.ideals)
        with torch.no_grad():
            exact = self._streams.run_float(task.block, task.before.float, first, also=outputs)
        # The solver's codes make up for each other's errors, so stay near them; nearest ones do not.
        leaning = constants.leaning if self._settings.init == "solve" else 1.0
        layers: dict[ir.Node, LearnedLayer] = {
            node: recipe.weights(
                plan.weights[name_of(node)], ideal, _channel_spread(exact[output], node), leaning
            )
            for (node, ideal), output in zip(task.ideals.items(), outputs, strict=True)
        }
        model = BlockModel(self._network, plan, task.block, layers)
        model.drop_probability = constants.drop_probability * recipe.drops

        epochs = math.ceil(self._settings.finetune_epochs / (self._training // batch_size))
        order = torch.cat([_shuffled_batches(self._training, batch_size) for _ in range(epochs)])
        order = order.to(self._network.device)
        mixed = [name for name in task.block.inputs if model.drop_probability and name in plan.tensors]

        def batch_for(step: int) -> Batch:
            rows = order[step]
            return Batch(
                load(task.before.quantized, task.block.inputs, rows),
                load(task.targets, self._outputs, rows),
                load(task.before.float, mixed, rows),
            )

        if constants.relative_regularization:
            set_stiffness(model, [batch_for(step % len(order)) for step in range(_PROBES)], self._objective)
        return Training(
            model, recipe, self._settings,
            free_groups=task.free_groups, samples=self._training, error=self._objective, batch_for=batch_for,
        )  # fmt: skip

    def _run(self, hooks: Hooks, rows: slice) -> Tensors:
        block = self._task.block
        return self._network.run(
            block.nodes, load(self._task.before.quantized, block.inputs, rows), self._outputs, hooks
        )

    @torch.no_grad()
    def _error_of(self, plan: QuantPlan, first_row: int) -> float:
        hooks = FakeQuantized(self._network, plan)
        return self._streams.retrying(
            lambda: sum(
                self._objective(self._run(hooks, rows), load(self._task.targets, self._outputs, rows)).item()
                * (rows.stop - rows.start)
                for rows in self._streams.batches(self._task.block, first_row)
            )
        )

    def _hardened(self, model: BlockModel) -> QuantPlan:
        """A copy of the plan with what was learned."""
        if _diverged(model):
            raise FloatingPointError
        plan = model.plan
        learned = replace(plan, groups=dict(plan.groups), weights=dict(plan.weights))
        learned.groups.update({group: grid.result() for group, grid in model.grids.items()})
        for node, layer in model.layers.items():
            learned.weights[name_of(node)] = settle_bias(node, layer.result(), learned, self._settings)
        return learned


def _diverged(model: BlockModel) -> bool:
    """Whether any parameter is past what a plan can hold. NaN is."""
    layers, grids = model.layers.values(), model.grids.values()
    gains = [layer.log_gain for layer in layers] + [grid.log_gain for grid in grids]
    others = [*(t for layer in layers for t in (layer.latent, layer.bias_shift)), *(g.offset for g in grids)]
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
def _report_roundings(model: BlockModel, tag: str, step: int) -> None:
    layers = [layer for layer in model.layers.values() if isinstance(layer, RoundingLayer)]
    weights = sum(layer.latent.numel() for layer in layers)
    events.scalar(f"{tag}/regularizer", float(sum(layer.penalty(model.annealing) for layer in layers)), step)
    events.scalar(f"{tag}/undecided", float(sum(layer.undecided() for layer in layers)) / weights, step)
