"""Streaming models: the state outputs of one time step are the state inputs of the next."""

from collections.abc import Collection, Iterator, Mapping
from itertools import islice

import numpy as np
import torch

from qforge.core import events
from qforge.core.graph import Sample, input_specs
from qforge.data import SampleSet
from qforge.engine.network import FLOAT, Hooks, Network

_SIDE_BY_SIDE = 32


@torch.no_grad()
def roll(
    network: Network,
    samples: SampleSet,
    state_pairs: Mapping[str, str],
    hooks: Hooks = FLOAT,
    keep: Collection[str] = (),
) -> Iterator[tuple[Sample, Sample]]:
    """For each time step, the state that it was fed and its outputs with `keep`. States start at zero."""
    specs = [spec for spec in input_specs(network.model) if spec.name in state_pairs.values()]
    zeros = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs}
    remaining, keep = iter(samples.sequences()), dict.fromkeys([*network.outputs, *keep])
    # One step is too little work for a call, so several sequences advance together.
    while sequences := list(islice(remaining, min(network.batch_size, _SIDE_BY_SIDE))):
        states = [zeros] * len(sequences)
        steps: list[list[tuple[Sample, Sample]]] = [[] for _ in sequences]
        for time in range(max(map(len, sequences))):
            running = [number for number, sequence in enumerate(sequences) if time < len(sequence)]
            [batch] = network.batches([sequences[number][time] | states[number] for number in running])
            results = {name: y.cpu().numpy() for name, y in network.forward(batch, hooks, keep).items()}
            for row, number in enumerate(running):
                outputs = {name: rows[row, ...] for name, rows in results.items()}
                steps[number].append((states[number], outputs))
                states[number] = {fed: outputs[output] for output, fed in state_pairs.items()}
        for sequence in steps:
            yield from sequence


class WithState:
    """The samples of a streaming model, each with the state that the float model had reached by then."""

    def __init__(self, network: Network, samples: SampleSet, state_pairs: Mapping[str, str]) -> None:
        self._samples = samples
        self._states: list[Sample] = []
        with events.progress("Computing the states", len(samples)) as advance:
            for state, _ in roll(network, samples, state_pairs):
                self._states.append(state)
                advance(1)

    def __len__(self) -> int:
        return len(self._states)

    def __iter__(self) -> Iterator[Sample]:
        return (step | state for step, state in zip(self._samples, self._states, strict=True))
