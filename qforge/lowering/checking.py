"""`compiler.check`: the instructions on the simulated NPU against the untiled integer graph."""

import numpy as np

from qforge.config.schema import CompilerConfig
from qforge.core.errors import CheckFailed
from qforge.core.graph import Sample
from qforge.lowering.schedule.groups import Dataflow
from qforge.lowering.settings import Settings, is_checked
from qforge.runtime.executable import Variant
from qforge.runtime.instructions import Instruction
from qforge.runtime.simulator import compute, stored_inputs


def check_variant(variant: Variant, feeds: Sample, settings: Settings) -> int:
    """Raises CheckFailed at the first tensor that differs. Returns how many were compared."""
    program, flow = variant.program, Dataflow(variant.program)
    layers, outputs = _checked_tensors(variant, flow, settings)
    if not layers and not outputs:
        return 0
    inputs = stored_inputs(program, feeds)
    expected = compute(program, {tensor for _, tensor, _ in (*layers, *outputs)}, inputs)
    # Tiles overwrite these copies as they are computed. What no tile covers is never read either.
    seen = {tensor: expected[tensor].copy() for _, tensor, _ in layers}

    def record(instruction: Instruction, written: np.ndarray) -> None:
        if instruction.origin is not None and (name := program.ops[instruction.op].output) in seen:
            place = zip(instruction.origin, written.shape, strict=True)
            seen[name][tuple(slice(start, start + size) for start, size in place)] = written

    results = variant.machine.compute([tensor for _, tensor, _ in outputs], inputs, record)
    for checked, actual in ((layers, seen), (outputs, results)):
        for name, tensor, rule in checked:
            values_of = program.tensors[tensor].values_of
            if fault := _fault(values_of(actual[tensor]), values_of(expected[tensor]), rule):
                raise CheckFailed(
                    f"compiler.check={rule.check}: the instructions and the integer graph disagree on "
                    f"{name!r}: {fault}."
                )
    return len({name for name, _, _ in (*layers, *outputs)})


_Checked = list[tuple[str, str, CompilerConfig]]
"""A tensor's name for the user, its name in the program, and the settings that it is checked by."""


def _checked_tensors(variant: Variant, flow: Dataflow, settings: Settings) -> tuple[_Checked, _Checked]:
    """The inner tensors in order of execution, and the outputs. A subgraph's ends count as outputs."""
    program, directives = variant.program, settings.directives
    nodes = {name: program.ops[program.producers[name]].node for name in program.layer_outputs}
    ends = {port.spec.name: port.tensor for port in program.outputs if port.tensor is not None}
    ends |= program.host.inputs if program.host else {}
    layers = []
    for name, node in nodes.items():
        readers = (program.ops[position].node for position in flow.readers[flow.source[name]])
        leaves = node in settings.by_node and any(
            directives.section_of(r) != directives.section_of(node) for r in readers
        )
        if is_checked(settings.of(node), name, leaves):
            layers.append((name, flow.source[name], settings.of(node)))
    outputs = [(name, tensor, settings.of(nodes.get(name, ""))) for name, tensor in ends.items()]
    return layers, [each for each in outputs if is_checked(each[2], each[0], is_output=True)]


def _fault(actual: np.ndarray, expected: np.ndarray, rule: CompilerConfig) -> str | None:
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    if same.all():
        return None
    a, b = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        if rule.check == 3:
            cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b))
            passes = cosine >= rule.check_cosine_simularity
            return None if passes else f"the cosine is {cosine:.6f}, below {rule.check_cosine_simularity}"
        wrong = ~same.ravel()
        if rule.check == 1:
            wrong &= ~np.isclose(a, b, rule.check_rtol, rule.check_atol)
        if not wrong.any():
            return None
        return f"{wrong.sum()} of {wrong.size} values differ, by up to {np.abs(a - b)[wrong].max():.6g}"
