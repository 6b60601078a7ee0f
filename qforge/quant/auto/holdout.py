"""The calibration samples that are set aside to judge mixes, and a plan's error on them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from qforge.core.errors import UserError
from qforge.core.graph import Sample, Samples
from qforge.core.plan import QuantPlan
from qforge.engine.network import FLOAT, Hooks, Network
from qforge.quant.fake_quantized import FakeQuantized
from qforge.quant.similarity import Similarity


@dataclass(frozen=True)
class Subset:
    samples: Samples
    mask: list[bool]

    def __len__(self) -> int:
        return sum(self.mask)

    def __iter__(self) -> Iterator[Sample]:
        return compress(self.samples, self.mask)


def split(samples: Samples, share: float, streaming: bool) -> tuple[Subset, Subset]:
    """Those to choose with and those to judge with: spread evenly, or the end of a stream."""
    total = len(samples)
    if total < 2:
        raise UserError("quant=auto needs at least 2 calibration samples, as it judges a mix on unseen ones.")
    count = min(math.ceil(total * share), total - 1)
    places = np.arange(total)
    held = places >= total - count if streaming else np.diff(places * count // total, append=count) > 0
    return Subset(samples, (~held).tolist()), Subset(samples, held.tolist())


@dataclass(frozen=True)
class Fidelity:
    """Each is that of the output that is worst by it."""

    sqnr_db: float
    cosine: float


class Holdout:
    def __init__(self, network: Network, samples: Samples, state_pairs: Mapping[str, str]) -> None:
        self._network, self._state_pairs = network, state_pairs
        runs: list[list[Sample]] = []
        for sample in samples:  # a sequence starts where the state is all zeros; without state, each does
            if not runs or not any(sample[fed].any() for fed in state_pairs.values()):
                runs.append([])
            runs[-1].append(sample)
        self._runs = sorted(runs, key=len, reverse=True)
        self._exact = self._outputs(FLOAT)
        self.energies = {
            name: float(y.double().square().sum()) / len(samples)
            for name, y in self._exact.items()
            if y.is_floating_point()
        }
        """The mean squared length of each float output."""

    def fidelity(self, plan: QuantPlan) -> Fidelity:
        """State outputs count through their effect on the others, and so do indices if there are scores."""
        names = [name for name in self._exact if name not in self._state_pairs] or list(self._exact)
        names = [name for name in names if self.energies.get(name)] or names
        outputs = self._outputs(FakeQuantized(self._network, plan))
        each = [_compare(self._exact[name], outputs[name]) for name in names]
        return Fidelity(min(one.sqnr_db for one in each), min(one.cosine for one in each))

    def _outputs(self, hooks: Hooks) -> dict[str, Tensor]:
        steps = self._network.retrying(lambda: list(self._steps(hooks)))
        return {name: torch.cat([step[name] for step in steps]) for name in self._network.outputs}

    @torch.no_grad()
    def _steps(self, hooks: Hooks) -> Iterator[dict[str, Tensor]]:
        """Runs sequences side by side, each on the state that it has produced itself."""
        network = self._network
        for first in range(0, len(self._runs), network.batch_size):
            runs = self._runs[first : first + network.batch_size]
            state: dict[str, Tensor] = {}
            for time in range(len(runs[0])):
                running = [run[time] for run in runs if time < len(run)]
                [batch] = network.batches(running)
                outputs = network.forward(batch | {n: x[: len(running)] for n, x in state.items()}, hooks)
                state = {fed: outputs[output] for output, fed in self._state_pairs.items()}
                yield {name: y.cpu() for name, y in outputs.items()}


def _compare(exact: Tensor, rounded: Tensor) -> Fidelity:
    similarity = Similarity()
    similarity.add(exact.double().cpu().numpy(), rounded.double().nan_to_num(0, 0, 0).cpu().numpy())
    return Fidelity(similarity.sqnr_db, similarity.cosine)
