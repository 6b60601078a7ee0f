"""How much each channel of a tensor matters to the model's outputs, for weighting a block's error."""

from collections.abc import Collection

import torch
from torch import Tensor

from qforge.core.graph import Samples
from qforge.core.operands import is_float
from qforge.engine.network import Network, Tensors, Watch
from qforge.quant.learning.loss import channel_dimension


def channel_importance(network: Network, samples: Samples, names: Collection[str]) -> Tensors:
    """The diagonal of the Fisher information of Gaussian outputs, averaged for each channel, with mean 1.

    An ONNX graph has no task loss, so gradients come from random directions in the outputs. That takes
    one backward pass for all blocks together, where BRECQ's own recipe takes one for each.
    """
    names = [name for name in names if is_float(network.activations[name])]
    totals: Tensors = {}
    for batch in network.tracked_batches(samples, "Fisher information"):
        tensors = network.forward(
            batch,
            Watch(lambda name, x: name in names and x.requires_grad_()),
            keep={*names, *network.outputs},
        )
        outputs = [tensors[name] for name in network.outputs if tensors[name].requires_grad]
        probe = sum((output * torch.randn(output.shape).to(output.device)).sum() for output in outputs)
        if isinstance(probe, Tensor):
            gradients = torch.autograd.grad(probe, [tensors[name] for name in names], materialize_grads=True)
            for name, gradient in zip(names, gradients, strict=True):
                others = [n for n in range(gradient.ndim) if n != channel_dimension(network, name)]
                totals[name] = totals.get(name, 0) + gradient.square().sum(others, keepdim=True)
    return {name: total / total.mean() for name, total in totals.items() if total.mean() > 0}
