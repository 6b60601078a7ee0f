"""How far each layer of a program is from the Q/DQ model, when both read ONNX Runtime's own codes."""

from dataclasses import dataclass

import numpy as np

from qforge.export.qdq import to_qdq
from qforge.frontend.reference import ReferenceSession
from qforge.lowering import lower
from qforge.runtime.simulator import run_layer


@dataclass(frozen=True)
class Disagreement:
    share: float
    """Of the layer's codes that differ."""
    largest: int


def layer_disagreements(model, plan, samples) -> dict[str, Disagreement]:
    """For each tensor that a node writes on a grid."""
    program = lower(model, plan)
    outputs = [value.name for node in model.graph for value in node.outputs if value.name in plan.tensors]
    reference = ReferenceSession(to_qdq(model, plan), outputs)
    gaps = {name: [] for name in outputs if name in program.tensors}
    for sample in samples:
        known = {name: plan.tensor_grid(name).quantize(real) for name, real in reference.run(sample).items()}
        known |= {port.tensor: sample[port.spec.name] for port in program.inputs}
        for name, found in gaps.items():
            found.append(np.abs(run_layer(program, name, known).astype(np.int32) - known[name]))
    return {
        name: Disagreement(float(np.mean(np.array(gap) > 0)), int(np.max(gap))) for name, gap in gaps.items()
    }


def assert_layers_agree(model, plan, samples, share=0.01):
    """Each layer differs in under `share` of its codes, and by one at most."""
    found = layer_disagreements(model, plan, samples)
    apart = {name: each for name, each in found.items() if each.share >= share or each.largest > 1}
    assert found and not apart, apart
