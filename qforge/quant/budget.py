"""Divides up `quant.memory_budget_gb`. It looks only at shapes, not at free memory, so builds repeat."""

import math
from collections.abc import Iterable

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.graph import has_weights, shape_of
from qforge.engine.network import Network
from qforge.quant.layerwise.matrix import LayerMatrix

_LIBRARIES = 0.85e9  # bytes that Python, torch, ONNX Runtime and LLVM take
# How many FP32 copies of each are held at once.
_OF_WEIGHTS, _OF_LARGEST_TENSOR, _OF_COVARIANCE, _OF_TRAINED_TENSORS = 6, 7, 5, 3
_BESIDE_A_SAMPLE = 3  # further copies of the largest tensor
_SMALL_OUTPUTS, _MANY_SAMPLES = 64e6, 1024
_LEAST_FOR_A_BATCH = 0.25e9  # smaller batches would save little next to what the libraries take


class MemoryBudget:
    def __init__(self, network: Network, settings: QuantConfig) -> None:
        self._network = network
        self._total = total = settings.memory_budget_gb * 1e9
        layers = [node for node in network.nodes if has_weights(node)]
        held = _LIBRARIES + _OF_WEIGHTS * 4 * sum(math.prod(shape_of(node.inputs[1])) for node in layers)
        matrices = (LayerMatrix(node, settings.solver.max_inputs) for node in layers)
        covariance = 4 * max((each.groups * each.inputs * each.width for each in matrices), default=0)
        batch = network.batch_size * max(self._bytes([name]) for name in network.activations)
        working = _OF_LARGEST_TENSOR * batch + _OF_COVARIANCE * covariance
        # The check against ONNX Runtime and a backward pass each hold all the tensors of one sample.
        whole_sample = self._bytes(network.activations) + _BESIDE_A_SAMPLE * batch
        working = working if network.device.type == "cpu" else batch
        self.least = held + max(working, whole_sample)
        """The bytes that a build takes with every cache on disk."""
        spare = max(0, total - held - working)
        wanted = _SMALL_OUTPUTS + _MANY_SAMPLES * self._bytes(network.outputs)
        self.for_outputs = int(min(wanted, total / 8, max(0, total - self.least) / 2))
        """For the float model's outputs, which the judge keeps so as not to compute them again."""
        self.for_caches = int(min(total / 2, spare - self.for_outputs))
        self._for_a_batch = max(total - held - self.for_outputs - self.for_caches, _LEAST_FOR_A_BATCH)

    def note_if_exceeded(self) -> None:
        if self.least > self._total:
            events.note(
                f"This model needs about {self.least / 1e9:.1f} GB, which is over quant.memory_budget_gb, "
                "even with every cached activation on disk."
            )

    def samples_holding(self, tensors: Iterable[str]) -> int:
        """How many samples fit on the host while all these tensors are held, with their gradients."""
        return max(1, int(self._for_a_batch / (_OF_TRAINED_TENSORS * self._bytes(tensors) or 1)))

    def _bytes(self, tensors: Iterable[str]) -> int:
        return 4 * sum(math.prod(shape_of(self._network.activations[name])) for name in tensors)
