"""A better basis for the channels between two sets of layers, where nothing nonlinear comes between.

There, as in MobileNet's bottlenecks, any invertible T cancels out: (V T⁻¹)(T W) = V W. T first balances the
writers W against the readers V, so that neither magnifies the other's rounding errors. Then it rotates at
random, which spreads each outlying weight over all channels (as in QuaRot, arXiv:2404.00456).
Attention heads and the residual streams of transformers have modules of their own.
"""

import numpy as np
import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.methods.bases import balancing, random_rotation
from qforge.methods.head_rotation import rotate_heads
from qforge.methods.stream_rotation import add_rotating_layers, is_worth_rotating, rotate_constants
from qforge.quant.equalize.added_nodes import Additions
from qforge.quant.equalize.regions import Region
from qforge.quant.equalize.streams import find_streams
from qforge.quant.graph_pass import GraphPass, GraphProblem
from qforge.quant.method import register_method


@register_method("Rotation")
class Rotation(GraphPass):
    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        for region in problem.regions:
            if region.is_linear:
                _rotate(region, problem, self.settings)
        rotate_heads(problem)
        graph = problem.network.model.graph
        streams = [] if problem.keeps_shapes_free else list(filter(is_worth_rotating, find_streams(graph)))
        for stream in streams:
            rotate_constants(stream, problem)
        if (model := problem.rescaled()) is None:
            return None
        additions = Additions(model)
        for stream in streams:
            add_rotating_layers(stream, additions)
        return additions.result()


def _rotate(region: Region, problem: GraphProblem, settings: QuantConfig) -> None:
    """Changes nothing if the weights round better as they are, as sparse ones do."""
    writers = [problem.writer_weights(node)[0].astype(np.float64) for node in region.writers]
    readers = [problem.reader_weights(node)[0].astype(np.float64) for node in region.readers]
    if not (any(map(np.any, writers)) and any(map(np.any, readers))):
        return
    basis = random_rotation(region.channels) @ balancing(_unit(_gram(writers)), _unit(_gram(readers)))
    inverse = np.linalg.inv(basis)
    rotated = [np.tensordot(basis, w, 1) for w in writers], [np.tensordot(inverse.T, v, 1) for v in readers]
    if _product_error(*rotated, settings) < _product_error(writers, readers, settings):
        problem.mix(region, basis)


def _gram(weights: list[np.ndarray]) -> np.ndarray:
    """[channels, channels], from weights that are each [channels, the other side's channels, taps]."""
    rows = np.concatenate([weight.reshape(len(weight), -1) for weight in weights], 1)
    return rows @ rows.T


def _unit(gram: np.ndarray) -> np.ndarray:
    return gram / gram.diagonal().mean()


def _product_error(writers: list[np.ndarray], readers: list[np.ndarray], settings: QuantConfig) -> float:
    """|V W − rounded V · rounded W|², to first order."""
    levels = 2 ** (settings.weight_bits - 1) - 1

    def error(weight: np.ndarray, within_channel: tuple[int, int]) -> np.ndarray:
        peak = np.abs(weight).max(within_channel if settings.per_channel else None, keepdims=True)
        scale = peak.clip(1e-30) / levels
        return weight - (weight / scale).round() * scale

    from_writers = _gram([error(weight, (1, 2)) for weight in writers]) * _gram(readers)
    from_readers = _gram([error(weight, (0, 2)) for weight in readers]) * _gram(writers)
    return float(from_writers.sum() + from_readers.sum())
