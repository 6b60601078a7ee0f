"""Fits one layer's weights, from statistics that are gathered while the float model runs that layer."""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.methods import SolverSettings
from qforge.config.schema import QuantConfig
from qforge.core.errors import UserError
from qforge.core.graph import Samples, name_of, npu_outputs, shape_of
from qforge.core.op_traits import ACTIVATIONS, GLOBAL_MEANS
from qforge.core.operands import sole_reader
from qforge.core.walking import reachable
from qforge.engine.compiled import winograd
from qforge.engine.network import Tensors
from qforge.quant.block_runner import BlockRunner, Boundary, Caches, is_signal
from qforge.quant.blocks import Block
from qforge.quant.layerwise.matrix import LayerMatrix, draw_positions
from qforge.quant.layerwise.method import LayerMethod, LayerProblem, Rounding
from qforge.quant.layerwise.shifts import ShiftedProducts
from qforge.quant.layerwise.statistics import Accumulator, Statistics
from qforge.quant.seeds import seeded
from qforge.quant.weights import least_scale, settle_bias, snap_scale

_CHUNK_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 27}  # elements of unfolded patches held at a time
_WIDE = 1024  # from this many inputs on, `ShiftedProducts` can be quicker than sampling patches
_PAIRS_OF_TAPS = 45  # of a 3×3 kernel, whose covariance has a submatrix for each pair
_USUAL_SHARE = 0.8  # a sample's usual error is the one that this share of its tokens stay below
_FAR_ABOVE = 2  # a token's error is corrected up to this many times the usual one


class LayerFitter:
    def __init__(
        self, runner: BlockRunner, methods: list[LayerMethod], settings: QuantConfig, seed: int, training: int
    ) -> None:
        """Only the first `training` samples are used: the rest judge what is learned afterwards."""
        self._runner = runner
        self._methods = methods
        self._settings = settings
        self._seed = seed
        self._training = training
        ends = [node for value in npu_outputs(runner.network.model.graph) if (node := value.producer())]
        self._unpooled = set(reachable(ends, lambda n: () if n.op_type in GLOBAL_MEANS else n.predecessors()))

    @torch.no_grad()
    def fit(self, block: Block, before: Boundary) -> tuple[Caches, Tensor]:
        """Fits the block's first layer. Returns the float activations after it, and the ideal weights."""
        node, plan, network = block.nodes[0], self._runner.plan, self._runner.network
        layer = plan.weights[name_of(node)]
        matrix, columns = _effort(node, layer.dtype.bits, self._settings.solver)
        weight, bias = network.layer_parameters(node)
        weight = matrix.from_weight(weight)
        with seeded(self._seed, block.name):
            accumulator = Accumulator(matrix, weight, bias, self._shifted(node, matrix, columns))
            after, statistics = self._gather(block, before, matrix, columns, accumulator)
            del accumulator
        rounding = self._solve([node], matrix, weight, bias, statistics)
        return after, matrix.to_weight(rounding.ideal)

    @torch.no_grad()
    def fit_shared(self, layers: list[ir.Node], samples: Samples) -> None:
        """Fits the one weight that these layers read, to all their inputs in the float model."""
        network, bits = self._runner.network, self._runner.plan.weights[name_of(layers[0])].dtype.bits
        matrices = [_effort(node, bits, self._settings.solver)[0] for node in layers]
        matrix, columns = _effort(layers[0], bits, self._settings.solver)
        weight, bias = network.layer_parameters(layers[0])
        weight, no_bias = matrix.from_weight(weight), torch.zeros_like(bias)
        accumulator, first = Accumulator(matrix, weight, no_bias), 0
        with seeded(self._seed, name_of(layers[0])):
            drawn = [
                draw_positions(each.positions * self._training, math.ceil(columns / len(layers)))
                for each in matrices
            ]
        sources = [name_of(node.inputs[0]) for node in layers]
        for batch in network.batches(islice(samples, self._training)):
            tensors = network.forward(batch, keep=sources)
            for number, (source, each) in enumerate(zip(sources, matrices, strict=True)):
                x = tensors[source]
                means = each.mean_patches(x)
                accumulator.add_means(means, matrix.by_group(means @ weight.mT))
                if len(here := _in_batch(drawn[number], each, first, len(x))):
                    patches = each.patches_at(x, here)
                    accumulator.add(patches, matrix.by_group(patches @ weight.mT), number % 2)
            first += len(x)
        self._solve(layers, matrix, weight, no_bias, accumulator.finish(pooled_weight=0))

    def _solve(
        self, layers: list[ir.Node], matrix: LayerMatrix, weight: Tensor, bias: Tensor, statistics: Statistics
    ) -> Rounding:
        """Gives all the layers the same codes. What the methods add to `bias` is added to each one's own."""
        node, plan, network = layers[0], self._runner.plan, self._runner.network
        layer = plan.weights[name_of(node)]
        _require_finite(name_of(node), statistics)

        least = np.max(
            [least_scale(each, plan.weights[name_of(each)], plan, self._settings) for each in layers], 0
        )
        codes, scale, zero_point, least_scales = (
            torch.tensor(array, dtype=torch.float32, device=network.device)
            for array in (layer.codes, layer.scale, layer.zero_point, least)
        )

        def snap(scales: Tensor) -> Tensor:
            if not plan.datapath.snaps:
                return scales
            return scales.new_tensor(snap_scale(node, scales.cpu().numpy(), plan))

        problem = LayerProblem(
            name_of(node),
            layer.dtype,
            matrix,
            weight,
            bias,
            least_scales,
            statistics,
            snap,
            _feeds_activation(node),
        )
        steps = matrix.from_weight(codes) - problem.spread(zero_point)[..., None]
        rounding = Rounding(steps, scale, zero_point, bias, ideal=weight)
        for method in self._methods:
            rounding = method.fit(problem, rounding)
            _check(method, problem, rounding)

        codes = matrix.to_weight(rounding.steps + problem.spread(rounding.zero_point)[..., None])
        layer = replace(
            layer,
            codes=codes.cpu().numpy().astype(layer.dtype.storage, order="C"),
            scale=rounding.scale.cpu().numpy(),
            zero_point=rounding.zero_point.cpu().numpy().astype(layer.dtype.storage),
        )
        for each in layers:
            own = rounding.bias + (network.layer_parameters(each)[1] - bias)
            plan.weights[name_of(each)] = settle_bias(
                each, replace(layer, bias=own.cpu().numpy()), plan, self._settings
            )
        return rounding

    def _shifted(self, node: ir.Node, matrix: LayerMatrix, columns: int) -> ShiftedProducts | None:
        """None if sampling `columns` patches is less work than `ShiftedProducts` on all of them."""
        if not winograd.fits(node) or matrix.slices > 1 or self._training < 2 or matrix.width < _WIDE:
            return None
        if self._runner.network.device.type != "cpu":  # on a GPU, its many launches cost more than it saves
            return None
        shifted, images = ShiftedProducts(node), self._training * shape_of(node.inputs[0])[0]
        sampled = min(columns, matrix.positions * self._training)
        return shifted if shifted.products * images < sampled * _PAIRS_OF_TAPS else None

    def _gather(
        self, block: Block, before: Boundary, matrix: LayerMatrix, columns: int, accumulator: Accumulator
    ) -> tuple[Caches, Statistics]:
        node, runner, constants = block.nodes[0], self._runner, self._settings.solver
        source, output = name_of(node.inputs[0]), name_of(node.outputs[0])
        shortcut = _shortcut(node, before) if constants.correct_shortcut else None
        device, middle = runner.network.device, self._training // 2
        halves = draw_positions(matrix.positions * self._training, columns).tensor_split(2)
        chunk = math.ceil(_CHUNK_ELEMENTS[device.type] / (matrix.groups * matrix.inputs))

        def error_of(x: Tensor, y: Tensor) -> Tensor:
            return y - runner.network.run([node], {source: x}, [output])[output]

        def add_every_patch(x: Tensor, y: Tensor, first: int) -> None:
            error = error_of(x, y)
            for half, own in enumerate((slice(max(middle - first, 0)), slice(max(middle - first, 0), None))):
                if len(x[own]):
                    accumulator.add_images(x[own], error[own], half)

        def add_drawn_patches(x: Tensor, y: Tensor, first: int) -> None:
            for half, own in enumerate(halves):
                here = _in_batch(own, matrix, first, len(x))
                for positions in here.split(chunk) if len(here) else ():
                    accumulator.add(matrix.patches_at(x, positions), matrix.outputs_at(y, positions), half)

        def run(rows: slice) -> Tensors:
            results = runner.run_float(block, before.float, rows, also=(output,))
            if (count := min(rows.stop, self._training) - rows.start) > 0:
                x = runner.fake_quantized.read(node, 0, before.quantized[source][rows])
                y = results[output]
                if shortcut:
                    exact = before.float[shortcut][rows]
                    signal = is_signal(exact, runner.plan.tensor_grid(shortcut))
                    y = y + torch.where(signal, exact - before.quantized[shortcut][rows], 0.0)
                if node.op_type == "FullyConnected" and matrix.positions > 1:
                    y = y - _excess(error_of(x, y))
                accumulator.add_means(matrix.mean_patches(x[:count]), matrix.mean_outputs(y[:count]))
                (add_every_patch if accumulator.shifted else add_drawn_patches)(
                    x[:count], y[:count], rows.start
                )
            return results

        after = runner.advance_float(block, before.float, run)
        pooled_weight = constants.pooled_weight * (matrix.positions > 1)
        return after, accumulator.finish(pooled_weight, is_pooled=node not in self._unpooled)


def _effort(node: ir.Node, bits: int, constants: SolverSettings) -> tuple[LayerMatrix, int]:
    """How to slice the layer, and how many patches to sample. With many bits, rough statistics do as well."""
    quick = bits >= constants.quick_bits
    matrix = LayerMatrix(
        node, min(constants.max_inputs, constants.quick_inputs) if quick else constants.max_inputs
    )
    columns = max(
        constants.min_columns_per_input * matrix.width,
        min(constants.columns, constants.max_columns_per_input * matrix.width),
    )
    return matrix, min(columns, constants.quick_columns) if quick else columns


def _in_batch(drawn: Tensor, matrix: LayerMatrix, first: int, count: int) -> Tensor:
    """The drawn positions that lie in `count` samples from `first` on, counted from the start of those."""
    here = drawn - first * matrix.positions
    return here[(here >= 0) & (here < count * matrix.positions)]


def _excess(error: Tensor) -> Tensor:
    """The part of each token's error that is far above its sample's usual one, and is not to be undone.

    A transformer keeps huge values at a few tokens, and a range may clip them at no cost. Least squares would
    give up all the other tokens to restore them.
    """
    sizes = error.norm(dim=-1, keepdim=True)
    usual = sizes.flatten(1).quantile(_USUAL_SHARE, dim=1).view(-1, *[1] * (error.ndim - 1))
    return error * (1 - _FAR_ABOVE * usual / sizes).clamp(min=0).nan_to_num(0.0)


def _feeds_activation(node: ir.Node) -> bool:
    readers = [*node.successors()]
    readers += [after for reader in readers if reader.op_type == "Add" for after in reader.successors()]
    return any(reader.op_type in ACTIVATIONS for reader in readers)


def _shortcut(node: ir.Node, before: Boundary) -> str | None:
    """The tensor that the layer's output is added to, if known already. The layer can undo its error."""
    output = node.outputs[0]
    add = sole_reader(output)
    if add is None or add.op_type != "Add":
        return None
    other = add.inputs[add.inputs[0] is output]
    return name_of(other) if name_of(other) in before.float and shape_of(other) == shape_of(output) else None


def _require_finite(layer: str, statistics: Statistics) -> None:
    variances = statistics.input_covariance.diagonal(dim1=1, dim2=2), statistics.error_variance
    if not math.isfinite(torch.cat([variance.flatten() for variance in variances]).abs().max()):
        raise UserError(
            f"The values at the node {layer!r} are too large to be squared in FP32. "
            "Check the model's weights, and the calibration data's mean and std."
        )


def _check(method: LayerMethod, problem: LayerProblem, rounding: Rounding) -> None:
    """A faulty method's codes must not wrap around silently when they are cast to integers."""
    lowest, highest = (bound[..., None] for bound in problem.bounds(rounding.zero_point))
    on_grid = torch.equal(rounding.steps.round().clamp(lowest, highest), rounding.steps)
    if not (
        on_grid and (rounding.scale > 0).all() and torch.cat([rounding.scale, rounding.bias]).isfinite().all()
    ):
        raise ValueError(
            f"{type(method).__name__} on {problem.name}: steps must be whole and within {problem.dtype},"
            " scales positive, and biases finite"
        )
