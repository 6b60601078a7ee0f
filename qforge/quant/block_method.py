"""The hook for methods that fit a whole block, and the check that keeps or drops a method's answer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import name_of
from qforge.core.plan import QuantPlan
from qforge.engine.network import Tensors
from qforge.quant.block_runner import BlockRunner, Boundary, Caches, load
from qforge.quant.blocks import Block
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.learning.loss import BlockLoss
from qforge.quant.method import Method
from qforge.quant.seeds import seeded
from qforge.quant.weights import settle_bias, snap_grids


@dataclass(frozen=True)
class BlockProblem:
    runner: BlockRunner
    block: Block
    before: Boundary
    targets: Caches
    """The float model's tensors after the block."""
    ideals: dict[ir.Node, Tensor]
    """For each quantized layer, the unrounded weights that its codes approximate."""
    free_groups: set[str]
    """The groups whose grids may still change."""
    loss: BlockLoss
    training: int
    """A method may train on this many samples, counted from the first. The rest are held out to judge it."""

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def layers(self) -> list[str]:
        return [name_of(node) for node in self.ideals]

    def draft(self) -> QuantPlan:
        """A copy of the plan so far, in which `weights[layer]` and `groups[free group]` may be replaced."""
        plan = self.runner.plan
        return replace(plan, groups=dict(plan.groups), weights=dict(plan.weights))

    def outputs(self, plan: QuantPlan, held_out: bool = False) -> Iterator[tuple[Tensors, Tensors]]:
        """For each batch of the training samples, the block's outputs under `plan` and in the float model."""
        network, block, names = self.runner.network, self.block, self.loss.outputs
        hooks = FakeQuantized(network, plan)
        start, stop = (self.training, None) if held_out else (0, self.training)
        for rows in self.runner.batches(block, start, stop):
            inputs = load(self.before.quantized, block.inputs, rows)
            yield network.run(block.nodes, inputs, names, hooks), load(self.targets, names, rows)

    @torch.no_grad()
    def error(self, plan: QuantPlan, held_out: bool = False) -> float:
        """The loss under `plan`, summed over the training samples."""
        return self.runner.retrying(
            lambda: sum(
                self.loss(outputs, targets).item() * len(next(iter(targets.values())))
                for outputs, targets in self.outputs(plan, held_out)
            )
        )


class BlockMethod(Method):
    """Blocks come in execution order, each after the layer methods have fitted its layers."""

    reads = (
        "init crops.* finetune_epochs finetune_block_size finetune.holdout finetune.fisher "
        "finetune.pooled_weight"
    )
    fits_blocks = True

    def fit(self, problem: BlockProblem) -> QuantPlan | None:
        """Returns a changed `problem.draft()`, or None to leave the block as it is."""
        raise NotImplementedError


def try_on_block(method: BlockMethod, problem: BlockProblem, seed: int) -> bool:
    """Takes the method's answer into the plan, and is true, unless held-out samples show it is no better."""
    title, plan = f"{method.name} {problem.name}", problem.runner.plan
    try:
        with seeded(seed, f"{method.name}/{problem.name}"):
            answer = method.fit(problem) if problem.loss.outputs else None
    except FloatingPointError:
        events.detail(f"{title}: rolled back, as training diverged.")
        return False
    if answer is None:
        events.detail(f"{title}: nothing to learn.")
        return False
    answer = _settled(title, answer, problem, method.settings)
    judged = problem.training < problem.runner.samples
    before, after = (problem.error(each, held_out=judged) for each in (plan, answer))
    kept = after < before or (not judged and math.isfinite(after))
    gain = 10 * math.log10(max(before, 1e-30) / max(after, 1e-30)) if math.isfinite(after) else -math.inf
    events.detail(
        f"{title}: {'kept' if kept else 'rolled back'}, {gain:+.2f} dB"
        f" on {'held-out' if judged else 'training'} samples."
    )
    if kept:
        plan.groups.update(answer.groups)
        plan.weights.update(answer.weights)
    return kept


def _settled(title: str, answer: QuantPlan, problem: BlockProblem, settings: QuantConfig) -> QuantPlan:
    """Checks a method's answer, which may be a plug-in's, and rounds it to what the hardware holds."""
    plan, settled = problem.runner.plan, problem.draft()
    grids = {name: grid for name, grid in answer.groups.items() if grid != plan.groups.get(name)}
    layers = {name for name, layer in answer.weights.items() if layer is not plan.weights.get(name)}
    if foreign := sorted((grids.keys() - problem.free_groups) | layers.difference(problem.layers)):
        raise ValueError(f"{title}: {foreign[0]!r} is not among the block's layers and free groups")
    for name, grid in grids.items():
        dtype = plan.groups[name].dtype
        zeros = (0,) if dtype.signed else range(dtype.qmax + 1)
        if not (grid.dtype == dtype and 0 < grid.scale < math.inf and grid.zero_point in zeros):
            raise ValueError(f"{title}: {name!r} must stay a {dtype} grid with a positive scale")
        settled.groups[name] = replace(grid, scale=float(np.float32(grid.scale)))
    if grids:
        snap_grids(settled)
    for node, name in zip(problem.ideals, problem.layers, strict=True):
        layer, dtype = answer.weights[name], plan.weights[name].dtype
        on_grid = np.array_equal(layer.codes, layer.codes.round().clip(dtype.qmin, dtype.qmax))
        if not (on_grid and (layer.scale > 0).all() and np.isfinite([*layer.scale, *layer.bias]).all()):
            raise ValueError(
                f"{title}: steps must be whole and within {dtype}, scales positive, and biases finite"
            )
        codes, scale, bias = layer.codes, layer.scale.astype(np.float32), layer.bias.astype(np.float32)
        layer = replace(layer, codes=codes.astype(dtype.storage, order="C"), scale=scale, bias=bias)
        settled.weights[name] = settle_bias(node, layer, settled, settings)
    return settled
