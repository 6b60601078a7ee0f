"""pyaxengine's interface over the simulator: `import qforge.runtime.session as axengine`.

Errors have the types that pyaxengine raises, so a board script's handlers work too.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qforge.core.errors import did_you_mean
from qforge.core.graph import Sample
from qforge.runtime.executable import ShapeGroup, with_batch
from qforge.runtime.program import Port
from qforge.runtime.program_file import blaming_file, load_executable

axengine_provider_name = "AxEngineExecutionProvider"
axclrt_provider_name = "AXCLRTExecutionProvider"


def get_all_providers() -> list[str]:
    return [axengine_provider_name, axclrt_provider_name]


def get_available_providers() -> list[str]:
    """The simulator stands in for each of them."""
    return get_all_providers()


class SessionOptions:
    """Has no settings, as in pyaxengine."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    dtype: np.dtype
    shape: list[int]


class InferenceSession:
    """Runs a compiled .qfx, processors included. `provider_options` choose a device, and there is none."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: str | Sequence[str | tuple[str, Any]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._provider = _choose_provider(providers)
        self._options = sess_options
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._executable = load_executable(self._source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is no device to release."""

    def get_providers(self) -> str:
        return self._provider

    def get_session_options(self) -> SessionOptions | None:
        return self._options

    def get_inputs(self, shape_group: int = 0) -> list[NodeArg]:
        """At the largest batch size, as `get_outputs` is."""
        group = self._group(shape_group)
        return _describe(group.program.inputs, group.largest_batch)

    def get_outputs(self, shape_group: int = 0) -> list[NodeArg]:
        group = self._group(shape_group)
        return _describe(group.program.outputs, group.largest_batch)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, np.ndarray],
        run_options: object = None,
        shape_group: int = 0,
    ) -> list[np.ndarray]:
        """The outputs named, in that order; all of them for None."""
        outputs = [output.name for output in self.get_outputs(shape_group)]
        for name in output_names or ():
            if name not in outputs:
                raise ValueError(f"The model has no output {name!r}.{did_you_mean(name, outputs)}")
        group = self._group(shape_group)
        samples = _samples(group, input_feed)
        with blaming_file(self._source):
            results = group.run(samples)
        if len(results) == 1:
            return [results[0][name].copy() for name in output_names or outputs]
        return [
            np.concatenate([np.atleast_1d(each[name]) for each in results])
            for name in output_names or outputs
        ]

    def _group(self, number: int) -> ShapeGroup:
        groups = self._executable.groups
        if number not in range(len(groups)):
            raise ValueError(f"The model has no shape group {number}: it has {list(range(len(groups)))}.")
        return groups[number]


def _describe(ports: Sequence[Port], batch: int) -> list[NodeArg]:
    specs = [with_batch(port.outer, batch) for port in ports]
    return [NodeArg(spec.name, spec.dtype, list(spec.shape)) for spec in specs]


def _samples(group: ShapeGroup, feed: Mapping[str, np.ndarray]) -> list[Sample]:
    """A model that was compiled for batches takes any number of samples; the first input says how many."""
    specs = [port.outer for port in group.program.inputs]
    for spec in specs:
        if spec.name not in feed:
            raise ValueError(f"The input {spec.name!r} is missing from the feed {list(feed)}.")
    count = 1
    if group.largest_batch > 1:
        count = np.size(feed[specs[0].name]) // max(1, math.prod(specs[0].shape)) or group.largest_batch
    stacks = {}
    for spec in specs:
        given, wanted = np.asarray(feed[spec.name]), with_batch(spec, count)
        if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
            raise AssertionError(
                f"The input {spec.name!r} must be {wanted.dtype} {list(wanted.shape)}, "
                f"not {given.dtype} {list(given.shape)}."
            )
        stacks[spec.name] = given.reshape(count, *spec.shape)
    return [{name: stack[index, ...] for name, stack in stacks.items()} for index in range(count)]


def _choose_provider(providers: str | Sequence[str | tuple[str, Any]] | None) -> str:
    available = get_available_providers()
    asked = [providers] if isinstance(providers, str) else providers or available
    for name in (each if isinstance(each, str) else each[0] for each in asked):
        if name in available:
            return name
    raise ValueError(f"None of the providers {list(asked)} is available. Choose from {available}.")
