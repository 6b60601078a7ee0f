"""Models with state: each step's state outputs are the next step's state inputs."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from qforge.core import events
from qforge.core.graph import Sample, input_specs
from qforge.data import SampleSet
from qforge.engine.network import FLOAT, Hooks, Network


@torch.no_grad()
def roll(
    network: Network, samples: SampleSet, state_pairs: Mapping[str, str], hooks: Hooks = FLOAT
) -> Iterator[tuple[Sample, Sample]]:
    """For each step, the state that it was fed and its outputs. Every sequence starts from zeros."""
    specs = [spec for spec in input_specs(network.model) if spec.name in state_pairs.values()]
    for sequence in samples.sequences():
        state = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs}
        for step in sequence:
            [batch] = network.batches([step | state])
            outputs = {
                name: tensor[0].cpu().numpy() for name, tensor in network.forward(batch, hooks).items()
            }
            yield state, outputs
            state = {fed: outputs[output] for output, fed in state_pairs.items()}


class WithState:
    """The samples of a streaming model, each with the state that the float model had reached by then."""

    def __init__(self, network: Network, samples: SampleSet, state_pairs: Mapping[str, str]) -> None:
        self._samples = samples
        self._states: list[Sample] = []
        with events.progress("Rolling the state", len(samples)) as advance:
            for state, _ in roll(network, samples, state_pairs):
                self._states.append(state)
                advance(1)

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator[Sample]:
        return (step | state for step, state in zip(self._samples, self._states, strict=True))
