"""How much each channel of a tensor matters to the model's outputs, for weighting a block's error."""

from collections.abc import Collection

from torch import Tensor

from qforge.core.operands import is_float
from qforge.engine.network import Tensors
from qforge.quant.learning.loss import channel_dimension
from qforge.quant.probing import Probe

_SAMPLES = 32


def channel_importance(probe: Probe, names: Collection[str]) -> Tensors:
    """The diagonal of the outputs' Fisher information, summed for each channel.

    One backward pass serves all blocks, where BRECQ's own recipe takes one for each.
    """
    network = probe.network
    axes = {name: channel_dimension(network, name) for name in names if is_float(network.activations[name])}
    totals: Tensors = {}

    def see(name: str, _: Tensor, gradient: Tensor) -> None:
        others = [axis for axis in range(gradient.ndim) if axis != axes[name]]
        totals[name] = totals.get(name, 0) + gradient.square().sum(others, keepdim=True)

    probe.show(axes, see, _SAMPLES)
    return {name: total for name, total in totals.items() if total.isfinite().all() and total.any()}
