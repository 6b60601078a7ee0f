"""Methods that rewrite the float graph before any grid is placed, and leave its outputs as they were."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qforge.config.schema import QuantConfig
from qforge.core import events
from qforge.core.errors import CheckFailed
from qforge.core.graph import Samples, name_of
from qforge.core.messages import counted
from qforge.engine.network import Network, Watch
from qforge.quant.equalize.regions import Region, find_regions
from qforge.quant.equalize.rescaler import Rescaler
from qforge.quant.method import Method, chosen_methods

_CHECKED_SAMPLES = 2
_TOLERANCE = 1e-3


class GraphProblem(Rescaler):
    """The float model with its samples, and the means to move scale from layer to layer."""

    def __init__(self, network: Network, samples: Samples, method: str) -> None:
        super().__init__(network.model)
        self.samples = samples
        self.regions = list(find_regions(network.model.graph))
        self._network = network
        self._method = method

    def rescaled(self) -> ir.Model | None:
        """The model after every `divide` and `mix`; None if there was none."""
        events.detail(
            f"{self._method}: changed the channels in {counted(len(self.changed_regions), 'region')}."
        )
        return self.result() if self.changed_regions else None

    def copy(self) -> ir.Model:
        """A model to edit in any other way."""
        return self._network.model.clone()

    @torch.no_grad()
    def measure(self, statistic: Callable[[Tensor], Tensor]) -> dict[Region, np.ndarray]:
        """For each region, `statistic` of every batch of every tensor that its readers read, stacked.

        `statistic` gets the values as [rows, channels].
        """
        read = {
            name_of(value): (region, region.tensors[value])
            for region in self.regions
            for reader in region.readers
            if (value := reader.inputs[0]) is not None
        }

        def run() -> dict[Region, list[Tensor]]:
            results = defaultdict(list)

            def see(name: str, tensor: Tensor) -> None:
                if name in read:
                    region, axis = read[name]
                    results[region].append(statistic(tensor.movedim(axis + 1, -1).flatten(0, -2)))

            for batch in self._network.tracked_batches(self.samples, "Measuring channels"):
                self._network.forward(batch, Watch(see), keep=())
            return results

        measured = self._network.retrying(run) if read else {}
        return {region: torch.stack(parts).cpu().numpy() for region, parts in measured.items()}


class GraphPass(Method):
    def rewrite(self, problem: GraphProblem) -> ir.Model | None:
        """`problem.rescaled()`, an edited `problem.copy()`, or None to leave the model as it is."""
        raise NotImplementedError


def equalize(network: Network, samples: Samples, settings: QuantConfig) -> Network:
    """The network after each of the build's graph passes; itself if they change nothing."""
    for method in chosen_methods(settings, GraphPass):
        if (model := method(settings).rewrite(GraphProblem(network, samples, method.name))) is not None:
            rewritten = Network(model, network.device)
            _check_same_outputs(method.name, network, rewritten, samples)
            network = rewritten
    return network


@torch.no_grad()
def _check_same_outputs(method: str, before: Network, after: Network, samples: Samples) -> None:
    for batch in before.batches(islice(samples, _CHECKED_SAMPLES)):
        expected, actual = before.forward(batch), after.forward(batch)
        for name, tensor in expected.items():
            if not _same(tensor, actual.get(name)):
                raise CheckFailed(f"{method} changed the float model's output {name!r}.")


def _same(expected: Tensor, actual: Tensor | None) -> bool:
    """Skips integer outputs, as a change in the last bit may flip an ArgMax, and the infinities of a mask."""
    if actual is None or actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return True
    finite = expected.isfinite()
    return bool((actual - expected)[finite].norm() <= _TOLERANCE * expected[finite].norm())
