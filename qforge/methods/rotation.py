"""A better basis for the channels between two sets of layers, where nothing nonlinear comes between.

There, as in MobileNet's bottlenecks, any invertible T cancels out: (V T⁻¹)(T W) = V W. T first balances the
writers W against the readers V, so that neither magnifies the other's rounding errors. Then it rotates at
random, which spreads each outlying weight over all channels (as in QuaRot, arXiv:2404.00456).
"""

import numpy as np
import onnx_ir as ir

from qforge.config.schema import QuantConfig
from qforge.quant.equalize.regions import Region
from qforge.quant.graph_pass import GraphPass, GraphProblem
from qforge.quant.method import register_method

_DAMPING = 1e-3  # of the mean eigenvalue. It bounds how far T stretches a direction that one side ignores


@register_method("Rotation")
class Rotation(GraphPass):
    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        for region in problem.regions:
            if region.is_linear:
                _rotate(region, problem, self.settings)
        return problem.rescaled()


def _rotate(region: Region, problem: GraphProblem, settings: QuantConfig) -> None:
    """Changes nothing if the weights round better as they are, as sparse ones do."""
    writers = [problem.writer_weights(node)[0].astype(np.float64) for node in region.writers]
    readers = [problem.reader_weights(node)[0].astype(np.float64) for node in region.readers]
    if not (any(map(np.any, writers)) and any(map(np.any, readers))):
        return
    basis = _random_rotation(region.channels) @ _balancing(_damped(_gram(writers)), _damped(_gram(readers)))
    inverse = np.linalg.inv(basis)
    rotated = [np.tensordot(basis, w, 1) for w in writers], [np.tensordot(inverse.T, v, 1) for v in readers]
    if _product_error(*rotated, settings) < _product_error(writers, readers, settings):
        problem.mix(region, basis)


def _gram(weights: list[np.ndarray]) -> np.ndarray:
    """[channels, channels], from weights that are each [channels, the other side's channels, taps]."""
    rows = np.concatenate([weight.reshape(len(weight), -1) for weight in weights], 1)
    return rows @ rows.T


def _damped(gram: np.ndarray) -> np.ndarray:
    return gram / gram.diagonal().mean() + _DAMPING * np.eye(len(gram))


def _balancing(made: np.ndarray, read: np.ndarray) -> np.ndarray:
    """The symmetric T for which T·made·T equals T⁻¹·read·T⁻¹."""
    root, inverse_root = _power(made, 0.5), _power(made, -0.5)
    return _power(inverse_root @ _power(root @ read @ root, 0.5) @ inverse_root, 0.5)


def _power(symmetric: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(symmetric)
    return (vectors * values**exponent) @ vectors.T


def _random_rotation(size: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(size).normal(size=(size, size))).Q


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
