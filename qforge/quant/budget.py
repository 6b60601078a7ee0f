"""Divides up `quant.memory_budget_gb`. It looks only at shapes, not at free memory, so builds repeat."""

import math
from collections.abc import Iterable

from qforge.config.schema import QuantConfig
from qforge.core.graph import has_weights, shape_of
from qforge.engine.network import Network
from qforge.quant.layerwise.matrix import LayerMatrix

_LIBRARIES = 0.7e9  # bytes that Python, torch, ONNX Runtime and LLVM take
# How many FP32 copies of each are held at once.
_OF_WEIGHTS, _OF_LARGEST_TENSOR, _OF_COVARIANCE, _OF_TRAINED_TENSORS = 6, 8, 5, 3
_LEAST_FOR_A_BATCH = 0.25e9  # smaller batches would save little next to what the libraries take


class MemoryBudget:
    def __init__(self, network: Network, settings: QuantConfig) -> None:
        self._network, total = network, settings.memory_budget_gb * 1e9
        layers = [node for node in network.nodes if has_weights(node)]
        held = _LIBRARIES + _OF_WEIGHTS * 4 * sum(math.prod(shape_of(node.inputs[1])) for node in layers)
        matrices = (LayerMatrix(node, settings.solver.max_inputs) for node in layers)
        covariance = 4 * max((each.groups * each.inputs * each.width for each in matrices), default=0)
        batch = network.batch_size * max(self._bytes([name]) for name in network.activations)
        working = _OF_LARGEST_TENSOR * batch + _OF_COVARIANCE * covariance
        self.least = held + (working if network.device.type == "cpu" else batch)
        """The bytes that a build takes with every cache on disk."""
        self.for_caches = int(max(0, min(total / 2, total - self.least)))
        self._for_a_batch = max(total - held - self.for_caches, _LEAST_FOR_A_BATCH)

    def samples_holding(self, tensors: Iterable[str]) -> int:
        """How many samples fit on the host while all these tensors are held, with their gradients."""
        return max(1, int(self._for_a_batch / (_OF_TRAINED_TENSORS * self._bytes(tensors) or 1)))

    def _bytes(self, tensors: Iterable[str]) -> int:
        return 4 * sum(math.prod(shape_of(self._network.activations[name])) for name in tensors)
