"""Goes through the network block by block: solves each layer, trains the block, then runs it for the next."""

import math
from collections import defaultdict
from functools import partial
from pathlib import Path

import onnx_ir as ir
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import Samples, attribute, input_specs, name_of
from qforge.core.messages import counted
from qforge.engine.cache import Storage
from qforge.engine.identity import NetworkIdentity
from qforge.engine.network import Network, Tensors
from qforge.quant.annotate import Annotation
from qforge.quant.block_method import BlockMethod, BlockProblem, try_on_block
from qforge.quant.block_runner import BlockRunner, Boundary
from qforge.quant.blocks import Block, find_blocks
from qforge.quant.budget import MemoryBudget
from qforge.quant.checkpoint import Checkpoint
from qforge.quant.crops import WithCrops
from qforge.quant.layerwise.fit import LayerFitter
from qforge.quant.layerwise.method import LayerMethod
from qforge.quant.learning.fisher import channel_importance
from qforge.quant.learning.loop import Learning
from qforge.quant.learning.loss import BlockLoss, Loss
from qforge.quant.learning.rounding import WeightRounding
from qforge.quant.method import MethodsIdentity, chosen_methods, learns
from qforge.quant.probing import ALL_OUTPUTS, OutputWeights, Probe
from qforge.quant.ranges import unclipped_groups
from qforge.quant.weights import settle_bias


def _layer_methods(settings: QuantConfig) -> list[LayerMethod]:
    methods = chosen_methods(settings, LayerMethod)
    first = max((index for index, method in enumerate(methods) if method.starts_afresh), default=0)
    return [method(settings) for method in methods[first:]]


def _block_methods(settings: QuantConfig) -> list[BlockMethod]:
    """A weight rounding is skipped if a subclass of it is chosen too, as BRECQ is of AdaRound."""
    methods, chosen = [], [method for method in chosen_methods(settings) if method.fits_blocks]
    for method in chosen:
        if not issubclass(method, WeightRounding):
            methods.append(method(settings))
        elif fuller := [other for other in chosen if method in other.__mro__[1:]]:
            events.note(f"{method.name} is part of {fuller[-1].name}, so it does not run by itself.")
        else:
            methods.append(Learning(settings, method))
    return methods


def _sharing_weights(annotation: Annotation) -> list[list[ir.Node]]:
    """The sets of layers that read one weight, as an RNN's time steps do. Equal codes are stored once."""
    readers = defaultdict(list)
    for node, dtype in annotation.weight_types.items():
        readers[node.inputs[1], node.op_type, attribute(node, "group", 1), dtype].append(node)
    return [layers for layers in readers.values() if len(layers) > 1]


class Reconstruction:
    def __init__(
        self,
        network: Network,
        annotation: Annotation,
        settings: QuantConfig,
        seed: int,
        weights: OutputWeights = ALL_OUTPUTS,
    ) -> None:
        self._network = network
        self._weights = weights
        self._kept: dict[str, list[bool]] = defaultdict(list)
        self._annotation = annotation
        self._settings = settings
        self._seed = seed
        self._layer_methods = _layer_methods(settings)
        self._block_methods = _block_methods(settings) if learns(settings) else []
        self._loss = (chosen_methods(settings, Loss) or [Loss])[-1]
        self._unclipped = unclipped_groups(network.model.graph, annotation)

    def run(self, samples: Samples, work_folder: Path) -> None:
        """Improves the plan in place. With no method to run it touches neither the samples nor the disk."""
        network, settings = self._network, self._settings
        shared = _sharing_weights(self._annotation)
        self._alone = self._annotation.weight_types.keys() - {node for layers in shared for node in layers}
        blocks = find_blocks(network.nodes, network.outputs, settings.finetune_block_size)
        while blocks and not self._quantized_layers(blocks[-1]):
            blocks.pop()
        if not ((blocks or shared) and (self._layer_methods or self._block_methods)):
            return
        budget = MemoryBudget(network, settings)
        storage = Storage(network.device, budget.for_caches, work_folder)
        views = WithCrops(samples, input_specs(network.model), settings.crops, self._seed)
        self._runner = BlockRunner(network, self._annotation.plan, storage, len(views))
        # Learning is judged against the solver's answer on the held-out samples. The solver must not be
        # fitted to them either, or the comparison would favour it.
        held_out = min(math.ceil(len(samples) * settings.finetune.holdout), len(samples) - 1)
        self._training = (len(samples) - held_out * bool(self._block_methods)) * views.views
        self._fitter = LayerFitter(self._runner, self._layer_methods, settings, self._seed, self._training)
        for layers in shared if self._layer_methods else ():
            network.retrying(partial(self._fitter.fit_shared, layers, views))

        # Only block methods need a block's inputs kept, so without them each layer can be a block of its own.
        if not self._block_methods:
            blocks = [part for block in blocks for part in block.by_layer()]
        plan, methods = self._annotation.plan, MethodsIdentity(settings)
        checkpoint = Checkpoint(
            plan, NetworkIdentity(network), samples, settings, self._seed, methods, self._weights
        )
        if checkpoint.finished:
            events.note(f"Resuming: {checkpoint.finished} of {len(blocks)} blocks are in the checkpoint.")
        if checkpoint.finished < len(blocks):
            self._walk(blocks, views, checkpoint)
        else:
            for number in range(len(blocks)):
                checkpoint.restore(number)
        # A layer's input scale may have changed in another block, and the bias's scale depends on it.
        for node in self._annotation.weight_types:
            plan.weights[name_of(node)] = settle_bias(node, plan.weights[name_of(node)], plan, settings)

    def _walk(self, blocks: list[Block], samples: Samples, checkpoint: Checkpoint) -> None:
        network = self._network
        self._importance: Tensors = {}
        if self._block_methods and self._settings.finetune.fisher:
            probe = Probe(network, samples, self._settings, self._weights)
            outputs = [name for block in blocks for name in block.outputs]
            self._importance = network.retrying(lambda: channel_importance(probe, outputs))

        boundary = network.retrying(lambda: self._runner.start(samples))
        with events.progress("Fitting layers", len(self._alone)) as advance:
            for number, block in enumerate(blocks):
                if number < checkpoint.finished:
                    checkpoint.restore(number)
                    boundary = self._run_fitted_block(block, boundary)
                else:
                    with checkpoint.recording(number):
                        boundary = self._fit_block(block, boundary)
                advance(len(self._quantized_layers(block)))
        for name, kept in self._kept.items():
            events.note(f"{name} improved {sum(kept)} of {counted(len(kept), 'block')}. See details.log.")

    def _run_fitted_block(self, block: Block, before: Boundary) -> Boundary:
        """Runs a block that a checkpoint restored, exactly as `_fit_block` would, to get the same bits."""
        runner, floats = self._runner, before.float
        for part in block.by_layer() if self._layer_methods and self._quantized_layers(block) else [block]:
            floats = runner.retrying(partial(runner.advance_float, part, floats))
        return Boundary(floats, runner.retrying(lambda: runner.advance_quantized(block, before.quantized)))

    def _fit_block(self, block: Block, before: Boundary) -> Boundary:
        runner, retrying = self._runner, self._runner.retrying
        ideals = {node: self._network.layer_parameters(node)[0] for node in self._quantized_layers(block)}
        as_a_whole = bool(self._block_methods and ideals)
        if self._layer_methods and ideals:
            after = before
            *leading, last = block.by_layer()
            for part in leading:
                after = self._fit_layer(part, after, ideals)
            after = self._fit_layer(last, after, ideals, quantized=not as_a_whole)
            if not as_a_whole:
                return after
            targets = after.float
        else:
            targets = retrying(lambda: runner.advance_float(block, before.float))
        if as_a_whole:
            loss = retrying(
                partial(BlockLoss, self._loss, self._settings, runner, block, targets, self._importance)
            )
            free = self._free_groups(block)
            problem = BlockProblem(runner, block, before, targets, ideals, free, loss, self._training)
            for method in self._block_methods:
                self._kept[method.name].append(try_on_block(method, problem, self._seed))
        return Boundary(targets, retrying(lambda: runner.advance_quantized(block, before.quantized)))

    def _fit_layer(
        self, part: Block, before: Boundary, ideals: dict[ir.Node, Tensor], quantized: bool = True
    ) -> Boundary:
        runner, retrying = self._runner, self._runner.retrying
        if part.nodes[0] in ideals:
            floats, ideals[part.nodes[0]] = retrying(lambda: self._fitter.fit(part, before))
        else:
            floats = retrying(lambda: runner.advance_float(part, before.float))
        return Boundary(
            floats,
            retrying(lambda: runner.advance_quantized(part, before.quantized)) if quantized else {},
        )

    def _quantized_layers(self, block: Block) -> list[ir.Node]:
        return [node for node in block.layers if node in self._alone]

    def _free_groups(self, block: Block) -> set[str]:
        """The groups whose grids this block may change: those for which it computes every value."""
        plan, names, written = self._annotation.plan, {node.name for node in block.nodes}, set(block.written)
        free = {
            group
            for group, sources in self._annotation.sources.items()
            if all(name_of(source) in written for source in sources) and group in plan.tensors.values()
        }
        requantized = {group for edge, group in plan.edges.items() if edge.node in names}
        requantized -= {
            *plan.tensors.values(),
            *(g for edge, g in plan.edges.items() if edge.node not in names),
        }
        return (free | requantized) - self._unclipped
