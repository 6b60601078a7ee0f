"""Compares the torch network with ONNX Runtime, node by node, before anything is built on it."""

import math

import numpy as np
import torch
from torch import Tensor

from qforge import reuse
from qforge.core.errors import CheckFailed, UserError
from qforge.core.graph import Sample, shape_of
from qforge.engine.identity import NetworkIdentity
from qforge.engine.network import Hooks, Network
from qforge.frontend.reference import ReferenceSession

_TOLERANCE = 1e-3  # relative error: far above FP32 reordering, far below any wrong definition
_TIED_SHARE = 0.01  # ArgMax and TopK may break ties another way


def verify(network: Network, samples: list[Sample], memory_budget_gb: float = math.inf) -> None:
    """Runs the samples as one batch in torch and one by one in ONNX Runtime, which also tests batching.

    All their tensors are held at once. A network that runs one sample at a time gets only those that fit.
    """
    if network.batch_size == 1:
        each = 4 * sum(math.prod(shape_of(value)) for value in network.activations.values())
        samples = samples[: int(max(1, min(len(samples), memory_budget_gb * 1e9 / 2 / each)))]
    cache = reuse.cache()
    passed = cache.key("verified", NetworkIdentity(network), samples)
    if samples and not cache.load(passed):
        _compare(network, samples)
        cache.save(passed, reuse.Entry())


def _compare(network: Network, samples: list[Sample]) -> None:
    produced = [name for name, value in network.activations.items() if value.producer() is not None]
    session = ReferenceSession(network.model, produced)
    expected = [session.run(sample) for sample in samples]
    batch = {name: torch.from_numpy(np.stack([sample[name] for sample in samples])) for name in samples[0]}
    with torch.no_grad():
        network.forward(
            {name: x.to(network.device) for name, x in batch.items()}, _Compare(network, expected)
        )


class _Compare(Hooks):
    """Continues from ONNX Runtime's value of each tensor, so that only a faulty node differs."""

    def __init__(self, network: Network, expected: list[Sample]) -> None:
        self._network = network
        self._expected = expected

    def write(self, name: str, tensor: Tensor) -> Tensor:
        node = self._network.activations[name].producer()
        if node is None:
            return tensor
        theirs = torch.from_numpy(np.stack([sample.pop(name) for sample in self._expected])).to(tensor.device)
        where = f"Node {node.name!r} ({node.op_type})"
        if tensor.shape != theirs.shape:
            difference = f"shape {list(tensor.shape[1:])} against {list(theirs.shape[1:])}"
        elif not theirs.is_floating_point():
            share = float((tensor != theirs).float().mean())
            difference = f"{share:.0%} of the values" if share > _TIED_SHARE else ""
        elif float((tensor - theirs).float().norm()) < _TOLERANCE * float(theirs.float().norm()) < math.inf:
            difference = ""  # the usual case, in a third of the time
        elif theirs.isnan().any():
            raise UserError(f"{where} gives NaN on the first calibration samples, in ONNX Runtime too.")
        else:
            finite = theirs.float().nan_to_num(posinf=0, neginf=0)
            error = float(torch.where(tensor == theirs, 0, tensor - theirs).float().norm())
            allowed = _TOLERANCE * float(finite.norm()) + 1e-6 * theirs.numel() ** 0.5
            difference = "" if error <= allowed else f"an error of {error:.3g} where {allowed:.3g} is allowed"
        if difference:
            raise CheckFailed(f"{where} differs between torch and ONNX Runtime: {difference}.")
        return theirs
