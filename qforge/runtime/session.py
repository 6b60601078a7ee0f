"""pyaxengine's interface over the simulator: `import qforge.runtime.session as axengine`.

Errors have the types that pyaxengine raises, so a board script's handlers work too.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qforge.errors import did_you_mean
from qforge.runtime.program import Port
from qforge.runtime.program_file import load_program
from qforge.runtime.simulator import run_with_processors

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
        self._program = load_program(
            path_or_bytes if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """There is no device to release."""

    def get_providers(self) -> str:
        return self._provider

    def get_session_options(self) -> SessionOptions | None:
        return self._options

    def get_inputs(self, shape_group: int = 0) -> list[NodeArg]:
        return _describe(self._program.inputs, shape_group)

    def get_outputs(self, shape_group: int = 0) -> list[NodeArg]:
        return _describe(self._program.outputs, shape_group)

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
        for wanted in self.get_inputs(shape_group):
            if wanted.name not in input_feed:
                raise ValueError(f"The input {wanted.name!r} is missing from the feed {list(input_feed)}.")
            given = np.asarray(input_feed[wanted.name])
            if (list(given.shape), given.dtype) != (wanted.shape, wanted.dtype):
                raise AssertionError(
                    f"The input {wanted.name!r} must be {wanted.dtype} {wanted.shape}, "
                    f"not {given.dtype} {list(given.shape)}."
                )
        results = run_with_processors(self._program, input_feed)
        return [
            results[name].copy() for name in output_names or outputs
        ]  # never a view of a feed or a weight


def _describe(ports: Sequence[Port], shape_group: int) -> list[NodeArg]:
    if shape_group != 0:
        raise ValueError(f"The model has no shape group {shape_group}: its only one is 0.")
    return [NodeArg(port.outer.name, port.outer.dtype, list(port.outer.shape)) for port in ports]


def _choose_provider(providers: str | Sequence[str | tuple[str, Any]] | None) -> str:
    available = get_available_providers()
    asked = [providers] if isinstance(providers, str) else providers or available
    for name in (each if isinstance(each, str) else each[0] for each in asked):
        if name in available:
            return name
    raise ValueError(f"None of the providers {list(asked)} is available. Choose from {available}.")
