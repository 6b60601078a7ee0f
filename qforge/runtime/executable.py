"""A compiled model: instructions for each group of shapes and each batch size, and how a request is run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qforge.core.graph import Sample, TensorSpec
from qforge.runtime.instructions import Schedule
from qforge.runtime.machine import Machine
from qforge.runtime.program import Program
from qforge.runtime.simulator import finish, stored_inputs


@dataclass(frozen=True)
class Variant:
    batch: int
    """How many samples it takes at once. Each input and output holds theirs one after another."""
    program: Program
    schedule: Schedule
    latency_ms: float
    """An estimate, for the whole batch."""

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.program, self.schedule)

    def feeds_for(self, samples: Sequence[Sample]) -> Sample:
        """A batch that is not full repeats its samples."""
        if self.batch == 1:
            return samples[0]
        full = [samples[index % len(samples)] for index in range(self.batch)]
        specs = [port.spec for port in self.program.inputs]
        return {spec.name: np.stack([each[spec.name] for each in full]).reshape(spec.shape) for spec in specs}

    def run(self, feeds: Sample) -> Sample:
        """The float model's outputs. No processors."""
        return finish(
            self.program, self.machine.compute(self.program.ends, stored_inputs(self.program, feeds))
        )


@dataclass(frozen=True)
class ShapeGroup:
    program: Program
    """The integer graph for one sample, which is a tensor of the model's own shape for each input."""
    variants: list[Variant]
    """From the smallest batch to the largest."""

    @property
    def largest_batch(self) -> int:
        return self.variants[-1].batch

    def run(self, samples: Sequence[Sample]) -> list[Sample]:
        """Samples and results are in their `Port.outer` form. The largest batch that fits is run first."""
        inputs, outputs = self.program.inputs, self.program.outputs
        results: list[Sample] = []
        while remaining := len(samples) - len(results):
            fitting = [variant for variant in self.variants if variant.batch <= remaining]
            variant = fitting[-1] if fitting else self.variants[0]
            chunk = [
                {port.spec.name: port.process(np.asarray(sample[port.spec.name])) for port in inputs}
                for sample in samples[len(results) : len(results) + variant.batch]
            ]
            joined = variant.run(variant.feeds_for(chunk))
            if variant.batch == 1:
                results.append(joined)
            else:
                stacks = {
                    p.spec.name: joined[p.spec.name].reshape(variant.batch, *p.spec.shape) for p in outputs
                }
                results += [
                    {name: stack[i, ...] for name, stack in stacks.items()} for i in range(len(chunk))
                ]
        return [{port.spec.name: port.process(each[port.spec.name]) for port in outputs} for each in results]


@dataclass(frozen=True)
class Executable:
    hardware: str
    """The name of the NPU that it was scheduled for."""
    groups: list[ShapeGroup]
    """The model's main shapes, then those of `src_extra_shapes`."""
    compressed: bool = False
    """Whether the file holds its constants compressed."""


def with_batch(spec: TensorSpec, batch: int) -> TensorSpec:
    """The tensors of `batch` samples, joined along their first axis."""
    first, *others = spec.shape or (1,)
    return spec if batch == 1 else replace(spec, shape=(batch * first, *others))
