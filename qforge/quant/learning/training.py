"""One training iteration on a block. It has static shapes and no host sync, so a CUDA graph can replay it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from qforge.config.schema import QuantConfig
from qforge.core.graph import SENTINEL
from qforge.core.plan import QuantPlan
from qforge.engine.fake_quant import Arithmetic
from qforge.engine.network import Network, Tensors
from qforge.quant.block_method import BlockProblem
from qforge.quant.blocks import Block
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.layerwise.matrix import LayerMatrix
from qforge.quant.learning.parameters import LearnedGrid
from qforge.quant.learning.rounding import Progress, WeightRounding

# The share of the iterations over which the rate warms up. Without that, Adam's first iterations would move
# every weight by the full rate at once.
_RISE = 0.1


@dataclass(frozen=True)
class Batch:
    inputs: Tensors
    targets: Tensors
    float_inputs: Tensors
    """For QDrop; empty otherwise."""


class BlockModel(FakeQuantized):
    """The block as it trains: the plan's structure, with learned weights and grids in place of its own."""

    def __init__(
        self, network: Network, plan: QuantPlan, block: Block, roundings: dict[ir.Node, WeightRounding]
    ) -> None:
        super().__init__(network, plan)
        names = {node.name for node in block.nodes}
        groups = [plan.tensors[name] for name in block.written if name in plan.tensors]
        groups += [group for edge, group in plan.edges.items() if edge.node in names]
        self.block = block
        self.roundings = roundings
        self.grids = {group: LearnedGrid(plan.groups[group], network.device) for group in groups}
        done, beta, strength = torch.tensor([0.0, 2.0, 0.0], device=network.device).unbind()
        self.progress = Progress(done, beta, strength)
        self.drop_probability = 0.0

    def __call__(self, batch: Batch) -> Tensors:
        inputs = batch.inputs | {
            name: self._drop(batch.inputs[name], x) for name, x in batch.float_inputs.items()
        }
        return self._network.run(self.block.nodes, inputs, batch.targets, self)

    def round(self, group: str, tensor: Tensor) -> Tensor:
        rounded = self.grids[group].round(tensor, self.progress.arithmetic)
        return self._drop(rounded, tensor) if self.drop_probability else rounded

    def weights(self, node: ir.Node) -> tuple[Tensor, Tensor] | None:
        rounding = self.roundings.get(node)
        return rounding.layer.weight_and_bias(rounding.soft_steps(self.progress)) if rounding else None

    def _drop(self, rounded: Tensor, exact: Tensor) -> Tensor:
        """QDrop's choice of float or rounded. Random numbers are slow, so each serves eight elements."""
        words = torch.empty(math.ceil(rounded.numel() / 8), dtype=torch.int64, device=rounded.device)
        noise = words.random_(-(2**63), None).view(torch.uint8)
        dropped = (noise.float() < 256 * self.drop_probability).float()
        exact = hardtanh(exact, -SENTINEL, SENTINEL)  # an infinity times its weight of 0 would be NaN
        return torch.lerp(
            rounded, exact, dropped.as_strided(rounded.shape, torch.empty_like(rounded).stride())
        )


class Training:
    def __init__(
        self,
        model: BlockModel,
        kind: type[WeightRounding],
        settings: QuantConfig,
        problem: BlockProblem,
        batch_for: Callable[[int], Batch],
    ) -> None:
        self.model = model
        self._loss = problem.loss
        self._batch_for = batch_for
        self._batch = _map_batch(torch.clone, batch_for(0))
        device = model.progress.done.device
        self._schedule = _schedule(settings).to(device)
        self._position = torch.zeros(1, dtype=torch.long, device=device)
        self.losses = torch.zeros(settings.finetune_epochs, device=device)

        self._groups = _parameter_groups(model, kind, settings, problem)
        self._rates = [torch.tensor(group.peak_rate, device=device) for group in self._groups]
        self._parameters = [tensor.requires_grad_() for group in self._groups for tensor in group.tensors]
        self._initial = [parameter.detach().clone() for parameter in self._parameters]
        self._optimizer = torch.optim.Adam(
            [{"params": g.tensors, "lr": rate} for g, rate in zip(self._groups, self._rates, strict=True)]
            or [{"params": []}],
            eps=1e-16,  # with millions of weights, each one's gradient is far below the default
            fused=True,
            capturable=device.type == "cuda",
        )

    @property
    def trains(self) -> bool:
        return bool(self._parameters)

    def use(self, arithmetic: Arithmetic) -> None:
        self.model.progress.arithmetic = arithmetic

    def load(self, iteration: int) -> None:
        """Copies that iteration's samples into the fixed tensors that `step` reads."""
        for fixed, fresh in zip(
            vars(self._batch).values(), vars(self._batch_for(iteration)).values(), strict=True
        ):
            for name, tensor in fixed.items():
                tensor.copy_(fresh[name])

    def step(self) -> None:
        rise, decay, done, beta, strength = self._schedule.index_select(0, self._position)[0]
        progress = self.model.progress
        progress.done.copy_(done)
        progress.beta.copy_(beta)
        progress.strength.copy_(strength)
        for group, rate in zip(self._groups, self._rates, strict=True):
            torch.mul(decay if group.decays else rise, group.peak_rate, out=rate)
        self._optimizer.zero_grad()
        loss = self._loss(self.model(self._batch), self._batch.targets)
        penalties = (rounding.penalty(progress) for rounding in self.model.roundings.values())
        sum((penalty for penalty in penalties if penalty is not None), loss).backward()
        self._optimizer.step()
        self.losses.index_copy_(0, self._position, loss.detach()[None])
        self._position.add_(1).clamp_(max=len(self.losses) - 1)

    @torch.no_grad()
    def rewind(self, iteration: int) -> None:
        """Forgets all that was learned, in place, and goes to that iteration of the schedule."""
        for parameter, initial in zip(self._parameters, self._initial, strict=True):
            parameter.copy_(initial)
        for state in self._optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        self.losses.zero_()
        self._position.fill_(iteration)

    def fingerprint(self) -> list[Tensor]:
        """The losses so far, and each kind of parameter's averaged gradient."""
        state = self._optimizer.state
        averages = [
            [state[parameter]["exp_avg"].flatten() for parameter in group["params"] if parameter in state]
            for group in self._optimizer.param_groups
        ]
        return [self.losses.clone(), *(torch.cat(parts) for parts in averages if parts)]


def _map_batch(change: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    return Batch(*({name: change(x) for name, x in part.items()} for part in vars(batch).values()))


def _schedule(settings: QuantConfig) -> Tensor:
    """A row for each iteration: the rate's factor without and with cosine decay, then `Progress`'s fields."""
    constants = settings.finetune
    done = torch.arange(settings.finetune_epochs) / settings.finetune_epochs
    annealed = ((done - constants.warmup) / max(1 - constants.warmup, 1e-9)).clamp(min=0)
    beta = constants.beta_start + (constants.beta_end - constants.beta_start) * annealed
    strength = constants.regularization * constants.regularization_growth ** (annealed - 1)
    rise = (done / _RISE + 1 / settings.finetune_epochs).clamp(max=1)
    decay = rise * (1 + torch.cos(math.pi * done)) / 2
    return torch.stack([rise, decay, done, beta, strength * (done >= constants.warmup)], 1)


class _Group(NamedTuple):
    tensors: list[Tensor]
    peak_rate: float
    decays: bool = True


def _parameter_groups(
    model: BlockModel, kind: type[WeightRounding], settings: QuantConfig, problem: BlockProblem
) -> list[_Group]:
    constants, layers = settings.finetune, [rounding.layer for rounding in model.roundings.values()]
    groups = [_Group([layer.bias_shift for layer in layers], constants.bias_rate)]
    for node, rounding in model.roundings.items():
        # A layer that sees few patches for each of its inputs overfits easily, so it learns more slowly.
        matrix = LayerMatrix(node)
        caution = 1 + constants.scarcity_slowdown * matrix.inputs / (matrix.positions * problem.training)
        groups.append(_Group(rounding.layer.trained, rounding.rate() / caution, kind.rate_decays))

    free = problem.free_groups if kind.learns_grids else ()
    grids = {name: grid for name, grid in model.grids.items() if name in free}
    if not model.plan.datapath.snaps:  # Scales are not learned if the hardware allows only certain ones.
        groups.append(_Group([layer.log_gain for layer in layers], constants.weight_scale_rate))
        groups.append(_Group([grid.log_gain for grid in grids.values()], constants.step_rate))
    if kind.learns_zero_points:
        offsets = [grid.offset for name, grid in grids.items() if not model.plan.groups[name].dtype.signed]
        groups.append(_Group(offsets, constants.offset_rate))
    scaled = (group._replace(peak_rate=group.peak_rate * settings.finetune_lr) for group in groups)
    return [group for group in scaled if group.tensors and group.peak_rate]
