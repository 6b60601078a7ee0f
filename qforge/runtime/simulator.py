"""The reference: running an integer graph in NumPy, op by op and untiled."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from qforge.core.errors import UserError, did_you_mean
from qforge.core.graph import Sample, TensorSpec
from qforge.core.walking import reachable
from qforge.runtime.kernels import execute
from qforge.runtime.program import Op, Program


def run(program: Program, feeds: Sample, keep: Collection[str] = ()) -> dict[str, np.ndarray]:
    """The float model's outputs, and the tensors in `keep` with their codes dequantized. No processors."""
    stored = compute(program, [*keep, *program.ends], stored_inputs(program, feeds))
    return {name: program.tensors[name].values_of(stored[name]) for name in keep} | finish(program, stored)


def stored_inputs(program: Program, feeds: Sample) -> dict[str, np.ndarray]:
    """The feeds, checked, under the names that the program's ops use."""
    return {str(port.tensor): _checked_feed(port.spec, feeds) for port in program.inputs}


def finish(program: Program, stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """From the program's `ends` to the float model's outputs, by way of the host part if there is one."""
    results = {port.spec.name: stored[port.tensor] for port in program.outputs if port.tensor is not None}
    if program.host:
        names = [port.spec.name for port in program.outputs if port.tensor is None]
        host_feeds = {name: stored[tensor] for name, tensor in program.host.inputs.items()}
        try:
            results |= zip(names, _host_session(program.host.model).run(names, host_feeds), strict=True)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise UserError(f"ONNX Runtime cannot run the model's CPU part on this input: {error}") from error
    return results


def run_with_processors(
    program: Program, feeds: Mapping[str, np.ndarray], keep: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """As `run`, on inputs and to outputs in their `Port.outer` form."""
    inner = {port.spec.name: port.process(np.asarray(feeds[port.spec.name])) for port in program.inputs}
    results = run(program, inner, keep)
    return results | {port.spec.name: port.process(results[port.spec.name]) for port in program.outputs}


def compute(
    program: Program, wanted: Collection[str], known: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The `wanted` tensors as they are stored, by running only the ops between them and the `known` ones."""
    ops = _ops_needed(program, wanted, known)
    last_reader = {name: op for op in ops for name in op.inputs}
    kept = set(wanted)
    arrays = {**program.constants, **known}
    for op in ops:
        inputs = [arrays[name] for name in op.inputs]
        try:
            arrays[op.output] = execute(op.kind, program.tensors[op.output], inputs, op.attributes)
        except UserError as error:
            raise UserError(f"Node {op.node!r} cannot run on this input: {error}.") from None
        for name in set(op.inputs) - kept:
            if last_reader[name] is op:
                del arrays[name]
    return {name: arrays[name] for name in wanted}


def run_layer(program: Program, output: str, known: Mapping[str, np.ndarray]) -> np.ndarray:
    """Recomputes one tensor from the nearest `known` ones before it, such as another runtime's codes."""
    return compute(program, [output], {name: array for name, array in known.items() if name != output})[
        output
    ]


def _ops_needed(program: Program, wanted: Collection[str], known: Collection[str]) -> list[Op]:
    def sources(name: str) -> tuple[str, ...]:
        if name in known or name in program.constants:
            return ()
        if name not in program.tensors:
            raise UserError(f"The program has no tensor {name!r}.{did_you_mean(name, program.layer_outputs)}")
        if name not in program.producers:
            raise UserError(f"The input {name!r} is needed but was not given.")
        return program.ops[program.producers[name]].inputs

    needed = set(reachable(wanted, sources)).difference(known, program.constants)
    return [program.ops[position] for position in sorted(program.producers[name] for name in needed)]


def _checked_feed(spec: TensorSpec, feeds: Sample) -> np.ndarray:
    if spec.name not in feeds:
        raise UserError(f"The input {spec.name!r} was not given.")
    feed = np.asarray(feeds[spec.name])
    if (feed.shape, feed.dtype) != (spec.shape, spec.dtype):
        raise UserError(
            f"The input {spec.name!r} must be {spec.dtype} {list(spec.shape)}, "
            f"not {feed.dtype} {list(feed.shape)}."
        )
    return feed


@lru_cache(maxsize=4)
def _host_session(model: bytes) -> Any:
    import onnxruntime  # most programs have no host part, and start faster without it

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
